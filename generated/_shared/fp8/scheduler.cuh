// The order in which the FP8 GEMM's clusters of two blocks compute its tiles. Each warp that needs it runs its own.
//
// The two blocks take neighbouring tiles of rows, and share B. Where a group has an odd number of those, they take
// neighbouring columns of the last, so that no group is padded beyond one tile.
#pragma once
#include "_shared/fp8/groups.cuh"
#include "_shared/gemm/tile_queue.cuh"

using Queue = TileQueue<2>;

struct TileCoord {
  int group, row, rows;  // `rows` is the end of those to store
  int across;            // the tile's index among the columns
  int first_k, k_blocks;
  bool shares_b;
};

// Unless K_GROUPED, the groups divide the result's rows. With `tail`, those past the last end get tiles with no k-loop.
// The lanes look at 32 groups at a time.
template <int BLOCK_M>
struct Scheduler {
  Groups groups;
  int height, wide, k_blocks, tail;  // `height` if K_GROUPED, and else `k_blocks`
  int first_group = -32, total = 0;   // `total` counts the clusters' tiles up to the end of these 32 groups
  int begin = 0, end = 0, until = 0;  // of this lane's group. `until` counts the clusters' tiles up to its end.

  DEVICE int tiles_of(int high) const { return high / 2 * wide + high % 2 * ((wide + 1) / 2); }

  DEVICE void read_groups() {
    const int lane = threadIdx.x % 32, group = first_group + lane;
    begin = groups.end(group - 1), end = max(groups.end(group), begin);
    until = group < groups.count + tail ? tiles_of(tiles_in(K_GROUPED ? height : end - begin, BLOCK_M)) : 0;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int before = __shfl_up_sync(~0u, until, distance);
      until += lane >= distance ? before : 0;
    }
    until += total;
    total = __shfl_sync(~0u, until, 31);
  }

  DEVICE bool next(Queue& queue, TileCoord& coord) {
    const int index = queue.next();
    for (; index >= total; read_groups()) {
      first_group += 32;
      if (first_group >= groups.count + tail) return false;
    }
    const int lane = __reduce_add_sync(~0u, int(until <= index)), rank = blockIdx.x % 2;
    const int from = __shfl_sync(~0u, begin, lane), to = __shfl_sync(~0u, end, lane);
    coord.group = first_group + lane;
    coord.row = K_GROUPED ? 0 : from, coord.rows = K_GROUPED ? height : to;
    coord.first_k = K_GROUPED ? first_block(coord.group, from) : 0;
    coord.k_blocks = K_GROUPED ? tiles_in(to - from, 128) : coord.group < groups.count ? k_blocks : 0;

    const int high = tiles_in(coord.rows - coord.row, BLOCK_M), pairs = high / 2;
    const int mine = index - __shfl_sync(~0u, until, lane) + tiles_of(high);
    if ((coord.shares_b = mine < pairs * wide)) {
      // The tile swizzle: a band of rows goes through all columns, so the tiles in flight share both operands in L2.
      const u32 band = coord.k_blocks <= 16 ? 16 : 8, top = mine / (band * wide) * band;
      const u32 size = min(band, pairs - top), rest = mine - top * wide;
      coord.row += (top + rest % size) * 2 * BLOCK_M + rank * BLOCK_M, coord.across = rest / size;
    } else {
      coord.row += pairs * 2 * BLOCK_M, coord.across = (mine - pairs * wide) * 2 + rank;
      if (coord.across == wide) --coord.across, coord.rows = coord.row;  // it only keeps the other block company
    }
    return true;
  }
};
