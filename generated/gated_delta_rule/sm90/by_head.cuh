// A chunk's gradients with a decay per head, which the pairs' gradients already hold.
#pragma once
#include "gated_delta_rule/sm90/terms.cuh"

// The block's last warp has g, two adjacent tokens to a lane.
struct ChunkGradients : ChunkTerms {
  GATE gates[2];

  using ChunkTerms::ChunkTerms;

  // `first` is the chunk's first token and head, among all B * S * HV.
  DEVICE void load_gates(const GATE* g, i64 first, int size, int heads, int) {
    if (uniform(threadIdx.x / 32) != 7) return;
    for (int i = 0; i < 2; ++i) gates[i] = g[first + min(int(threadIdx.x % 32 * 2 + i), size - 1) * heads];
  }

  DEVICE void add_up_gates(int) {}  // the factors have the sums

  DEVICE void find(u32 (&q)[16], u32 (&k)[16]) {
    u32 z[16];
    load_transposed(q, shared.q[panel]), load_transposed(k, shared.k[panel]);
    const float2 last = twice(shared.factors[TOTAL][CHUNK - 1]);
#pragma unroll
    for (int word = 0; word < 16; ++word) {
      scale_pair(to_q, word, factor(Q_READ, word)), scale_pair(to_k, word, twice(-1.0f) * factor(K_READ, word));
      scale_pair(to_written, word, fast_exp2(last - factor(TOTAL, word)));
      to_first[0] = add_dot(to_first[0], unpacked(q[word]), pair_of(to_q, word));
      to_first[1] = add_dot(to_first[1], unpacked(k[word]), pair_of(to_k, word));
      z[word] = packed(unpacked(k[word]) * written(word));
    }
    pin(to_first), start_pairs(q, k, z);
    const float first = to_first[0] + to_first[1] + (to_decay[0] + to_decay[1]) * shared.factors[DECAY][0];
    const float of_warp = lane_sum<32>(first);
    wait_for_products<0>(to_q, to_k, to_written, q, k, z);
    if (threadIdx.x % 32 == 0) shared.to_first[threadIdx.x / 32] = of_warp;
    __syncwarp();
    ColumnSum totals;
#pragma unroll
    for (int word = 0; word < 16; ++word)
      totals.add(word, by_all<unpacked>(word, q[word], k[word], z[word]), twice(1.0f));
    publish(TO_TOTAL, totals.total()), finish_written(q, k);
  }

  DEVICE void store_gates(GATE* grad_g, i64 first, int size, int heads, int) {
    if (uniform(threadIdx.x / 32) != 7) return;
    const float2 through = running_sum(published(TO_TOTAL));
    const float before = __shfl_up_sync(~0u, through.y, 1);
    float start = 0.0f;
    for (int warp = 0; warp < 8; ++warp) start += shared.to_first[warp];
    const float2 grads = twice(start) - make_float2(threadIdx.x % 32 ? before : 0.0f, through.x);
    auto live = [&](int i, float grad) { return widened(gates[i]) < LEAST_G ? 0.0f : grad; };
    put_tokens(grad_g + first, heads, size, make_float2(live(0, grads.x), live(1, grads.y)));
  }
};
