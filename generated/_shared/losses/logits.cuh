// A head's logits in the epilogue of mainloop.cuh.
#pragma once
#include "_shared/gemm/mainloop.cuh"
#include "_shared/losses/softcap.cuh"

constexpr int ROW_VALUES = BLOCK_N / 4;  // that a thread has of each of its rows

// Value i of the thread's row h, and how far its column lies past that of value 0.
DEVICE float& value_of(Accumulator& acc, int h, int i) { return acc[i / 2 * 4 + 2 * h + i % 2]; }
DEVICE int column_of(int i) { return i / 2 * 8 + i % 2; }

// Rounds them as a GEMM that stores them does, and caps them.
DEVICE void finish_logits(Accumulator& acc, float softcap) {
#pragma unroll
  for (int i = 0; i < BLOCK_N / 2; i += 2) {
    const float2 pair = get_pair(Pack<ELEMENT, 2>{rounded<ELEMENT>(acc[i], acc[i + 1])}, 0);
    acc[i] = cap(pair.x, softcap), acc[i + 1] = cap(pair.y, softcap);
  }
}

// Over the four lanes of a row.
DEVICE float row_peak(float value) {
  value = fmaxf(value, __shfl_xor_sync(~0u, value, 1));
  return fmaxf(value, __shfl_xor_sync(~0u, value, 2));
}
