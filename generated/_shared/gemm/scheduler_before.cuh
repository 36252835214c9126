// Tile schedulers: the order in which a persistent block computes a GEMM's tiles. mainloop.cuh names the macros.
//
// Every warp runs the scheduler on its own: `next` gives the block's next tile, or false. The clusters take turns.
#pragma once
#include "barrier.cuh"

constexpr int BLOCK_N = 256;
constexpr int CLUSTER_M = 128 * CLUSTER;             // of a cluster's tile
constexpr int PITCH_N = BLOCK_N / (PAIRED ? 2 : 1);  // the columns of one matrix in a tile

struct TileCoord {
  int matrix, row, column;
  int rows;        // the end of the result's rows. In a cluster, a block's tile may lie past it.
  int begin, end;  // of the k-loop

  DEVICE int k_blocks() const { return (end - begin + 63) / 64; }
};

DEVICE int tiles_in(int size, int tile) { return (size + tile - 1) / tile; }

// The tile swizzle: a band of rows goes through all columns, so that the tiles in flight share both operands in L2.
// With a short K, A's band stays there, and may be taller.
DEVICE void swizzle_tile(TileCoord& coord, int index, int high, int wide) {
  const int band = (coord.end - coord.begin <= 4096 ? 4096 : 2048) / CLUSTER_M;
  const int top = index / (band * wide) * band, size = min(band, high - top), rest = index - top * wide;
  coord.row += (top + rest % size) * CLUSTER_M + blockIdx.x % CLUSTER * 128;
  coord.column = rest / size * PITCH_N;
}

struct TileCounter {
  int index = int(blockIdx.x / CLUSTER) - int(gridDim.x / CLUSTER);

  DEVICE int advance() { return index += gridDim.x / CLUSTER; }
};

// Groups of rows. With no ends there is one. The rows past the last end count as one more, and any ends are safe.
template <typename Offset>
struct Groups {
  const Offset* ends;
  int count, rows;

  DEVICE int end(int group, int least) const {
    const i64 given = ends && group < count ? i64(__ldg(ends + group)) : rows;
    return uniform(given < least ? least : given > rows ? rows : int(given));
  }
};

// M-grouped: a[a group's rows] b[group]. With TAIL, the rows past the last end get tiles too, which add up nothing.
template <typename Offset, bool TAIL>
struct MGrouped {
  static constexpr bool A_BATCHED = false, B_BATCHED = true, K_GROUPED = false;
  Groups<Offset> groups;
  int size_k, width;
  TileCounter counter;
  int group = -1, begin = 0, end = 0;

  DEVICE bool next(TileCoord& coord) {
    const int wide = tiles_in(width, PITCH_N);
    int high = tiles_in(end - begin, CLUSTER_M);
    for (counter.advance(); counter.index >= high * wide; high = tiles_in(end - begin, CLUSTER_M)) {
      if (++group == groups.count + TAIL) return false;
      counter.index -= high * wide, begin = end, end = groups.end(group, begin);
    }
    coord = {min(group, groups.count - 1), begin, 0, end, 0, group < groups.count ? size_k : 0};
    swizzle_tile(coord, counter.index, high, wide);
    return true;
  }
};

// K-grouped: for each group, a[its rows]^T b[its rows]. `order` has the largest first, so that the blocks end together.
template <typename Offset>
struct KGrouped {
  static constexpr bool A_BATCHED = false, B_BATCHED = false, K_GROUPED = true;
  Groups<Offset> groups;
  const int* order;
  int height, width;
  TileCounter counter;

  DEVICE bool next(TileCoord& coord) {
    const int high = tiles_in(height, CLUSTER_M), wide = tiles_in(width, PITCH_N);
    const int rank = counter.advance() / (high * wide);
    if (rank >= groups.count) return false;
    const int group = uniform(__ldg(order + rank)), begin = group ? groups.end(group - 1, 0) : 0;
    coord = {group, 0, 0, height, begin, groups.end(group, begin)};
    swizzle_tile(coord, counter.index % (high * wide), high, wide);
    return true;
  }
};

// a[i] b[i] for matrices of one shape. Of a symmetric result, only the square tiles on and below the diagonal.
template <bool IS_SYMMETRIC>
struct Batched {
  static constexpr bool A_BATCHED = true, B_BATCHED = true, K_GROUPED = false;
  int count, height, size_k, width;
  TileCounter counter;

  DEVICE bool next(TileCoord& coord) {
    static_assert(!IS_SYMMETRIC || CLUSTER_M == PITCH_N);
    const int high = tiles_in(height, CLUSTER_M), wide = tiles_in(width, PITCH_N);
    const int each = IS_SYMMETRIC ? high * (high + 1) / 2 : high * wide;
    coord = {counter.advance() / each, 0, 0, height, 0, size_k};
    int across = counter.index % each, down = 0;
    if (IS_SYMMETRIC) {
      while (across > down) across -= ++down;
      coord.row = down * CLUSTER_M + blockIdx.x % CLUSTER * 128, coord.column = across * PITCH_N;
    } else {
      swizzle_tile(coord, across, high, wide);
    }
    return coord.matrix < count;
  }
};
