// The head's GEMM, with the softmax's statistics in its epilogue. mainloop.cuh gives the warps' roles and barriers.
// Macros: those of mainloop.cuh; CAPPED.
#include "_shared/losses/logits.cuh"
#include "reduce.cuh"

// For each token and tile: the peak, the sum of the exponentials below it, their moment, and the peak's first class.
struct Summarise {
  float4* summaries;
  float* picked;
  const i64* target;
  int classes;
  float sharpness, softcap;

  struct RowState {
    int row, label;
  };

  DEVICE RowState row_state(TileCoord coord, int row) const { return {row, int(target[min(row, coord.rows - 1)])}; }

  DEVICE void finish(TileCoord coord, const RowState (&states)[2], Accumulator& acc) const {
    const int first = coord.column + fragment_column();
    finish_logits(acc, softcap);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const bool inside = states[h].row < coord.rows;
      const u32 own = u32(states[h].label) - first;
      if (__any_sync(~0u, own < BLOCK_N || classes - first < BLOCK_N)) {
        float logit = 0.0f;
#pragma unroll
        for (int i = 0; i < ROW_VALUES; ++i) {
          float& z = value_of(acc, h, i);
          logit = column_of(i) == own ? z : logit, z = column_of(i) < classes - first ? z : MINUS_INFINITY;
        }
        if (inside && own < BLOCK_N && own % 8 < 2) picked[states[h].row] = logit;
        __syncwarp();
      }
      float peak = LOWEST, sum = 0.0f, moment = 0.0f, ahead = -BLOCK_N;
#pragma unroll
      for (int i = 0; i < ROW_VALUES; ++i) peak = fmaxf(peak, value_of(acc, h, i));
      peak = row_peak(peak);
#pragma unroll
      for (int i = ROW_VALUES - 1; i >= 0; --i) {
        const float z = value_of(acc, h, i), shift = (z - peak) * (sharpness * LOG2E), weight = fast_exp2(shift);
        sum += weight, moment += fmaxf(shift, -200.0f) * weight, ahead = z == peak ? -column_of(i) : ahead;
      }
      const float4 summary = {peak, lane_sum<4>(sum), lane_sum<4>(moment) * (1.0f / LOG2E), -row_peak(ahead - first)};
      if (inside && threadIdx.x % 4 == 0)
        summaries[states[h].row * tiles_in(classes, BLOCK_N) + coord.column / BLOCK_N] = summary;
      __syncwarp();
    }
  }
};

GEMM_KERNEL token_logprobs_gemm(u32* counter, A_PARAMETERS, const __grid_constant__ TensorMap weight, float4* summaries,
                                float* picked, const i64* target, int tokens, int hidden, int classes, float sharpness,
                                float softcap) {
  const MGrouped<int, false> scheduler = {{nullptr, 1, tokens}, hidden, classes};
  gemm(counter, A_OPERAND, weight, weight, scheduler, Summarise{summaries, picked, target, classes, sharpness, softcap});
}
