// Quantises tiles of activations or gradients by rows, by columns, or both in one pass. operands.py has the layout.
#pragma once
#include "_shared/fp8/patch.cuh"

struct Blocked {
  e4m3* data;  // null for a copy that is not wanted
  float* scale;
  int lines;

  DEVICE i64 index(int block, int line) const { return i64(block) * lines + line; }
};

#define BLOCKED_PARAMETERS(name) e4m3 *name##_data, float *name##_scale, int name##_lines
#define BLOCKED(name) Blocked{name##_data, name##_scale, name##_lines}

// A tile has up to 128 rows of one group, from `first` to before `end`.
struct TilePlace {
  int down, across;  // its block of rows, and of columns
  int first, end, width;

  DEVICE int row() const { return first + patch_row(); }
  DEVICE int column() const { return 128 * across + patch_column(); }
  DEVICE bool has(int r) const { return row() + r < end && column() < width; }
};

// A block takes one tile, or if it STAYS the blocks take turns. Tiles with no rows are left out, unless `fills`.
//
// With no ends the last rows come first, which the kernel before has left in L2; the next starts with the first.
// Gathered rows are read several times. For those a block takes a `run` of tiles side by side, and the blocks go down
// all rows before they go on, so that those columns stay in L2.
template <bool STAYS, typename Visit>
DEVICE void for_each_tile(Groups groups, int width, int run, bool fills, Visit visit) {
  const u32 wide = tiles_in(width, 128 * run), last = fills ? groups.rows : groups.end(groups.count - 1);
  const u32 high = groups.ends ? first_block(groups.count, last) : tiles_in(last, 128);
#pragma unroll 1
  for (u32 tile = blockIdx.x; tile < high * wide; tile = STAYS ? tile + gridDim.x : ~0u) {
    const int across = run > 1 ? tile / high * run : tile % wide;
    const int down = run > 1 ? tile % high : groups.ends ? tile / wide : high - 1 - tile / wide;
    int group = 0;
    if (groups.ends) {
      for (int i = threadIdx.x % 32; i < groups.count; i += 32) group += first_block(i + 1, groups.end(i)) <= down;
      group = __reduce_add_sync(~0u, group);
    }
    const int begin = groups.end(group - 1), end = group < groups.count ? groups.end(group) : 0;
    const int first = begin + max(down - first_block(group, begin), 0) * 128;
    if (first >= end && !fills) continue;
#pragma unroll 1
    for (int i = 0; i < run && 128 * (across + i) < width; ++i) visit(TilePlace{down, across + i, first, end, width});
  }
}

// Brings the tile that lies so many rows `ahead` into L2, so that memory is busy while this block computes.
template <typename T>
DEVICE void prefetch_tile(const T* matrix, int stride, TilePlace place, int ahead, int rows) {
  const int row = place.first + threadIdx.x / 2, column = 128 * place.across + threadIdx.x % 2 * 64;
  if (ahead && row < place.end && u32(row + ahead) < rows && column < place.width)
    asm volatile("prefetch.global.L2 [%0];" ::"l"(in_row(matrix + column, row + ahead, stride)));
}

// The first index is 0 for the rows and 1 for the columns.
struct Maxima {
  u32 of_patch[2][16][132];  // 132, so that the patches of a row lie in different banks
  float factor[2][128];
};

// If STAGED, the copy by columns goes through shared memory, since a warp has only 32 bytes of each line. That is
// for passes whose pace is set by their stores to L2 rather than by memory.
template <bool STAGED>
struct Quantising {
  Maxima maxima;
  e4m3 lines[STAGED ? 128 : 1][128];

  // Swizzled, so that the patches of a warp lie in different banks.
  DEVICE e4m3* at(u32 line, u32 byte) { return &lines[line][byte ^ line / 8 % 8 * 16]; }

  // The first `count` lines. The whole block must call this.
  DEVICE void store_lines(e4m3* to, int count) {
    using Run = Pack<e4m3, 16>;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int line = 32 * i + threadIdx.x / 8, byte = threadIdx.x % 8 * 16;
      const Run run = *reinterpret_cast<const Run*>(at(line, byte));
      if (line < count) *reinterpret_cast<Run*>(to + 128 * line + byte) = run;
    }
  }
};

// The whole block must call this. What lies outside the matrix must be zeros.
template <bool STAGED, typename T>
DEVICE void quantise_tile(const Patch<T>& patch, TilePlace place, Blocked rows, Blocked columns) {
  if (!rows.data && !columns.data) return;
  auto& shared = *reinterpret_cast<Quantising<STAGED>*>(shared_bytes);
  Maxima& maxima = shared.maxima;
  if (rows.data) {
    Pack<u32, 8> largest;
#pragma unroll
    for (int r = 0; r < 8; ++r) {
      u32 both = 0;
#pragma unroll
      for (u32 word : patch[r].word) both = larger_magnitudes<T>(both, word);
      largest.word[r] = largest_in<T>(both);
    }
    *reinterpret_cast<Pack<u32, 8>*>(&maxima.of_patch[0][patch_column() / 8][patch_row()]) = largest;
  }
  if (columns.data) {
    Pack<T, 8> pairs = {};
    Pack<u32, 8> largest;
#pragma unroll
    for (int i = 0; i < 32; ++i) pairs.word[i % 4] = larger_magnitudes<T>(pairs.word[i % 4], patch[i / 4].word[i % 4]);
#pragma unroll
    for (int c = 0; c < 8; ++c) largest.word[c] = __float_as_uint(element(pairs, c));
    *reinterpret_cast<Pack<u32, 8>*>(&maxima.of_patch[1][patch_row() / 8][patch_column()]) = largest;
  }
  __syncthreads();

  const int axis = threadIdx.x / 128, line = threadIdx.x % 128;
  if (axis ? columns.data : rows.data) {
    u32 largest = 0;
#pragma unroll
    for (int i = 0; i < 16; ++i) largest = max(largest, maxima.of_patch[axis][i][line]);
    const float scale = scale_for(largest);
    const int row = place.first + line, column = 128 * place.across + line;
    maxima.factor[axis][line] = __frcp_rn(scale);
    if (axis == 0 && row < place.end) rows.scale[rows.index(place.across, row)] = scale;
    if (axis == 1 && column < place.width) columns.scale[columns.index(place.down, column)] = scale;
  }
  __syncthreads();

  if (rows.data) {
    const auto factors = *reinterpret_cast<const Pack<float, 8>*>(&maxima.factor[0][patch_row()]);
    e4m3* to = rows.data + 128 * rows.index(place.across, place.row()) + patch_column();
#pragma unroll
    for (int r = 0; r < 8; ++r) {
      const auto chunk = to_e4m3(element(factors, r), [&](int c) { return element(patch[r], c); });
      if (place.row() + r < place.end) store_chunk(to + 128 * r, chunk);
    }
  }
  if (columns.data && place.column() < place.width) {
    const auto factors = *reinterpret_cast<const Pack<float, 8>*>(&maxima.factor[1][patch_column()]);
    e4m3* to = STAGED ? shared.at(patch_column(), patch_row())
                           : columns.data + 128 * columns.index(place.down, place.column()) + patch_row();
#pragma unroll
    for (int c = 0; c < 8; ++c)
      store_chunk(to + 128 * c, to_e4m3(element(factors, c), [&](int r) { return element(patch[r], c); }));
  }
  if (STAGED && columns.data) {
    const int first = 128 * place.across;
    shared.store_lines(columns.data + 128 * columns.index(place.down, first), place.width - first);
  }
}
