// Constants and elementwise functions.
#pragma once
#include "prelude.cuh"

#define MINUS_INFINITY __int_as_float(0xff800000)
constexpr float LOG2E = 1.4426950408889634f;

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float widened(float x) { return x; }

template <typename Half>
DEVICE float widened(Half x) {
  return get_pair(Pack<Half, 2>{x.bits}, 0).x;
}

// To a relative 1e-6, where the hardware's own gives 5e-4.
DEVICE float exact_tanh(float x) {
  const float square = x * x, series = x * (1.0f + square * (square * (2.0f / 15.0f) - 1.0f / 3.0f));
  float inverse = fast_exp2(x * (2.0f * LOG2E)) + 1.0f;
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(inverse));
  return square < 0.01f ? series : 1.0f - 2.0f * inverse;
}
