// Dropout's mask, from one random seed for each query and each key. Without DROPOUT every weight is kept, at no cost.
#pragma once
#include "wgmma.cuh"

// The rule is symmetric, so either side may be the queries.
struct Dropout {
  const u32 *held_seeds, *streamed_seeds;  // each [heads of all batches, rows]
  int threshold;
  float kept_share;
};

// A kernel's last parameters, if it has them.
#if DROPOUT
#define DROPOUT_PARAMETERS , const u32 *held_seeds, const u32 *streamed_seeds, int threshold, float kept_share
#define DROPOUT_FIELDS held_seeds, streamed_seeds, threshold, kept_share
#else
#define DROPOUT_PARAMETERS
#define DROPOUT_FIELDS
#endif

struct Kept {
  bool x, y;
};

// For a thread's part of a [64, COLUMNS] tile of scores. A warp holds each column's seed once, and shuffles it to the
// lanes that need it, since shared memory is full in the backward.
template <int COLUMNS>
struct DropoutMask {
  u32 of_rows[2], of_columns[(COLUMNS + 31) / 32], of_pair[2];

  // Rows outside the tensor are hidden, so any seed will do for them.
  static DEVICE u32 load(const u32* seeds, int index, int row, int length) {
    return seeds[i64(index) * length + min(max(row, 0), length - 1)];
  }

  DEVICE void load_rows(const Dropout& dropout, int index, int row, int length) {
#pragma unroll
    for (int h = 0; h < 2; ++h) of_rows[h] = load(dropout.held_seeds, index, row + 8 * h, length);
  }

  // Call it before the GEMM of the scores, which hides its latency.
  DEVICE void load_columns(const Dropout& dropout, int index, int first, int length) {
    const int column = first + threadIdx.x % 32;
#pragma unroll
    for (int k = 0; k < COLUMNS; k += 32) of_columns[k / 32] = load(dropout.streamed_seeds, index, column + k, length);
  }

  // For scores[i] and scores[i + 1]. The whole warp must call this, for each even i in turn.
  DEVICE Kept next_pair(const Dropout& dropout, int i) {
    if (!DROPOUT) return {true, true};
    if (i % 4 == 0) {
      const int lane = 2 * i % 32 + fragment_column();
      of_pair[0] = __shfl_sync(~0u, of_columns[i / 16], lane);
      of_pair[1] = __shfl_sync(~0u, of_columns[i / 16], lane + 1);
    }
    const u32 row = of_rows[i / 2 % 2], odd = 2 * row + 1;
    return {int(odd * of_pair[0] + row) >= dropout.threshold, int(odd * of_pair[1] + row) >= dropout.threshold};
  }
};
