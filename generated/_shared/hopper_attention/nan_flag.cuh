#pragma once
#include "prelude.cuh"

// Raises the flag if any of a thread's results is NaN, which may have come from another document in its tile.
// _shared/attention/repair.py says what follows.
template <int N>
DEVICE void flag_nan(int* flag, const float (&values)[N]) {
  if (!TABLE) return;
  float even = values[0], odd = values[1];
#pragma unroll
  for (int i = 2; i < N; i += 2) even += values[i], odd += values[i + 1];
  const float sum = even + odd;
  asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p st.global.b32 [%0], %1;}" ::"l"(flag), "r"(int(sum != sum)));
}
