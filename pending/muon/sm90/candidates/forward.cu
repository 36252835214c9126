// Macros: those of products.cuh; SYMMETRIC; POLYNOMIAL.
#include "chunks.cuh"
#include "products.cuh"

struct StoreStack {
  ELEMENT* out;
  const ELEMENT* a;
  int height, width;
  float linear, cubic, quintic;
  using Line = int;

  DEVICE Line line(Place, int row) const { return row; }

  DEVICE void finish(Place place, const Line (&rows)[2], Total& total) const {
    const i64 first = i64(place.matrix) * height * width;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const ELEMENT* own = a + first + i64(min(rows[h], height - 1)) * width;
#pragma unroll
      for (int j = 0; j < POLYNOMIAL * TILE_WIDTH / 8; ++j) {
        const int column = place.column + 8 * j + fragment_column();
        const float2 x =
            get_pair(Pack<ELEMENT, 2>{__ldg(reinterpret_cast<const u32*>(own + min(column, width - 2)))}, 0);
        float* pair = total + 4 * j + 2 * h;
        pair[0] = quintic * pair[0] + cubic * x.x + (column == rows[h] ? linear : 0.0f);
        pair[1] = quintic * pair[1] + cubic * x.y + (column + 1 == rows[h] ? linear : 0.0f);
      }
      ELEMENT* row = out + first + i64(rows[h]) * width + place.column;
      store_row(row, rows[h] < height ? width - place.column : 0, total, h, 1.0f);
    }
    if (SYMMETRIC && place.column + TILE_WIDTH <= place.row)
      store_transposed(out + first, height, width, rows[0], place.column, total);
  }
};

// out = a b^T for each matrix, or with POLYNOMIAL linear I + cubic a + quintic a b^T.
PRODUCT_KERNEL muon_product(LEFT_PARAMETERS, const __grid_constant__ TensorMap right, ELEMENT* out, const ELEMENT* a,
                            int count, int height, int depth, int width, float linear, float cubic, float quintic) {
  const Stack<SYMMETRIC> tiles = {count, height, depth, width};
  multiply_tiles(LEFT, right, right, tiles, StoreStack{out, a, height, width, linear, cubic, quintic});
}
