// Grouped products on products.cuh. Results are contiguous, and their sizes are multiples of 8 but for the ragged one.
//
// GROUPED_ROWS or GROUPED_SUMS chooses the kernel. OFFSET is the type of the ends, and BIAS, if any, that of the bias.
#pragma once
#include "finishers.cuh"
#include "staged.cuh"

#ifndef BIAS
#define BIAS void
#define NO_BIAS
#endif

#if GROUPED_ROWS
struct StoreRows {
  static constexpr int CHUNKS = 1;
  static constexpr bool MOVES = SCATTER;
  ELEMENT* out;
  const BIAS* bias;
  const int* places;
  int width;
  struct Fetched {};

  DEVICE int chunk(int lane, int) const { return lane; }
  DEVICE void fetch(Place, Row, Fetched&) const {}

  DEVICE void adjust(Place place, Total& total) const {
#ifndef NO_BIAS
    if (place.end) add_vector<0, TILE_WIDTH / 2>(total, bias + i64(place.matrix) * width, place.column, width);
#endif
  }

  DEVICE void finish(Place place, Row row, const Chunk (&values)[1], Fetched) const {
    const int column = place.column + 8 * row.lane;
    store_if(row.exists && column < width, in_row(out + column, row.place, width), values[0]);
  }
};

// out[row] = a[row] b[group] + bias[group], and zeros past the last end. With SCATTER, out[places[row]] and no zeros.
PRODUCT_KERNEL grouped_rows(LEFT_PARAMETERS, const __grid_constant__ TensorMap right, ELEMENT* out, const BIAS* bias,
                            const int* places, const OFFSET* ends, int groups, int rows, int depth, int width) {
  const RaggedRows<OFFSET, !SCATTER> tiles = {{ends, groups, rows}, depth, width};
  multiply_and_finish(LEFT, right, right, tiles, StoreRows{out, bias, places, width});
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
