// The terms of the gradients of q, k, g and beta in a chunk that both kinds of decay have.
//
// Each of a block's two warpgroups takes 64 key channels. Its results are transposed, with a token to a column, so that
// q and k with their decays are left operands in registers. A key has two gradients: where it reads, and where beta * k
// is written. That of g is a running sum of terms that cancel, so both signs of each are made from the same roundings.
#pragma once
#include "gated_delta_rule/sm90/decays.cuh"

// Of 64 value channels.
struct ValueStage {
  Square incoming[2], errors;  // the gradients of the output and of v
  Keys state, grad_state;
};

// Sums over the key channels, for each token.
enum Sum { ALONG_Q, ALONG_K, TO_RATE, TO_TOTAL, SUMS };

struct GradientShared {
  ValueStage stages[2];
  Keys q, k;
  Square pairs[2], spare[2];  // the gradients of the raw q k^T and k k^T, as one level takes them and whole
#if CHANNELS
  Decays decays[2];
#endif
  alignas(16) Factors factors;
  float own[CHUNK];  // the diagonal of the first, which the squares leave out
  float2 sums[SUMS][8][32];
  float to_first[8];
  Barrier values_loaded[2], keys_loaded;
};

// A thread's part of a sum over each column of a warp's fragment.
struct ColumnSum {
  float parts[16];

  DEVICE void add(int word, float2 a, float2 b) {
    float* part = parts + word / 2 * 2;
    part[0] = word % 2 ? fmaf(a.x, b.x, part[0]) : a.x * b.x, part[1] = word % 2 ? fmaf(a.y, b.y, part[1]) : a.y * b.y;
  }

  // Each lane gets two adjacent columns.
  DEVICE float2 total() {
    halve<8>(), halve<4>(), halve<2>();
    return pair_of(parts, 0);
  }

  template <int KEPT>
  DEVICE void halve() {
    const bool upper = threadIdx.x & 2 * KEPT;
#pragma unroll
    for (int i = 0; i < KEPT; ++i) {
      const float low = parts[i], high = parts[i + KEPT];
      parts[i] = (upper ? high : low) + __shfl_xor_sync(~0u, upper ? low : high, 2 * KEPT);
    }
  }
};

DEVICE void add_product(float* values, int word, float2 a, float2 b) {
  values[2 * word] += a.x * b.x, values[2 * word + 1] += a.y * b.y;
}

DEVICE float add_dot(float sum, float2 a, float2 b) { return fmaf(a.y, b.y, fmaf(a.x, b.x, sum)); }

// Each lane of a warp has two adjacent tokens.
template <typename Element>
DEVICE void put_tokens(Element* to, int stride, int size, float2 pair) {
  const int token = threadIdx.x % 32 * 2;
  if (token < size) put(to + token * stride, pair.x);
  if (token + 1 < size) put(to + (token + 1) * stride, pair.y);
  __syncwarp();
}

// One chunk of one value head. `to_q` and `to_k` are for the raw q and k, before the part along each is taken out.
struct ChunkTerms {
  GradientShared& shared;
  const int panel;
  const float scale;
  float to_q[32], to_k[32], to_written[32], to_pairs[32];
  float to_first[2] = {}, to_decay[2] = {};  // of the chunk's first g and of its whole decay, for this thread's rows

  DEVICE ChunkTerms(GradientShared& shared, int panel, float scale) : shared(shared), panel(panel), scale(scale) {}

  DEVICE float2 factor(Factor which, int word) const { return for_columns(shared.factors[which], word); }
  DEVICE float2 written(int word) const { return factor(RATE, word) * factor(K_NORM, word); }
  DEVICE float2 of_lane(Factor which) const { return pair_of(shared.factors[which], threadIdx.x % 32); }
  DEVICE void publish(Sum which, float2 sum) { shared.sums[which][threadIdx.x / 32][threadIdx.x % 32] = sum; }

  DEVICE void add_values(const ValueStage& stage, bool add) {
    pin(to_pairs), pin(to_q), pin(to_k), pin(to_written), begin_product();
    product<0, 1>(to_pairs, stage.incoming[panel], stage.errors, add);
    product<1, 0>(to_q, stage.state[panel], stage.incoming[0], add);
    product<1, 0>(to_k, stage.state[panel], stage.incoming[1], add);
    product<1, 1>(to_written, stage.grad_state[panel], stage.errors, add);
    end_product();
    u32 state[16], grad[16];
    load_transposed(state, stage.state[panel]), load_transposed(grad, stage.grad_state[panel]);
#pragma unroll
    for (int word = 0; word < 16; ++word)
      to_decay[word % 2] = add_dot(to_decay[word % 2], unpacked(state[word]), unpacked(grad[word]));
    wait_for_products<0>(to_pairs, to_q, to_k, to_written);
  }

  DEVICE void store_pairs() {
    const float* norms = shared.factors[panel ? K_NORM : Q_NORM];
    const float sign = panel ? -1.0f : scale, by[2] = {norms[row_of(0)] * sign, norms[row_of(1)] * sign};
    scale_rows(to_pairs, by);
    u32 words[16];
    float own[2] = {};
#pragma unroll
    for (int word = 0; word < 16; ++word) {
      float2 pair = pair_of(to_pairs, word);
      if (word % 4 % 3 == 0 && word / 4 == warp_in_group()) own[word % 2] = threadIdx.x & 4 ? pair.y : pair.x;
      if (!CHANNELS) pair = pair * fast_exp2(twice(shared.factors[TOTAL][row_of(word)]) - factor(TOTAL, word));
      words[word] = lower_part(pair, word, 1);
    }
    if (panel == 0 && threadIdx.x % 4 == threadIdx.x % 32 / 8)
      shared.own[row_of(0)] = own[0], shared.own[row_of(1)] = own[1];
    __syncwarp();
    store_tile(CHANNELS ? shared.spare[panel] : shared.pairs[panel], 0, words);
  }

  // x and y are q and k as they read, and z is beta * k as it is written.
  DEVICE void start_pairs(u32 (&x)[16], u32 (&y)[16], u32 (&z)[16]) {
    pin(x), pin(y), pin(z), pin(to_q), pin(to_k), pin(to_written), begin_product();
    product<0>(to_q, z, shared.pairs[0], true), product<0>(to_k, z, shared.pairs[1], true);
    product<1>(to_written, x, shared.pairs[0], true), product<1>(to_written, y, shared.pairs[1], true), end_product();
  }

  // What the three gradients give to that of G.
  template <float2 WIDEN(u32)>
  DEVICE float2 by_all(int word, u32 x, u32 y, u32 z) const {
    return WIDEN(x) * pair_of(to_q, word) + WIDEN(y) * pair_of(to_k, word) - WIDEN(z) * pair_of(to_written, word);
  }

  // Adds P's diagonal, and passes the gradient of beta * k on to both.
  DEVICE void finish_written(const u32 (&q)[16], const u32 (&k)[16]) {
    ColumnSum rates;
#pragma unroll
    for (int word = 0; word < 16; ++word) {
      const float2 own = for_columns(shared.own, word), grad = pair_of(to_written, word) + own * unpacked(q[word]);
      add_product(to_q, word, own * written(word), unpacked(k[word])), add_product(to_k, word, written(word), grad);
      rates.add(word, unpacked(k[word]), grad);
    }
    publish(TO_RATE, rates.total() * of_lane(K_NORM));
  }

  // Sums over the value heads that share q and k wait in the block's own part of global memory.
  DEVICE void share_heads(Pack<float, 4>* held, int member, int group) {
    held += blockIdx.x * 16 * 256 + threadIdx.x;
    if (member > 0) {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const Pack<float, 4> four = held[256 * i];
        for (int j = 0; j < 2; ++j) add_product(i < 8 ? to_q : to_k, i % 8 * 2 + j, get_pair(four, j), twice(1.0f));
      }
    }
    if (member + 1 < group) {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const float* values = (i < 8 ? to_q : to_k) + i % 8 * 4;
        Pack<float, 4> four;
        set_pair(four, 0, values[0], values[1]), set_pair(four, 1, values[2], values[3]), held[256 * i] = four;
      }
    }
  }

  DEVICE void publish_along(Sum which, Factor norm, const u32 (&raw)[16], const float (&grad)[32]) {
    ColumnSum along;
#pragma unroll
    for (int word = 0; word < 16; ++word) along.add(word, unpacked(raw[word]), pair_of(grad, word));
    publish(which, along.total() * of_lane(norm) * of_lane(norm));
  }

  // Over all eight warps, for a lane's two tokens.
  DEVICE float2 published(Sum which) const {
    float2 sum = shared.sums[which][0][threadIdx.x % 32];
#pragma unroll
    for (int warp = 1; warp < 8; ++warp) sum = sum + shared.sums[which][warp][threadIdx.x % 32];
    return sum;
  }

  DEVICE void store_across(Square& tile, Sum which, u32 (&raw)[16], const float (&grad)[32], bool normalise) const {
    const float2 along = normalise ? published(which) : twice(0.0f);
#pragma unroll
    for (int word = 0; word < 16; word += 2) {
      const int lane = column_of(word) / 2;
      const float2 by = make_float2(__shfl_sync(~0u, along.x, lane), __shfl_sync(~0u, along.y, lane));
      for (int i = word; i < word + 2; ++i) raw[i] = packed(pair_of(grad, i) - by * unpacked(raw[i]));
    }
    store_transposed(tile, raw);
  }
};
