// A head's GEMM with the exponentials in its epilogue. mainloop.cuh gives its warps' roles and barriers.
//
// Macros: CAPPED; GRADIENT, which stores the exponentials; and those of mainloop.cuh.
#include "reduce.cuh"
#include "_shared/losses/logits.cuh"

// The tiles in some bands of 256 tokens. Bands that are 32 apart share a bit.
struct Bands : MGrouped<int, false> {
  u32 wanted;

  DEVICE bool next(Queue& queue, TileCoord& coord) {
    while (MGrouped::next(queue, coord))
      if (wanted >> coord.row / 256 % 32 & 1) return true;
    return false;
  }
};

// Leaves exp(logit - reference) in place of each logit, with zero at the label, and each tile's peak and sum.
struct Exponentials {
  ELEMENT* out;
  i64 stride;
  float2* partials;
  const i64* target;
  const float* references;
  int classes;
  float softcap;

  struct RowState {
    int row, label;
    float reference;
  };

  DEVICE RowState row_state(TileCoord coord, int row) const {
    const int token = min(row, coord.rows - 1);
    return {row, int(target[token]), references[token]};
  }

  DEVICE void finish(TileCoord coord, const RowState (&states)[2], Accumulator& acc) const {
    const int first = coord.column + fragment_column();
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int own = states[h].label - first, end = classes - first;
      if (__any_sync(~0u, u32(own) < BLOCK_N || end < BLOCK_N)) {
#pragma unroll
        for (int i = 0; i < ROW_VALUES; ++i)
          if (column_of(i) == own || column_of(i) >= end) value_of(acc, h, i) = MINUS_INFINITY;
      }
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      float peak = LOWEST, sum = 0.0f;
#pragma unroll
      for (int i = 0; i < ROW_VALUES; ++i) {
        float& z = value_of(acc, h, i);
        z = cap(z, softcap);
        const float weight = fast_exp2(z * LOG2E - states[h].reference * LOG2E);
        peak = fmaxf(peak, z), sum += weight, z = weight * cap_derivative(z, softcap);
      }
      const int row = states[h].row;
      const bool inside = row < coord.rows;
      if (GRADIENT)
        store_row(out + row * stride + coord.column, inside ? int(stride) - coord.column : 0, acc, h, 1.0f);
      peak = row_peak(peak), sum = lane_sum<4>(sum);
      if (inside && threadIdx.x % 4 == 0) partials[i64(coord.column / BLOCK_N) * coord.rows + row] = {peak, sum};
      __syncwarp();
    }
  }
};

// With `recompute`, it makes only the bands of 256 tokens that hold a nonzero flag.
GEMM_KERNEL linear_cross_entropy_gemm(u32* counter, A_PARAMETERS, const __grid_constant__ TensorMap weight,
                                      ELEMENT* out, i64 stride, float2* partials, const i64* target,
                                      const float* references, const int* recompute, int tokens, int classes,
                                      int hidden, float softcap) {
  u32 bands = ~0u;
  if (recompute) {
    wait_for_previous_kernel();
    bands = 0;
    for (int group = threadIdx.x % 32; 16 * group < tokens; group += 32) bands |= recompute[group] << group / 16 % 32;
    bands = __reduce_or_sync(~0u, bands);
    if (!bands) return;
  }
  const Bands scheduler = {{{nullptr, 1, tokens}, hidden, classes}, bands};
  const Exponentials epilogue = {out, stride, partials, target, references, classes, softcap};
  gemm(counter, A_OPERAND, weight, weight, scheduler, epilogue);
}
