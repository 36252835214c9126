// What a warpgroup does with a result in its registers. wgmma.cuh gives the layout.
#pragma once
#include "wgmma.cuh"

template <int N>
DEVICE void clear(float (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] = 0.0f;
}

// Multiplies this thread's two rows.
template <int N>
DEVICE void scale_rows(float (&values)[N], const float (&factor)[2]) {
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] *= factor[i / 2 % 2];
}

template <typename T>
DEVICE u32 rounded(float x, float y) {
  Pack<T, 2> pair;
  set_pair(pair, 0, x, y);
  return pair.word[0];
}

template <typename T, int N>
DEVICE void round_pairs(u32 (&pairs)[N / 2], const float (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N / 2; ++i) pairs[i] = rounded<T>(values[2 * i], values[2 * i + 1]);
}

// Writes rounded pairs to the 64 rows of a tile from `first` on.
template <int ROWS, int COLUMNS>
DEVICE void store_tile(Tile<ROWS, COLUMNS>& tile, int first, const u32 (&pairs)[COLUMNS / 4]) {
  const u32 lane = threadIdx.x % 32, row = first + threadIdx.x % 128 / 32 * 16 + lane % 16;
  const u32 start = shared_address(&tile) + row * 128, swizzle = (lane / 16 ^ lane % 8) * 16;
#pragma unroll
  for (int i = 0; i < COLUMNS / 16; ++i) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     start + i / 4 * tile.PANEL_BYTES + (swizzle ^ i % 4 * 32)),
                 "r"(pairs[4 * i]), "r"(pairs[4 * i + 1]), "r"(pairs[4 * i + 2]), "r"(pairs[4 * i + 3])
                 : "memory");
  }
}

// Exchanges `low` of the lane with this bit set and `high` of its partner.
DEVICE void swap_across(u32& low, u32& high, int bit) {
  const bool upper = threadIdx.x & bit;
  const u32 received = __shfl_xor_sync(~0u, upper ? low : high, bit);
  low = upper ? received : low, high = upper ? high : received;
}

// Writes the first `columns` (a multiple of 8) of this thread's row h, times `factor`. The four lanes of a row first
// trade pairs, so that each stores 16 adjacent bytes. The whole warp must call this.
template <typename T, int N>
DEVICE void store_row(T* row, int columns, const float (&values)[N], int h, float factor) {
  const int mine = threadIdx.x % 4 * 8;
#pragma unroll
  for (int group = 0; group < N / 16; ++group) {
    u32 word[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float* pair = values + 16 * group + 4 * j + 2 * h;
      word[j] = rounded<T>(pair[0] * factor, pair[1] * factor);
    }
    swap_across(word[0], word[1], 1), swap_across(word[2], word[3], 1);
    swap_across(word[0], word[2], 2), swap_across(word[1], word[3], 2);
    // With a predicate, since after a branch the compiler no longer takes the warp to be in step.
    asm volatile("{.reg .pred p; setp.lt.s32 p, %5, %6; @p st.global.v4.b32 [%0], {%1, %2, %3, %4};}" ::"l"(
                     row + mine + 32 * group),
                 "r"(word[0]), "r"(word[1]), "r"(word[2]), "r"(word[3]), "r"(32 * group), "r"(columns - mine));
  }
}
