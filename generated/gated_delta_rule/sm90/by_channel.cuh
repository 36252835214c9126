// A chunk's gradients with a decay per channel, level by level.
#pragma once
#include "gated_delta_rule/sm90/terms.cuh"

// The three gradients always lack the factors of the latest level, so that its products add to them in place.
struct ChunkGradients : ChunkTerms {
  float to_total[32];
  ChannelGates gates;

  using ChunkTerms::ChunkTerms;

  // `first` is the chunk's first token and head, among all B * S * HV.
  DEVICE void load_gates(const GATE* g, i64 first, int size, int heads, int dim) {
    gates.load(g + first * dim, heads * dim, size, 64 * panel, dim);
  }

  DEVICE void add_up_gates(int size) { gates.add_up(shared.decays[panel], size); }

  DEVICE float total_at(int token, int word) const { return shared.decays[panel][token][row_of(word)]; }
  DEVICE float2 totals(int word) const {
    return make_float2(total_at(column_of(word), word), total_at(column_of(word) + 1, word));
  }

  // G where a pair's factors end. In bfloat16 no block is smaller than a pair.
  DEVICE float2 read_from(Level level, int word) const {
    auto at = [&](int place) { return total_at(level.read_from(column_of(word) + place), word); };
    return make_float2(at(0), at(!IS_BF16<T>));
  }

  DEVICE float2 written_until(Level level, int word) const {
    auto at = [&](int place) { return total_at(level.written_until(column_of(word) + place), word); };
    return make_float2(at(0), at(!IS_BF16<T>));
  }

  DEVICE static float2 decay_over(float2 span) { return IS_BF16<T> ? twice(fast_exp2(span.x)) : fast_exp2(span); }

  DEVICE void apply(int word, float2 since, float2 until) {
    scale_pair(to_q, word, since), scale_pair(to_k, word, since), scale_pair(to_written, word, until);
  }

  DEVICE void add_level(Level before, Level level) {
    u32 x[16], y[16], z[16];
#pragma unroll
    for (int i = 0; i < 4; ++i) load_block<false>(z + 4 * i, shared.spare[panel], warp_in_group(), i);
    if (level.size < CHUNK || !level.is_last()) {
#pragma unroll
      for (int word = 0; word < 16; ++word)
        z[word] &= (level.has(row_xor_column(word)) ? 0xffff : 0) | (level.has(row_xor_column(word) ^ 1) ? ~0xffff : 0);
    }
    store_tile(shared.pairs[panel], 0, z), fence_shared_for_async();
    load_transposed(x, shared.q[panel]), load_transposed(y, shared.k[panel]);
#pragma unroll
    for (int word = 0; word < 16; ++word) {
      const float2 from = read_from(level, word), until = written_until(level, word), key = unpacked(y[word]);
      const float2 since = fast_exp2(totals(word) - from);
      x[word] = packed(unpacked(x[word]) * since), y[word] = packed(key * since);
      z[word] = packed(key * written(word) * fast_exp2(until - totals(word)));
      apply(word, decay_over(from - read_from(before, word)), decay_over(written_until(before, word) - until));
    }
    pin(x), pin(y), pin(z);
    if (level.size == CHUNK) {
#pragma unroll
      for (int word = 0; word < 16; ++word) {
        float& sum = to_first[word % 2];
        sum = add_dot(add_dot(sum, unpacked(x[word]), pair_of(to_q, word)), unpacked(y[word]), pair_of(to_k, word));
      }
    } else {
#pragma unroll
      for (int word = 0; word < 16; ++word)
        add_product(to_total, word, twice(-1.0f), by_all<unpacked>(word, x[word], y[word], z[word]));
    }
    __syncthreads(), start_pairs(x, y, z), wait_for_products<0>(to_q, to_k, to_written, x, y, z);
#pragma unroll
    for (int word = 0; word < 16; ++word)
      add_product(to_total, word, twice(1.0f), by_all<unpacked_again>(word, x[word], y[word], z[word]));
    if (!level.is_last()) __syncthreads();
  }

  DEVICE void find(u32 (&q)[16], u32 (&k)[16]) {
#pragma unroll
    for (int word = 0; word < 16; ++word) {
      scale_pair(to_q, word, factor(Q_NORM, word) * twice(scale));
      scale_pair(to_k, word, twice(-1.0f) * factor(K_NORM, word));
    }
    for (int h = 0; h < 2; ++h) to_first[h] = to_decay[h] * fast_exp2(total_at(CHUNK - 1, h));
    clear(to_total);
    const int last_size = uniform(min(shared.decays[0].last_size(), shared.decays[1].last_size()));
    Level level;
#pragma unroll 1
    do {
      const Level before = level;
      level = level.next(last_size), add_level(before, level);
    } while (!level.is_last());
    load_transposed(q, shared.q[panel]), load_transposed(k, shared.k[panel]);
#pragma unroll
    for (int word = 0; word < 16; ++word) {
      const float2 span = totals(word) - read_from(level, word);
      apply(word, fast_exp2(span), fast_exp2(twice(-1.0f) * span));
    }
    finish_written(q, k);
  }

  // The gradients of G take its place in shared memory. Each warp reads back only what it wrote.
  DEVICE void store_gates(GATE* grad_g, i64 first, int size, int heads, int dim) {
    Decays& decays = shared.decays[panel];
#pragma unroll
    for (int i = 0; i < 32; ++i) decays[column_of(i / 2) + i % 2][row_of(i / 2)] = to_total[i];
    const float firsts[2] = {lane_sum<4>(to_first[0]), lane_sum<4>(to_first[1])};
    if (threadIdx.x % 4 == 0) decays[-1][row_of(0)] = firsts[0], decays[-1][row_of(1)] = firsts[1];
    __syncwarp();
    const int tokens = 64 * panel + gates.channel() < dim ? size : 0;
    gates.store_gradients(grad_g + first * dim + 64 * panel, heads * dim, tokens, decays);
  }
};
