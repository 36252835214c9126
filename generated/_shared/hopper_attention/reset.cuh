#pragma once
#include "prelude.cuh"

// reset.py launches it.
extern "C" __global__ void attention_reset(int* words) {
  let_next_kernel_start();
  words[threadIdx.x] = 0;
}
