// Newton-Schulz GEMMs. mainloop.cuh gives the warps' roles and barriers.
// Macros: those of mainloop.cuh; SYMMETRIC; POLYNOMIAL.
#include "_shared/gemm/epilogue_tma.cuh"

struct NewtonSchulz {
  const TensorMap& out;
  const ELEMENT* a;
  float linear, cubic, quintic;
  using RowState = int;

  DEVICE RowState row_state(TileCoord, int row) const { return row; }

  DEVICE void finish(TileCoord coord, const RowState (&rows)[2], Accumulator& acc) const {
    const int side = coord.rows;
#pragma unroll
    for (int h = 0; h < 2 * POLYNOMIAL; ++h) {
      const ELEMENT* own = a + (i64(coord.matrix) * side + min(rows[h], side - 1)) * side;
#pragma unroll
      for (int j = 0; j < BLOCK_N / 8; ++j) {
        const int column = coord.column + 8 * j + fragment_column();
        const u32 word = __ldg(reinterpret_cast<const u32*>(own + min(column, side - 2)));
        const float2 x = get_pair(Pack<ELEMENT, 2>{word}, 0);
        float* pair = acc + 4 * j + 2 * h;
        pair[0] = quintic * pair[0] + cubic * x.x + (column == rows[h] ? linear : 0.0f);
        pair[1] = quintic * pair[1] + cubic * x.y + (column + 1 == rows[h] ? linear : 0.0f);
      }
    }
    store_with_tma<false>(out, coord, acc);
    if (SYMMETRIC && coord.column + BLOCK_N <= coord.row) store_with_tma<true>(out, coord, acc);
  }
};

// out = a b^T for each matrix, or with POLYNOMIAL linear I + cubic a + quintic a b^T.
GEMM_KERNEL muon_gemm(u32* counter, A_PARAMETERS, const __grid_constant__ TensorMap b_map,
                      const __grid_constant__ TensorMap out, const ELEMENT* a, int count, int height, int size_k,
                      int width, float linear, float cubic, float quintic) {
  const Batched<SYMMETRIC> scheduler = {count, height, size_k, width};
  gemm(counter, A_OPERAND, b_map, b_map, scheduler, NewtonSchulz{out, a, linear, cubic, quintic});
  wait_for_store_reads();
}
