// Sums across threads, in a fixed order.
#pragma once
#include "prelude.cuh"

// The sum over each aligned group of LANES lanes, a power of two, in all of them. The whole warp must call it.
template <int LANES>
DEVICE float lane_sum(float value) {
#pragma unroll
  for (int step = LANES / 2; step > 0; step /= 2) value += __shfl_xor_sync(0xffffffffu, value, step);
  return value;
}

// The sum over each group of THREADS adjacent threads, in all of them: a power of two, or a multiple of 32.
// The whole block must call it. `slots` holds a float per warp of the block. There is one barrier, between writing and
// reading them, so consecutive calls must alternate between two sets of slots.
template <int THREADS>
DEVICE float group_sum(float value, float* slots) {
  value = lane_sum<(THREADS < 32 ? THREADS : 32)>(value);
  if constexpr (THREADS > 32) {
    constexpr int WARPS = THREADS / 32;
    if (threadIdx.x % 32 == 0) slots[threadIdx.x / 32] = value;
    __syncthreads();
    const float* mine = slots + threadIdx.x / THREADS * WARPS;
    value = 0.0f;
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) value += mine[warp];
  }
  return value;
}

// Two such sums behind one barrier. `slots` holds a pair per warp.
template <int THREADS>
DEVICE float2 group_sums(float first, float second, float2* slots) {
  constexpr int LANES = THREADS < 32 ? THREADS : 32;
  float2 sums = make_float2(lane_sum<LANES>(first), lane_sum<LANES>(second));
  if constexpr (THREADS > 32) {
    if (threadIdx.x % 32 == 0) slots[threadIdx.x / 32] = sums;
    __syncthreads();
    const float2* mine = slots + threadIdx.x / THREADS * (THREADS / 32);
    sums = make_float2(0.0f, 0.0f);
#pragma unroll
    for (int warp = 0; warp < THREADS / 32; ++warp) sums.x += mine[warp].x, sums.y += mine[warp].y;
  }
  return sums;
}
