// The tiles of a product, in the order in which a block makes them. products.cuh names the macros.
//
// Every warp goes through them on its own: `next` gives the block's next tile, or false. The clusters take turns.
#pragma once
#include "barrier.cuh"

constexpr int TILE_WIDTH = 256;
constexpr int TILE_HEIGHT = 128 * CLUSTER;                 // of a cluster's tile
constexpr int TILE_PITCH = TILE_WIDTH / (PAIRED ? 2 : 1);  // the columns of one matrix in a tile

struct Place {
  int matrix, row, column;
  int rows;        // the end of the result's rows. In a cluster, a block's tile may lie past it.
  int begin, end;  // of the sum

  DEVICE int steps() const { return (end - begin + 63) / 64; }
};

DEVICE int tiles_in(int size, int tile) { return (size + tile - 1) / tile; }

// Rows go a band at a time through all columns, so that the tiles in flight share both operands in L2. With a short sum
// a's band stays there, and may be taller.
DEVICE void place_in_bands(Place& place, int index, int high, int wide) {
  const int band = (place.end - place.begin <= 4096 ? 4096 : 2048) / TILE_HEIGHT;
  const int top = index / (band * wide) * band, size = min(band, high - top), rest = index - top * wide;
  place.row += (top + rest % size) * TILE_HEIGHT + blockIdx.x % CLUSTER * 128;
  place.column = rest / size * TILE_PITCH;
}

struct Turn {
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

// a[a group's rows] b[group]. With TAIL, the rows past the last end get tiles too, which add up nothing.
template <typename Offset, bool TAIL>
struct RaggedRows {
  static constexpr bool A_STACKED = false, B_STACKED = true, RAGGED_SUM = false;
  Groups<Offset> groups;
  int depth, width;
  Turn turn;
  int group = -1, begin = 0, end = 0;

  DEVICE bool next(Place& place) {
    const int wide = tiles_in(width, TILE_PITCH);
    int high = tiles_in(end - begin, TILE_HEIGHT);
    for (turn.advance(); turn.index >= high * wide; high = tiles_in(end - begin, TILE_HEIGHT)) {
      if (++group == groups.count + TAIL) return false;
      turn.index -= high * wide, begin = end, end = groups.end(group, begin);
    }
    place = {min(group, groups.count - 1), begin, 0, end, 0, group < groups.count ? depth : 0};
    place_in_bands(place, turn.index, high, wide);
    return true;
  }
};

// For each group, a[its rows]^T b[its rows]. `order` has the largest first, so that the blocks end together.
template <typename Offset>
struct RaggedSums {
  static constexpr bool A_STACKED = false, B_STACKED = false, RAGGED_SUM = true;
  Groups<Offset> groups;
  const int* order;
  int height, width;
  Turn turn;

  DEVICE bool next(Place& place) {
    const int high = tiles_in(height, TILE_HEIGHT), wide = tiles_in(width, TILE_PITCH);
    const int rank = turn.advance() / (high * wide);
    if (rank >= groups.count) return false;
    const int group = uniform(__ldg(order + rank)), begin = group ? groups.end(group - 1, 0) : 0;
    place = {group, 0, 0, height, begin, groups.end(group, begin)};
    place_in_bands(place, turn.index % (high * wide), high, wide);
    return true;
  }
};

// a[i] b[i] for matrices of one shape. Of a symmetric result, only the square tiles on and below the diagonal.
template <bool IS_SYMMETRIC>
struct Stack {
  static constexpr bool A_STACKED = true, B_STACKED = true, RAGGED_SUM = false;
  int count, height, depth, width;
  Turn turn;

  DEVICE bool next(Place& place) {
    static_assert(!IS_SYMMETRIC || TILE_HEIGHT == TILE_PITCH);
    const int high = tiles_in(height, TILE_HEIGHT), wide = tiles_in(width, TILE_PITCH);
    const int each = IS_SYMMETRIC ? high * (high + 1) / 2 : high * wide;
    place = {turn.advance() / each, 0, 0, height, 0, depth};
    int across = turn.index % each, down = 0;
    if (IS_SYMMETRIC) {
      while (across > down) across -= ++down;
      place.row = down * TILE_HEIGHT + blockIdx.x % CLUSTER * 128, place.column = across * TILE_PITCH;
    } else {
      place_in_bands(place, across, high, wide);
    }
    return place.matrix < count;
  }
};
