// A warpgroup finds a chunk's P and the inverse of its I + L, as portable/chunks.py defines them.
#pragma once
#include "gated_delta_rule/sm90/common.cuh"

DEVICE u32 transposed(u32 quarter) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(quarter));
  return quarter;
}

// Two products of 8 x 8 matrices in float16: a[i] = a[i] b[i], where b is given transposed.
DEVICE void multiply_quarters(u32 (&a)[2], u32 b0, u32 b1) {
  const u32 diagonal[4] = {a[0], 0, 0, a[1]};
  float d[4] = {};
  warp_product<f16>(d, diagonal, b0, b1);
  round_pairs<f16>(a, d);
}

// The inverse of the warp's diagonal block of I + L, by doubling the size of the blocks that are inverted. Unlike a
// series of powers, that stays exact where keys are nearly parallel.
DEVICE void invert_block(u32 (&inverse)[4], const Square& negated) {
  constexpr u32 ONE = 0x3c00;
  const u32 row = threadIdx.x % 32 / 4, apart = row ^ fragment_column();
  u32 plain[4], flipped[4], known[2];
  load_block<false>(plain, negated, warp_in_group(), warp_in_group());
  load_block<true>(flipped, negated, warp_in_group(), warp_in_group());
#pragma unroll
  for (int i = 0; i < 2; ++i) known[i] = apart > 1 ? 0 : plain[3 * i] | ONE << row % 2 * 16;
#pragma unroll
  for (int level = 1; level < 3; ++level) {
    u32 corner[2] = {known[0], known[1]};
    const u32 first = transposed(known[0]), second = transposed(known[1]);
    multiply_quarters(corner, flipped[0], flipped[3]), multiply_quarters(corner, first, second);
    if (apart >> level == 1) known[0] = corner[0], known[1] = corner[1];
  }
  u32 corner[2] = {0, known[1]};
  const u32 first = transposed(known[0]);
  multiply_quarters(corner, 0, flipped[1]), multiply_quarters(corner, 0, first);
  inverse[0] = known[0], inverse[1] = corner[1], inverse[2] = 0, inverse[3] = known[1];
}

// d += a b, for a block b of the tile.
DEVICE void add_block_product(float (&d)[2][4], const u32* a, const Square& tile, int block_row, int block_column) {
  u32 b[4];
  load_block<true>(b, tile, block_row, block_column);
  warp_product<f16>(d[0], a, b[0], b[1]), warp_product<f16>(d[1], a, b[2], b[3]);
}

// The fragment of (I + L)^-1, in float16. Each warp has written its rows of -L to the tile, which this uses up. It
// inverts its diagonal block, and then finds the blocks to the left of that by substitution.
DEVICE void invert(u32 (&inverse)[16], Square& tile) {
  const int warp = warp_in_group();
  u32 own[4];
  __syncwarp(), invert_block(own, tile), __syncwarp();
#pragma unroll
  for (int i = 0; i < 4; ++i) piece<2>(tile, row_of(i), 16 * warp + column_of(i)).word[0] = own[i];
  sync_group();
#pragma unroll
  for (int column = 3; column >= 0; --column) {
    float sum[2][4] = {}, found[2][4] = {};
    u32 words[4];
#pragma unroll
    for (int known = 3; known > column; --known) add_block_product(sum, inverse + 4 * known, tile, known, column);
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = packed<f16>(pair_of(sum[i / 2], i % 2));
    if (column < 3) add_block_product(found, words, tile, column, column);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      inverse[4 * column + i] = column == warp ? own[i] : packed<f16>(pair_of(found[i / 2], i % 2));
  }
  sync_group();
}

// Each lane of a warp holds g and beta of two adjacent tokens, for a decay per head. Loading does not wait for them.
struct TokenGates {
  GATE g[2];
  BETA beta[2];

  DEVICE void load(const GATE* all_g, const BETA* all_beta, const Chunk& chunk, int head, int heads) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const i64 at = (chunk.token + min(int(threadIdx.x % 32 * 2 + i), chunk.size - 1)) * heads + head;
      g[i] = all_g[at], beta[i] = all_beta[at];
    }
  }
};

// products = rows k^T, and each row's inverse length, which is on the diagonal of its warp's rows rows^T.
DEVICE void multiply_with_keys(float (&products)[32], float* norms, const Keys& rows, const Keys& k, bool normalise) {
  u32 words[32];
  float squares[2][4] = {};
#pragma unroll
  for (int i = 0; i < 8; ++i) load_block<false>(words + 4 * i, rows[i / 4], warp_in_group(), i % 4);
#pragma unroll
  for (int i = 0; i < 32; i += 4)
    for (int h = 0; h < 2; ++h) warp_product<T>(squares[h], words + i, words[i + h], words[i + 2 + h]);
  pin(words), begin_product(), product<0>(products, words, k[0], false), end_product();
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const float square = threadIdx.x & 4 ? squares[h][2 * h + 1] : squares[h][2 * h];
    const float norm = normalise ? rsqrtf(square + NORM_EPS) : 1.0f;
    if (threadIdx.x % 4 == threadIdx.x % 32 / 8) norms[row_of(h)] = norm;
  }
  wait_for_products<0>(products, words);
}

// With a decay per head: fills the factors, and gives the fragments of P and -L. Without QUERIES, it reads no q.
// The first warp has the gates.
template <bool QUERIES>
DEVICE void find_pairs(u32 (&scores)[16], u32 (&negated)[16], Factors& factors, const Keys& q, const Keys& k,
                       const TokenGates& gates, int size, bool normalise, float scale) {
  auto own = [&](Factor which) -> float2& { return reinterpret_cast<float2*>(factors[which])[threadIdx.x % 32]; };
  const bool first_warp = uniform(warp_in_group()) == 0;
  if (first_warp) {
    const int left = size - threadIdx.x % 32 * 2;
    auto inside = [&](float a, float b) { return make_float2(left > 0 ? a : 0.0f, left > 1 ? b : 0.0f); };
    own(TOTAL) = running_sum(inside(log2_decay(widened(gates.g[0])), log2_decay(widened(gates.g[1]))));
    own(RATE) = inside(widened(gates.beta[0]), widened(gates.beta[1]));
  }
  float with_q[32], with_k[32];
  if (QUERIES) multiply_with_keys(with_q, factors[Q_NORM], q, k, normalise);
  multiply_with_keys(with_k, factors[K_NORM], k, k, normalise);
  sync_group();
#pragma unroll
  for (int word = 0; word < 16; ++word) {
    const int row = row_of(word);
    const float2 decay = fast_exp2(twice(factors[TOTAL][row]) - for_columns(factors[TOTAL], word));
    const float2 weight = decay * (for_columns(factors[K_NORM], word) * for_columns(factors[RATE], word));
    if (QUERIES)
      scores[word] = lower_part(pair_of(with_q, word) * weight * twice(factors[Q_NORM][row] * scale), word, 0);
    negated[word] = lower_part<f16>(pair_of(with_k, word) * weight * twice(-factors[K_NORM][row]), word, 1);
  }
  if (uniform(warp_in_group()) == 1) {
    const float2 last = twice(factors[TOTAL][CHUNK - 1]), since = fast_exp2(own(TOTAL));
    if (QUERIES) own(Q_READ) = own(Q_NORM) * twice(scale) * since;
    own(K_READ) = own(K_NORM) * since, own(DECAY) = fast_exp2(last);
    own(K_WRITE) = own(K_NORM) * own(RATE) * fast_exp2(last - own(TOTAL));
  }
}

// A warpgroup copies them.
DEVICE void copy_factors(Factors& to, const Factors& from) {
  constexpr int PIECES = sizeof(Factors) / 16;
#pragma unroll
  for (int at = threadIdx.x % 128, i = 0; i < 2; ++i, at += 128)
    store_if(at < PIECES, to[0] + 4 * at, reinterpret_cast<const Pack<T, 8>*>(from)[at % PIECES]);
}
