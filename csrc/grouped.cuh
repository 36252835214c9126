// Grouped products on products.cuh. Results are contiguous, and their sizes are multiples of 8 but for the ragged one.
//
// GROUPED_ROWS or GROUPED_SUMS chooses the kernel. OFFSET is the type of the ends, and BIAS, if any, that of the bias.
#pragma once
#include "chunks.cuh"
#include "staged.cuh"

#ifndef BIAS
#define BIAS void
#define NO_BIAS
#endif

#if GROUPED_ROWS
struct StoreRows {
  ELEMENT* out;
  const BIAS* bias;
  const int* places;
  int width;
  using Line = int;  // of `out`, or -1

  DEVICE Line line(Place place, int row) const {
    const int inside = min(row, place.rows - 1), target = SCATTER ? __ldg(places + inside) : inside;
    return row < place.rows ? target : -1;
  }

  DEVICE void finish(Place place, const Line (&lines)[2], Total& total) const {
#ifndef NO_BIAS
    if (place.end) add_vector<0, TILE_WIDTH / 2>(total, bias + i64(place.matrix) * width, place.column, width);
#endif
#pragma unroll
    for (int h = 0; h < 2; ++h)
      store_row(out + i64(lines[h]) * width + place.column, lines[h] < 0 ? 0 : width - place.column, total, h, 1.0f);
  }
};

// out[row] = a[row] b[group] + bias[group], and zeros past the last end. With SCATTER, out[places[row]] and no zeros.
PRODUCT_KERNEL grouped_rows(LEFT_PARAMETERS, const __grid_constant__ TensorMap right, ELEMENT* out, const BIAS* bias,
                            const int* places, const OFFSET* ends, int groups, int rows, int depth, int width) {
  const RaggedRows<OFFSET, !SCATTER> tiles = {{ends, groups, rows}, depth, width};
  multiply_tiles(LEFT, right, right, tiles, StoreRows{out, bias, places, width});
}
#endif

#if GROUPED_SUMS
struct StoreSums {
  const TensorMap& out;
  using Line = int;

  DEVICE Line line(Place, int row) const { return row; }
  DEVICE void finish(Place place, const Line (&)[2], Total& total) const {
    store_staged<TRANSPOSED>(out, place, total);
  }
};

// out[group] = a[its rows]^T b[its rows], or if TRANSPOSED the transpose of that.
PRODUCT_KERNEL grouped_sums(LEFT_PARAMETERS, const __grid_constant__ TensorMap right,
                            const __grid_constant__ TensorMap out, const OFFSET* ends, const int* order, int groups,
                            int rows, int height, int width) {
  const RaggedSums<OFFSET> tiles = {{ends, groups, rows}, order, height, width};
  multiply_tiles(LEFT, right, right, tiles, StoreSums{out});
  wait_for_store_reads();
}
#endif
