// Matrix products of a warpgroup (sm_90a), on tiles in shared memory.
//
// A warpgroup holds a [64, N] result as N / 2 floats per thread. Value 4 j + 2 h + e is in the row fragment_row() + 8 h
// and the column fragment_column() + 8 j + e. Rounded in pairs, the same order is a left operand in registers.
#pragma once
#include "async_copy.cuh"
#include "wgmma_shapes.cuh"

// [ROWS, COLUMNS] half-precision elements, as panels of 64 columns in TMA's 128-byte swizzle.
template <int ROWS, int COLUMNS>
struct alignas(1024) Tile {
  static constexpr int PANELS = COLUMNS / 64, PANEL_BYTES = ROWS * 128;
  char panel[PANELS][PANEL_BYTES];
};

// A block's dynamic shared memory, aligned for tiles.
extern __shared__ __align__(1024) char shared_bytes[];

// Describes the parts of a tile from a row (a multiple of 8) and a panel on, for one product.
template <int PANEL_BYTES>
struct Operand {
  u32 start;

  DEVICE Operand(const char (&panel)[PANEL_BYTES], int row = 0) {
    start = (shared_address(panel) + row * 128) % (1 << 18) / 16 + (PANEL_BYTES / 16 << 16);
    asm volatile("" : "+r"(start));  // or the compiler keeps every descriptor of a loop in registers
  }

  DEVICE i64 at(int row, int column) const {
    const u32 offset = column / 64 * PANEL_BYTES + row * 128 + column % 64 * 2;
    return 1LL << 62 | 64LL << 32 | (start + offset / 16);  // the swizzle, and 1024 bytes between groups of 8 rows
  }
};

DEVICE int fragment_row() { return threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4; }
DEVICE int fragment_column() { return threadIdx.x % 4 * 2; }

// Keeps the compiler from moving the uses or definitions of these registers across this point.
template <int N>
DEVICE void pin(float (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

template <int N>
DEVICE void pin(u32 (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+r"(values[i])::"memory");
}

DEVICE void begin_product() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void end_product() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Products run in the background and end in order. This waits until at most PENDING are left, and names the results.
template <int PENDING, typename... Results>
DEVICE void wait_for_products(Results&... results) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
  (pin(results), ...);
}

// d = a[row : row + 64] b^T
template <typename T, int M, int N, int K>
DEVICE void multiply_transposed(float (&d)[N / 2], const Tile<M, K>& a, int row, const Tile<N, K>& b) {
  const Operand left(a.panel[0], row);
  const Operand right(b.panel[0]);
  begin_product();
#pragma unroll
  for (int k = 0; k < K; k += 16) wgmma<T, 0, 0>(d, left.at(0, k), right.at(0, k), k > 0);
  end_product();
}

// d = a^T b, for one panel of each
template <typename T, int K, int M, int N>
DEVICE void multiply_panels(float (&d)[32], const Tile<K, M>& a, int a_panel, const Tile<K, N>& b, int b_panel) {
  const Operand left(a.panel[a_panel]);
  const Operand right(b.panel[b_panel]);
  begin_product();
#pragma unroll
  for (int k = 0; k < K; k += 16) wgmma<T, 1, 1>(d, left.at(k, 0), right.at(k, 0), k > 0);
  end_product();
}

// d += a b
template <typename T, int K, int N>
DEVICE void accumulate(float (&d)[N / 2], u32 (&a)[K / 4], const Tile<K, N>& b) {
  const Operand right(b.panel[0]);
  pin(d), pin(a);
  begin_product();
#pragma unroll
  for (int k = 0; k < K; k += 16) wgmma<T, 1>(d, a + k / 4, right.at(k, 0), 1);
  end_product();
}

// Warpgroups trade registers: one that only loads gives them up, and those that multiply take them.
template <int COUNT>
DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}
