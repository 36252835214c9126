// Macros: those of products.cuh; SYMMETRIC; POLYNOMIAL.
#include "staged.cuh"

struct StoreStack {
  const TensorMap& out;
  const ELEMENT* a;
  float linear, cubic, quintic;
  using Line = int;

  DEVICE Line line(Place, int row) const { return row; }

  DEVICE void finish(Place place, const Line (&rows)[2], Total& total) const {
    const int side = place.rows;
#pragma unroll
    for (int h = 0; h < 2 * POLYNOMIAL; ++h) {
      const ELEMENT* own = a + (i64(place.matrix) * side + min(rows[h], side - 1)) * side;
#pragma unroll
      for (int j = 0; j < TILE_WIDTH / 8; ++j) {
        const int column = place.column + 8 * j + fragment_column();
        const u32 word = __ldg(reinterpret_cast<const u32*>(own + min(column, side - 2)));
        const float2 x = get_pair(Pack<ELEMENT, 2>{word}, 0);
        float* pair = total + 4 * j + 2 * h;
        pair[0] = quintic * pair[0] + cubic * x.x + (column == rows[h] ? linear : 0.0f);
        pair[1] = quintic * pair[1] + cubic * x.y + (column + 1 == rows[h] ? linear : 0.0f);
      }
    }
    store_staged<false>(out, place, total);
    if (SYMMETRIC && place.column + TILE_WIDTH <= place.row) store_staged<true>(out, place, total);
  }
};

// out = a b^T for each matrix, or with POLYNOMIAL linear I + cubic a + quintic a b^T.
PRODUCT_KERNEL muon_product(LEFT_PARAMETERS, const __grid_constant__ TensorMap right,
                            const __grid_constant__ TensorMap out, const ELEMENT* a, int count, int height, int depth,
                            int width, float linear, float cubic, float quintic) {
  const Stack<SYMMETRIC> tiles = {count, height, depth, width};
  multiply_tiles(LEFT, right, right, tiles, StoreStack{out, a, linear, cubic, quintic});
  wait_for_store_reads();
}
