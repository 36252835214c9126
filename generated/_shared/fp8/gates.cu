// The gate of an MLP or of experts, which quantises what it has just made. GATE_BACKWARD chooses the kernel.
//
// For experts, `pairs` names the (token, choice) pair of each row, and `places` gets the row of each such pair.
// The gate and the up values are rows of `stride` elements. If INTERLEAVED they alternate in the first of the two.
#include "reduce.cuh"
#include "_shared/common/gating.cuh"
#include "_shared/fp8/activations.cuh"

using Chunk = Pack<ELEMENT, 8>;

// Where the two chunks start that hold a patch's row of the gate and of the up values.
template <typename Pointer>
DEVICE Pointer chunk_at(Pointer gates, Pointer ups, int stride, TilePlace place, int r, int which) {
  const Pointer first = INTERLEAVED ? gates + 2 * place.column() + 8 * which : (which ? ups : gates) + place.column();
  return in_row(first, place.row() + r, stride);
}

// From the order in memory to the gate and the up values, or BACK.
template <bool BACK>
DEVICE void reorder(Chunk& first, Chunk& second) {
  if (!INTERLEAVED) return;
  const Chunk given[2] = {first, second};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const u32 a = BACK ? given[0].word[i] : given[i / 2].word[i % 2 * 2];
    const u32 b = BACK ? given[1].word[i] : given[i / 2].word[i % 2 * 2 + 1];
    (BACK ? (i / 2 ? second : first).word[i % 2 * 2] : first.word[i]) = __byte_perm(a, b, 0x5410);
    (BACK ? (i / 2 ? second : first).word[i % 2 * 2 + 1] : second.word[i]) = __byte_perm(a, b, 0x7632);
  }
}

#if !GATE_BACKWARD
// Quantises the gated values by rows, for experts whose GEMM cannot.
extern "C" __global__ void __launch_bounds__(256, 2)
    fp8_gate_forward(const ELEMENT* gates, const ELEMENT* ups, int stride, int inner, GROUPS_PARAMETERS, float alpha,
                     float limit, int ahead, BLOCKED_PARAMETERS(hidden), const int* pairs, int* places) {
  enter_kernel(false);
  for_each_tile<true>(GROUPS, inner, 1, false, [&](TilePlace place) {
    Patch<ELEMENT> gate, up;
#pragma unroll
    for (int r = 0; r < 8; ++r) {
      gate[r] = load_chunk(place.has(r), chunk_at(gates, ups, stride, place, r, 0));
      up[r] = load_chunk(place.has(r), chunk_at(gates, ups, stride, place, r, 1));
    }
#pragma unroll
    for (int r = 0; r < 8; ++r) {
      reorder<false>(gate[r], up[r]);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 x = get_pair(gate[r], i), y = get_pair(up[r], i);
        set_pair(gate[r], i, Gating{alpha, limit}(x.x, y.x).value, Gating{alpha, limit}(x.y, y.y).value);
      }
    }
    if (!INTERLEAVED) prefetch_tile(gates, stride, place, ahead, rows), prefetch_tile(ups, stride, place, ahead, rows);
    const int mine = place.first + threadIdx.x;
    if (place.across == 0 && threadIdx.x < 128 && mine < place.end) places[pairs[mine]] = mine;
    quantise_tile<false>(gate, place, BLOCKED(hidden), {});
  });
}
#else
DEVICE float2 get_pair(const Pack<e4m3, 8>& chunk, int pair) {
  Pack<f16, 2> halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;"
      : "=r"(halves.word[0])
      : "h"((unsigned short)(chunk.word[pair / 2] >> pair % 2 * 16)));
  return get_pair(halves, 0);
}

// What belongs to each row of a tile.
struct Shared {
  Quantising<ROUTED> quantising;
  float factor[128];  // the routing weight if ROUTED, and else the up values' scale
  int pair[128];
};

// From the gradient of the gated values, quantises those of the gate and of the up values both ways, or else writes
// them to `wide`. It makes the gated values again, and quantises them by columns.
//
// Unless ROUTED, the up values are those that were `saved`. If ROUTED, each row is a pair with a weight,
// and `shares` [parts, rows] gets that weight's gradient, in a part for each 64 channels.
extern "C" __global__ void __launch_bounds__(256, 2)
    fp8_gate_backward(const ELEMENT* grads, const ELEMENT* gates, const ELEMENT* ups, int stride, int inner,
                      GROUPS_PARAMETERS, float alpha, float limit, int ahead, BLOCKED_PARAMETERS(saved),
                      BLOCKED_PARAMETERS(gate_rows), BLOCKED_PARAMETERS(gate_columns), BLOCKED_PARAMETERS(up_rows),
                      BLOCKED_PARAMETERS(up_columns), BLOCKED_PARAMETERS(hidden), ELEMENT* wide, const int* pairs,
                      int* places, const WEIGHT* weights, float* shares) {
  enter_kernel(false);
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  for_each_tile<false>(GROUPS, inner, 1, false, [&](TilePlace place) {
    const int mine = place.first + threadIdx.x;
    const int pair = ROUTED && threadIdx.x < 128 && mine < place.end ? pairs[mine] : 0;
    Patch<ELEMENT> gate, up, grad;
    Patch<e4m3> saved;
#pragma unroll
    for (int r = 0; r < 8; ++r) {
      const i64 line = BLOCKED(saved).index(place.across, place.row() + r);
      gate[r] = load_chunk(place.has(r), chunk_at(gates, ups, stride, place, r, 0));
      if (ROUTED) up[r] = load_chunk(place.has(r), chunk_at(gates, ups, stride, place, r, 1));
      else saved[r] = load_chunk(place.has(r), saved_data + 128 * line + patch_column());
      grad[r] = load_chunk(place.has(r), in_row(grads + place.column(), place.row() + r, inner));
    }
    if (threadIdx.x < 128) {
      const i64 line = BLOCKED(saved).index(place.across, mine);
      shared.factor[threadIdx.x] = mine >= place.end ? 0.0f : ROUTED ? widened(weights[pair]) : saved_scale[line];
      if (ROUTED) shared.pair[threadIdx.x] = pair;
      if (ROUTED && place.across == 0 && mine < place.end) places[pair] = mine;
    }
    __syncthreads();
    prefetch_tile(grads, inner, place, ahead, rows);
    if (!INTERLEAVED) prefetch_tile(gates, stride, place, ahead, rows);
    if (!INTERLEAVED && ROUTED) prefetch_tile(ups, stride, place, ahead, rows);
    if (!ROUTED && ahead && threadIdx.x < 128 && u32(mine + ahead) < rows)
      asm volatile("prefetch.global.L2 [%0];" ::"l"(
          saved_data + 128 * BLOCKED(saved).index(place.across, mine + ahead)));

#pragma unroll
    for (int r = 0; r < 8; ++r) {
      const float factor = shared.factor[patch_row() + r], weight = ROUTED ? factor : 1.0f;
      float share = 0.0f;
      reorder<false>(gate[r], up[r]);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 x = get_pair(gate[r], i), y = ROUTED ? get_pair(up[r], i) : get_pair(saved[r], i);
        const float2 given = get_pair(grad[r], i), weighted = {given.x * weight, given.y * weight};
        const Gated a = Gating{alpha, limit}(x.x, ROUTED ? y.x : y.x * factor);
        const Gated b = Gating{alpha, limit}(x.y, ROUTED ? y.y : y.y * factor);
        share += given.x * a.value, share += given.y * b.value;
        set_pair(gate[r], i, weighted.x * a.dgate, weighted.y * b.dgate);
        set_pair(up[r], i, weighted.x * a.dup, weighted.y * b.dup);
        set_pair(grad[r], i, weight * a.value, weight * b.value);
      }
      if (ROUTED) {
        share = lane_sum<8>(share);
        const i64 part = 2 * place.across + patch_column() / 64;
        store_if(shares && threadIdx.x % 8 == 0 && place.row() + r < place.end,
                 shares + part * rows + shared.pair[patch_row() + r], share);
      }
      if (WIDE) {
        reorder<true>(gate[r], up[r]);
        store_if(place.has(r), chunk_at(wide, wide + inner, stride, place, r, 0), gate[r]);
        store_if(place.has(r), chunk_at(wide, wide + inner, stride, place, r, 1), up[r]);
      }
    }
    quantise_tile<ROUTED>(grad, place, {}, BLOCKED(hidden));
    if (!WIDE) {
      quantise_tile<ROUTED>(gate, place, BLOCKED(gate_rows), BLOCKED(gate_columns));
      quantise_tile<ROUTED>(up, place, BLOCKED(up_rows), BLOCKED(up_columns));
    }
  });
}
#endif
