// Macros: the types INPUT and WEIGHT; WEIGHTED; WIDTH; GROUP threads per row; ROWS per block.
#include "reduce.cuh"

constexpr int N = 16 / sizeof(INPUT);
constexpr int ROW_PACKS = WIDTH / N;
constexpr int PACKS = (ROW_PACKS + GROUP - 1) / GROUP;
constexpr int THREADS = GROUP * ROWS;
using Data = Pack<INPUT, N>;

extern "C" __global__ void __launch_bounds__(THREADS, 1024 / THREADS) rms_norm_forward(
    const INPUT* __restrict__ input, const Pack<WEIGHT, N>* __restrict__ weight, Data* __restrict__ output,
    float* __restrict__ rstd, i64 count, i64 stride, float eps, float offset) {
  __shared__ float slots[32];
  const int lane = threadIdx.x % GROUP;
  const i64 row = i64(blockIdx.x) * ROWS + threadIdx.x / GROUP;
  const bool real = ROWS == 1 || row < count;
  auto mine = [&](int p) { return real && (ROW_PACKS % GROUP == 0 || p * GROUP + lane < ROW_PACKS); };

  Data x[PACKS] = {};
#pragma unroll
  for (int p = 0; p < PACKS; ++p)
    if (mine(p)) x[p] = reinterpret_cast<const Data*>(input + row * stride)[p * GROUP + lane];

  float even = 0.0f, odd = 0.0f;
#pragma unroll
  for (int p = 0; p < PACKS; ++p)
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      const float2 v = get_pair(x[p], i);
      even += v.x * v.x;
      odd += v.y * v.y;
    }
  const float r = rsqrtf(group_sum<GROUP>(even + odd, slots) * (1.0f / WIDTH) + eps);
  if (real && lane == 0) rstd[row] = r;

#pragma unroll
  for (int p = 0; p < PACKS; ++p) {
    if (!mine(p)) continue;
    Pack<WEIGHT, N> w = {};
    if (WEIGHTED) w = weight[p * GROUP + lane];
    Data y;
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      const float2 v = get_pair(x[p], i), s = get_pair(w, i);
      const float shift = WEIGHTED ? offset : 1.0f;
      set_pair(y, i, v.x * r * (s.x + shift), v.y * r * (s.y + shift));
    }
    output[row * ROW_PACKS + p * GROUP + lane] = y;
  }
}
