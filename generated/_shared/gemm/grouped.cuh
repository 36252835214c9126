// Grouped GEMMs on mainloop.cuh. Results are contiguous, and all sizes but the grouped one are multiples of 8.
//
// M_GROUPED_GEMM or K_GROUPED_GEMM chooses the kernel. OFFSET is the type of the ends, and BIAS, if any, that of the
// bias.
#pragma once
#include "_shared/gemm/epilogue_warps.cuh"
#include "_shared/gemm/epilogue_tma.cuh"

#ifndef BIAS
#define BIAS void
#define NO_BIAS
#endif

#if M_GROUPED_GEMM
struct StoreRows {
  static constexpr int CHUNKS = 1;
  static constexpr bool MAPS_ROWS = SCATTER;
  ELEMENT* out;
  const BIAS* bias;
  const int* row_map;
  int width;
  struct Fetched {};

  DEVICE int chunk(int lane, int) const { return lane; }
  DEVICE void fetch(TileCoord, Row, Fetched&) const {}

  DEVICE void adjust(TileCoord coord, Accumulator& acc) const {
#ifndef NO_BIAS
    if (coord.end) add_vector<0, BLOCK_N / 2>(acc, bias + i64(coord.matrix) * width, coord.column, width);
#endif
  }

  DEVICE void finish(TileCoord coord, Row row, const Chunk (&values)[1], Fetched) const {
    const int column = coord.column + 8 * row.lane;
    store_if(row.exists && column < width, in_row(out + column, row.in_memory, width), values[0]);
  }
};

// out[row] = a[row] b[group] + bias[group], and zeros past the last end. With SCATTER, out[places[row]] and no zeros.
GEMM_KERNEL m_grouped_gemm(u32* counter, A_PARAMETERS, const __grid_constant__ TensorMap b_map, ELEMENT* out,
                           const BIAS* bias, const int* row_map, const OFFSET* ends, int groups, int rows, int size_k,
                           int width) {
  const MGrouped<OFFSET, !SCATTER> scheduler = {{ends, groups, rows}, size_k, width};
  gemm_with_epilogue_warps(counter, A_OPERAND, b_map, b_map, scheduler, StoreRows{out, bias, row_map, width});
}
#endif

#if K_GROUPED_GEMM
struct StoreTile {
  const TensorMap& out;
  using RowState = int;

  DEVICE RowState row_state(TileCoord, int row) const { return row; }
  DEVICE void finish(TileCoord coord, const RowState (&)[2], Accumulator& acc) const {
    store_with_tma<TRANSPOSED>(out, coord, acc);
  }
};

// out[group] = a[its rows]^T b[its rows], or if TRANSPOSED the transpose of that.
GEMM_KERNEL k_grouped_gemm(u32* counter, A_PARAMETERS, const __grid_constant__ TensorMap b_map,
                           const __grid_constant__ TensorMap out, const OFFSET* ends, const int* order, int groups,
                           int rows, int height, int width) {
  const KGrouped<OFFSET> scheduler = {{ends, groups, rows}, order, height, width};
  gemm(counter, A_OPERAND, b_map, b_map, scheduler, StoreTile{out});
  wait_for_store_reads();
}
#endif
