// Lists the tiles of one or two grouped GEMMs, in the order in which the clusters of queued.cuh take them.
//
//   OFFSET          the type of the groups' ends, which must rise
//   FORM_0, FORM_1  each GEMM's `Form`. The second may be ABSENT.
//   BAND_BYTES      of an operand, which the tile swizzle keeps in L2
#pragma once
#include "prelude.cuh"

// M-grouped is [R, K] x [G, K, N], named for the layout of B. K-grouped is [R, M]^T x [R, N].
enum Form { ABSENT, M_GROUPED_K_MAJOR, M_GROUPED_N_MAJOR, K_GROUPED };

constexpr int TILE = 256;     // the most rows and columns of a cluster's tile
constexpr int ROW_STEP = 16;  // the kernel has a wgmma for each multiple of so many rows
constexpr int MIN_BAND = 10;  // in tiles
constexpr int LIST_THREADS = 128;
constexpr int STOP = -1;

struct alignas(16) TileCoord {
  int gemm;  // 0, 1 or STOP
  int group;
  int row, height, column;  // `row` is A's
  int first_k, size_k;
  int output_row;
};

struct Queue {
  int next, count, padding[6];
  TileCoord tiles[1];  // `count` of them, and then a STOP
};

DEVICE int tiles_in(int size, int tile) { return (size + tile - 1) / tile; }

// Where part i starts, if `total` is cut into `parts` nearly equal ones.
DEVICE int part_start(int total, int parts, int i) { return total / parts * i + min(i, total % parts); }

// `fixed` is K of an M-grouped GEMM, and M of a K-grouped one. The rows past the last end count as one more group,
// whose tiles in an M-grouped GEMM add up nothing.
template <int FORM>
struct GemmShape {
  int fixed, width, groups;

  // Of the result of a group of this length.
  DEVICE int height(int group, int length) const {
    return FORM == ABSENT ? 0 : FORM != K_GROUPED ? length : group < groups ? fixed : 0;
  }

  DEVICE int tiles(int group, int length) const {
    return tiles_in(height(group, length), TILE) * tiles_in(width, TILE);
  }

  // The tile swizzle cuts the shorter side of the group's result into bands, and walks along each.
  DEVICE void list(TileCoord* to, int gemm, int group, int start, int length) const {
    const int rows = height(group, length), high = tiles_in(rows, TILE), wide = tiles_in(width, TILE);
    if (rows == 0) return;
    const int size_k = FORM == K_GROUPED ? length : group < groups ? fixed : 0;
    const int shorter = min(high, wide), longer = max(high, wide), row_steps = tiles_in(rows, ROW_STEP);
    const int widest = max(MIN_BAND, BAND_BYTES / (2 * TILE) / max(size_k, 1));
    const int band = tiles_in(shorter, tiles_in(shorter, widest));
    for (int index = threadIdx.x; index < high * wide; index += LIST_THREADS) {
      const int first = index / (band * longer) * band, within = index - first * longer;
      const int breadth = min(band, shorter - first), minor = first + within % breadth, major = within / breadth;
      const int i = high <= wide ? minor : major, j = high <= wide ? major : minor;
      if (FORM == K_GROUPED) {
        const int row = i * TILE;
        to[index] = {gemm, group, row, min(TILE, rows - row), j * TILE, start, size_k, group * fixed + row};
      } else {  // a group's tiles are about equally high
        const int row = part_start(row_steps, high, i) * ROW_STEP;
        const int end = min(part_start(row_steps, high, i + 1) * ROW_STEP, rows);
        to[index] = {gemm, group, start + row, end - row, j * TILE, 0, size_k, start + row};
      }
    }
  }
};

// One block for each group, and one for the rows past the last end. With `interleave` the two GEMMs alternate by group.
extern "C" __global__ void __launch_bounds__(LIST_THREADS)
    list_tiles(Queue* queue, const OFFSET* ends, int groups, int ragged, int fixed_0, int width_0, int fixed_1,
               int width_1, int interleave) {
  // A K-grouped tile takes as long as its group is, so a long group that came last would leave most clusters idle.
  constexpr bool LONGEST_FIRST = FORM_0 == K_GROUPED || FORM_1 == K_GROUPED;
  let_next_kernel_start();
  const GemmShape<FORM_0> first{fixed_0, width_0, groups};
  const GemmShape<FORM_1> second{fixed_1, width_1, groups};
  const auto end_of = [&](int g) { return g < 0 ? 0 : g < groups ? max(0, min(int(ends[g]), ragged)) : ragged; };
  const auto length_of = [&](int g) { return max(0, end_of(g) - end_of(g - 1)); };
  const int group = blockIdx.x, start = end_of(group - 1), length = length_of(group);

  int before_0 = 0, before_1 = 0, total_0 = 0, total_1 = 0;
#pragma unroll 4
  for (int g = threadIdx.x % 32; g <= groups; g += 32) {
    const int other = length_of(g), tiles_0 = first.tiles(g, other), tiles_1 = second.tiles(g, other);
    total_0 += tiles_0, total_1 += tiles_1;
    if (LONGEST_FIRST && other != length ? other > length : g < group) before_0 += tiles_0, before_1 += tiles_1;
  }
  before_0 = __reduce_add_sync(~0u, before_0), before_1 = __reduce_add_sync(~0u, before_1);
  total_0 = __reduce_add_sync(~0u, total_0), total_1 = __reduce_add_sync(~0u, total_1);

  const int at_0 = interleave ? before_0 + before_1 : before_0;
  const int at_1 = interleave ? at_0 + first.tiles(group, length) : total_0 + before_1;
  first.list(queue->tiles + at_0, 0, group, start, length);
  second.list(queue->tiles + at_1, 1, group, start, length);
  if (group == groups && threadIdx.x == 0) {
    queue->next = 0;
    queue->count = total_0 + total_1;
    queue->tiles[total_0 + total_1] = {STOP};
  }
}
