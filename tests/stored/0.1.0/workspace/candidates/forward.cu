// Macros: those of rows.cuh; the type WEIGHT; WEIGHTED.
#include "rows.cuh"

// No pointer is __restrict__, or its loads could move above the wait.
extern "C" __global__ void __launch_bounds__(THREADS, 1024 / THREADS) rms_norm_forward(
    const INPUT* input, const Pack<WEIGHT, N>* weight, Data* output, float* rstd, i64 count, i64 stride, float eps,
    float offset) {
  __shared__ float slots[32];
  const i64 row = i64(blockIdx.x) * ROWS + threadIdx.x / GROUP;
  const bool real = ROWS == 1 || row < count;
  wait_for_previous_kernel();

  Data x[PACKS] = {};
  Pack<WEIGHT, N> w[PACKS] = {};
  EACH_PACK if (real && mine(p)) x[p] = reinterpret_cast<const Data*>(input + row * stride)[place(p)];
  EACH_PACK if (WEIGHTED && mine(p)) w[p] = weight[place(p)];

  float even = 0.0f, odd = 0.0f;
  EACH_PACK EACH_PAIR {
    const float2 v = get_pair(x[p], i);
    even += v.x * v.x, odd += v.y * v.y;
  }
  const float r = rsqrtf(group_sum<GROUP>(even + odd, slots) * (1.0f / WIDTH) + eps);

  const float shift = WEIGHTED ? offset : 1.0f;
  EACH_PACK {
    Data y;
    EACH_PAIR {
      const float2 v = get_pair(x[p], i), s = get_pair(w[p], i);
      set_pair(y, i, v.x * r * (s.x + shift), v.y * r * (s.y + shift));
    }
    if (real && mine(p)) output[row * ROW_PACKS + place(p)] = y;
  }
  if (real && place(0) == 0) rstd[row] = r;
}
