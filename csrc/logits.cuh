// A head's logits in the epilogue of products.cuh.
#pragma once
#include "products.cuh"
#include "softcap.cuh"

constexpr int ROW_VALUES = TILE_WIDTH / 4;  // that a thread has of each of its rows

// Value i of the thread's row h, and how far its column lies past that of value 0.
DEVICE float& value_of(Total& total, int h, int i) { return total[i / 2 * 4 + 2 * h + i % 2]; }
DEVICE int column_of(int i) { return i / 2 * 8 + i % 2; }

// Rounds them as a product that stores them does, and caps them.
DEVICE void finish_logits(Total& total, float softcap) {
#pragma unroll
  for (int i = 0; i < TILE_WIDTH / 2; i += 2) {
    const float2 pair = get_pair(Pack<ELEMENT, 2>{rounded<ELEMENT>(total[i], total[i + 1])}, 0);
    total[i] = cap(pair.x, softcap), total[i + 1] = cap(pair.y, softcap);
  }
}

// Over the four lanes of a row.
DEVICE float row_peak(float value) {
  value = fmaxf(value, __shfl_xor_sync(~0u, value, 1));
  return fmaxf(value, __shfl_xor_sync(~0u, value, 2));
}
