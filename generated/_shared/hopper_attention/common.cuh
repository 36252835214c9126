// What Hopper's attention kernels share: masks as spans, the order of tasks, and [B, H, S, D] tensors.
// arguments.py makes the arguments. TABLE says whether the spans come from a table.
#pragma once
#include "arithmetic.cuh"
#include "fragment.cuh"
#include "tma.cuh"

constexpr int FAR = 1 << 30;  // past any row

// The rows [low, high) of the other side. An empty span is {FAR, 0}.
struct Span {
  int low, high;
};

// Every mask lets a row meet one span of the other side's rows.
struct Mask {
  const int* table;
  int before, after, length, other_length;

  DEVICE Span of_row(int batch, int row) const {
    const int nearest = min(max(row, 0), length - 1);
    const int* entry = table + 2LL * batch * length + nearest;
    const int low = TABLE ? entry[0] : max(row - before, 0);
    const int high = TABLE ? entry[length] : min(row + after + 1, other_length);
    const bool meets = row == nearest & low < high;
    return {meets ? low : FAR, meets ? high : 0};
  }

  // The span that any of these rows meets, and the one that all do. The whole warp must call this.
  template <int ROWS>
  DEVICE void of_tile(int batch, int first, Span& any, Span& all) const {
    any = {FAR, 0}, all = {0, FAR};
#pragma unroll
    for (int row = 0; row < ROWS; row += 32) {
      const Span span = of_row(batch, first + row + threadIdx.x % 32);
      any = {min(any.low, span.low), max(any.high, span.high)};
      all = {max(all.low, span.low), min(all.high, span.high)};
    }
    any = {__reduce_min_sync(~0u, any.low), __reduce_max_sync(~0u, any.high)};
    all = {__reduce_max_sync(~0u, all.low), __reduce_min_sync(~0u, all.high)};
  }
};

// Sets the scores outside each row's span to -inf. They are those of the columns from `first` on.
template <int N>
DEVICE void mask_edges(float (&scores)[N], int first, const Span (&rows)[2], Span all) {
  if (first >= all.low && first + 2 * N <= all.high) return;
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const int low = rows[h].low - first - fragment_column(), high = rows[h].high - first - fragment_column();
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      const int column = i / 2 * 8 + i % 2;
      if (column < low || column >= high) scores[i / 2 * 4 + 2 * h + i % 2] = MINUS_INFINITY;
    }
  }
}

// Hands a warp its block's tasks, each a tile of one head. Heads go a section at a time, so that their operands stay
// in L2, and within one, tile 0 of every head comes first. Sections are counted from the last, which has its own size.
// Blocks draw tasks from a counter that starts at zero, or with no counter take them in rotation.
struct Schedule {
  int* counter;
  int heads, tiles, section, last_section;
  int ticket;

  // Asks for the next task. The answer takes a microsecond, so ask before it is needed.
  DEVICE void request(bool first = false) {
    ticket = first ? blockIdx.x : ticket + gridDim.x;
    asm volatile("{.reg .pred p; setp.ne.s32 p, %2, 0; @p atom.relaxed.gpu.global.inc.u32 %0, [%1], 0x7fffffff;}"
                 : "+r"(ticket)
                 : "l"(counter), "r"(int(counter && threadIdx.x % 32 == 0)));
    __syncwarp();
  }

  // False if no task is left.
  DEVICE bool take(int& head, int& tile) const {
    const int task = uniform(ticket), heads_left = heads - 1 - task / tiles;
    if (heads_left < 0) return false;
    const int sections_left = heads_left < last_section ? 0 : (heads_left - last_section) / section + 1;
    const int first = max(heads - last_section - sections_left * section, 0);
    const int size = (sections_left ? heads - last_section - (sections_left - 1) * section : heads) - first;
    head = first + (task - first * tiles) % size, tile = (task - first * tiles) / size;
    return true;
  }
};

template <int ROWS, int COLUMNS>
DEVICE void load_rows(Tile<ROWS, COLUMNS>& tile, const TensorMap& map, Barrier& done, int batch, int head, int first) {
#pragma unroll
  for (int i = 0; i < tile.PANELS; ++i) load_box(tile.panel[i], map, done, 64 * i, first, head, batch);
}

template <int COLUMNS>
DEVICE void prefetch_rows(const TensorMap& map, int batch, int head, int first) {
#pragma unroll
  for (int column = 0; column < COLUMNS; column += 64) prefetch_box(map, column, first, head, batch);
}

// A result whose rows start on 16-byte boundaries and have room for `columns`, a multiple of 8.
template <typename Element>
struct Output {
  Element* data;
  i64 batch_stride, head_stride, row_stride;
  int length, columns;

  // `row` is the first of this thread's two. Those outside the tensor are skipped.
  template <int N>
  DEVICE void store(int batch, int head, int row, int column, const float (&values)[N], const float (&scale)[2]) const {
    Element* start = data + batch * batch_stride + head * head_stride + row * row_stride + column;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const bool inside = row + 8 * h >= 0 && row + 8 * h < length;
      store_row(start + 8 * h * row_stride, inside ? columns - column : 0, values, h, scale[h]);
    }
    __syncwarp();  // or the compiler gives up uniform registers in a loop that ends here
  }
};
