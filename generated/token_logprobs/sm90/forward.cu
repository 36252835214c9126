// Macros: those of products.cuh; CAPPED.
#include "logits.cuh"
#include "reduce.cuh"

// For each token and tile: the peak, the sum of the exponentials below it, their moment, and the peak's first class.
struct Summarise {
  float4* summaries;
  float* picked;
  const i64* target;
  int classes;
  float sharpness, softcap;

  struct Line {
    int row, label;
  };

  DEVICE Line line(Place place, int row) const { return {row, int(target[min(row, place.rows - 1)])}; }

  DEVICE void finish(Place place, const Line (&lines)[2], Total& total) const {
    const int first = place.column + fragment_column();
    finish_logits(total, softcap);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const bool inside = lines[h].row < place.rows;
      const u32 own = u32(lines[h].label) - first;
      if (__any_sync(~0u, own < TILE_WIDTH || classes - first < TILE_WIDTH)) {
        float logit = 0.0f;
#pragma unroll
        for (int i = 0; i < ROW_VALUES; ++i) {
          float& z = value_of(total, h, i);
          logit = column_of(i) == own ? z : logit, z = column_of(i) < classes - first ? z : MINUS_INFINITY;
        }
        if (inside && own < TILE_WIDTH && own % 8 < 2) picked[lines[h].row] = logit;
        __syncwarp();
      }
      float peak = LOWEST, sum = 0.0f, moment = 0.0f, ahead = -TILE_WIDTH;
#pragma unroll
      for (int i = 0; i < ROW_VALUES; ++i) peak = fmaxf(peak, value_of(total, h, i));
      peak = row_peak(peak);
#pragma unroll
      for (int i = ROW_VALUES - 1; i >= 0; --i) {
        const float z = value_of(total, h, i), shift = (z - peak) * (sharpness * LOG2E), weight = fast_exp2(shift);
        sum += weight, moment += fmaxf(shift, -200.0f) * weight, ahead = z == peak ? -column_of(i) : ahead;
      }
      const float4 summary = {peak, lane_sum<4>(sum), lane_sum<4>(moment) * (1.0f / LOG2E), -row_peak(ahead - first)};
      if (inside && threadIdx.x % 4 == 0)
        summaries[lines[h].row * tiles_in(classes, TILE_WIDTH) + place.column / TILE_WIDTH] = summary;
      __syncwarp();
    }
  }
};

PRODUCT_KERNEL token_logprobs_product(LEFT_PARAMETERS, const __grid_constant__ TensorMap weight, float4* summaries,
                                      float* picked, const i64* target, int tokens, int hidden, int classes,
                                      float sharpness, float softcap) {
  const RaggedRows<int, false> tiles = {{nullptr, 1, tokens}, hidden, classes};
  multiply_tiles(LEFT, weight, weight, tiles, Summarise{summaries, picked, target, classes, sharpness, softcap});
}
