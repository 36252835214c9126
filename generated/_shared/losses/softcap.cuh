// The soft cap on logits, if the macro CAPPED is set.
#pragma once
#include "arithmetic.cuh"

constexpr float LOWEST = -3.4028234663852886e38f;

// It leaves -inf, which marks what is left out.
DEVICE float cap(float x, float softcap) {
  return !CAPPED || x == MINUS_INFINITY ? x : softcap * exact_tanh(x * __frcp_rn(softcap));
}

// At a capped logit.
DEVICE float cap_derivative(float z, float softcap) {
  const float ratio = fmaxf(z * __frcp_rn(softcap), -1.0f);
  return CAPPED ? 1.0f - ratio * ratio : 1.0f;
}
