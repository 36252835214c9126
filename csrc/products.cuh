// Hopper's core for half-precision products whose tiles, loads and epilogue are its user's.
//
// One block stays on each SM and makes tiles of 128 rows. Warpgroup 0 loads, in steps of 64 along the sum, and the
// other two multiply. Launch PRODUCT_KERNEL with 384 threads and 193 KiB. The maps' blocks are 1 x 64 x 64.
//
//   ELEMENT               the operands' type
//   TILE_WIDTH            256: each warpgroup makes 64 rows of a tile. 128: they take whole tiles in turn, so that
//                         one's epilogue runs beside the other's products.
//   CLUSTER               2: blocks on neighbouring rows each load half of b's tile for both
//   A_FLIPPED, B_FLIPPED  a is [M, K] and b is [N, K] in memory, or if flipped [K, M] and [K, N]
//   GATHER                a's rows in memory are named by a table
//   PAIRED                a tile's halves are the same columns of two matrices
//
// `Tiles` are in product_tiles.cuh. A `Work` has
//   Line line(Place, int row) const                       before the products, for each row of this thread
//   void finish(Place, const Line (&)[2], Total&) const   for 64 rows, with the values as in wgmma.cuh
#pragma once
#include "matrix.cuh"
#include "product_tiles.cuh"

#if CLUSTER > 1
#define PRODUCT_KERNEL MATRIX_KERNEL
#else
#define PRODUCT_KERNEL extern "C" __global__ void __launch_bounds__(384, 1)
#endif

// A kernel's parameters for a, and what it passes on.
#if GATHER
#define LEFT_PARAMETERS const ELEMENT *source, i64 source_stride, const int *source_rows, int source_width
#define LEFT Gathered{source, source_stride, source_rows, source_width}
#else
#define LEFT_PARAMETERS const __grid_constant__ TensorMap left
#define LEFT left
#endif

constexpr bool IN_TURNS = TILE_WIDTH == 128;
constexpr int STAGES = IN_TURNS ? 6 : 4, SLABS = IN_TURNS ? 2 : 1, READERS = 256 / SLABS;
constexpr int HALF_PANELS = TILE_WIDTH / 128, PANELS = 2 + 2 * HALF_PANELS, PANEL_BYTES = 64 * 128;
using Total = float[TILE_WIDTH / 2];

// In either orientation a panel has 64 rows of a or columns of b. The first two are a's.
struct ProductShared {
  Tile<64, 64 * PANELS> stage[STAGES];
  Ring<STAGES> steps;  // a slot is empty once its readers in every block of the cluster are done
};

struct Gathered {
  const ELEMENT* rows;
  i64 stride;
  const int* table;
  int width;  // a multiple of 8
};

template <bool FLIPPED, bool FOR_BOTH>
DEVICE void load_panel(void* to, const TensorMap& map, Barrier& done, int first, int k, int matrix) {
  const int x = FLIPPED ? first : k, y = FLIPPED ? k : first;
  if constexpr (FOR_BOTH) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%0], [%1, {%3, %4, %5}], [%2], %6;" ::"r"(shared_address(to)),
        "l"(&map), "r"(shared_address(&done)), "r"(x), "r"(y), "r"(matrix), "h"((unsigned short)3)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5}], [%2];" ::
            "r"(shared_address(to)),
        "l"(&map), "r"(shared_address(&done)), "r"(x), "r"(y), "r"(matrix)
        : "memory");
  }
}

// One thread asks for this block's part of b's panels.
template <typename Tiles>
DEVICE void load_right(char (*to)[PANEL_BYTES], const TensorMap& b, const TensorMap& second, Barrier& full, Place place,
                       int k) {
#pragma unroll
  for (int i = 0; i < 2 * HALF_PANELS / CLUSTER; ++i) {
    const int panel = i + blockIdx.x % CLUSTER * HALF_PANELS;
    const int first = place.column + 64 * (PAIRED ? panel % HALF_PANELS : panel);
    load_panel<B_FLIPPED, (CLUSTER > 1)>(to[panel], PAIRED && panel >= HALF_PANELS ? second : b, full, first, k,
                                         Tiles::B_STACKED ? place.matrix : 0);
  }
}

template <typename Tiles>
DEVICE void load_steps(ProductShared& shared, const TensorMap& a, const TensorMap& b, const TensorMap& second,
                       Tiles tiles) {
  if (uniform(threadIdx.x / 32) > 0) return;
  Cursor<STAGES> at;
  for (Place place; tiles.next(place);) {
#pragma unroll 1
    for (int k = place.begin; k < place.end; k += 64, at.advance()) {
      Barrier& full = shared.steps.acquire(at);
      if (elected()) {
        auto& panels = shared.stage[at.slot].panel;
        full.arrive_expecting(sizeof(panels));
#pragma unroll
        for (int i = 0; i < 2; ++i)
          load_panel<A_FLIPPED, false>(panels[i], a, full, place.row + 64 * i, k, Tiles::A_STACKED ? place.matrix : 0);
        load_right<Tiles>(panels + 2, b, second, full, place, k);
      }
      __syncwarp();
    }
  }
}

// Each thread copies 16 bytes of eight lines, and arrives for them LAG steps later. By then they have landed, and the
// tensor cores still have a step in hand.
template <typename Tiles>
DEVICE void load_steps(ProductShared& shared, Gathered a, const TensorMap& b, const TensorMap& second, Tiles tiles) {
  constexpr int LAG = STAGES - 2, SOURCES = A_FLIPPED ? 4 : 8;
  const int line = threadIdx.x / 8, chunk = threadIdx.x % 8, warp = uniform(threadIdx.x / 32);
  Cursor<STAGES> at, owed;
  int ahead = 0, sources[SOURCES];
  auto arrive = [&] { fence_shared_for_async(), shared.steps.full[owed.slot].arrive(), owed.advance(), --ahead; };
  auto look_up = [&](int first, int end) {
#pragma unroll
    for (int i = 0; i < SOURCES; ++i) sources[i] = __ldg(a.table + min(first + line + 16 * i, end - 1));
  };
  for (Place place; tiles.next(place);) {
    if (!A_FLIPPED) look_up(place.row, place.rows);
#pragma unroll 1
    for (int k = place.begin; k < place.end; k += 64, at.advance(), ++ahead) {
      if (A_FLIPPED) {
        look_up(k, place.end);
        asm volatile("prefetch.global.L1 [%0];" ::"l"(a.table + min(k + 128 + 4 * line, place.end - 1)));
      }
      Barrier& full = shared.steps.acquire(at);
      auto& panels = shared.stage[at.slot].panel;
      if (warp == 0 && elected()) {
        full.arrive_expecting(sizeof(panels) - 2 * PANEL_BYTES);
        load_right<Tiles>(panels + 2, b, second, full, place, k);
      }
      __syncwarp();
      if (ahead == LAG) wait_for_copies<LAG - 1>(), arrive();
      const u32 to = shared_address(panels) + 128 * line + 16 * (chunk ^ line % 8);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int column = (A_FLIPPED ? place.row + i / 4 * 64 : k) + 8 * chunk;
        const ELEMENT* from = a.rows + sources[i % SOURCES] * a.stride + min(column, a.width - 8);
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to + 2048 * i), "l"(from),
                     "r"(column < a.width ? 16 : 0)  // the rest is filled with zeros
                     : "memory");
      }
      commit_copies();
    }
  }
  wait_for_copies<0>();
  while (ahead) arrive();
}

// The last step of a ragged sum has rows of the next group, which may hold NaN. Both operands are flipped, so those
// are whole lines. It uses the named barriers 3 and 4.
DEVICE void clear_lines(Tile<64, 64 * PANELS>& stage, int first, int group) {
  for (int at = 8 * first + threadIdx.x % READERS; at < 512; at += READERS) {
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel) reinterpret_cast<Pack<float, 4>*>(stage.panel[panel])[at] = {};
  }
  fence_shared_for_async();
  __syncwarp();
  asm volatile("bar.sync %0, %1;" ::"r"(IN_TURNS ? 3 + group : 3), "n"(READERS) : "memory");
}

template <typename Tiles, typename Work>
DEVICE void multiply_steps(ProductShared& shared, Tiles tiles, const Work& work) {
  const int group = uniform(threadIdx.x / 128) - 1;
  auto release = [&](u32 slot) {
    if (CLUSTER > 1) arrive_in_both(shared.steps.empty[slot]);
    else shared.steps.empty[slot].arrive_warp();
  };
  // A warpgroup that skips a tile must not wait on the ring before that tile is in, or it would mistake a phase.
  const Turns<IN_TURNS ? 2 : 0> turns(group);
  Cursor<STAGES> at;
  Place place;
  for (int turn = 0; tiles.next(place); turn ^= 1) {
    const int steps = (place.end - place.begin + 63) / 64;
    if (IN_TURNS && turn != group) {
      at.parity ^= (at.slot + steps) / STAGES % 2, at.slot = (at.slot + steps) % STAGES;
      continue;
    }
    typename Work::Line lines[SLABS][2];
#pragma unroll
    for (int i = 0; i < 2 * SLABS; ++i)
      lines[i / 2][i % 2] = work.line(place, place.row + 64 * (IN_TURNS ? i / 2 : group) + fragment_row() + i % 2 * 8);
    turns.take();
    if (Tiles::SOME_EMPTY && !steps) {  // apart, since zeros that join the products' path make ptxas copy and spill
      turns.pass();
      Total zeros = {};
#pragma unroll
      for (int slab = 0; slab < SLABS; ++slab) work.finish(place, lines[slab], zeros);
      __syncwarp();
      continue;
    }
    Total totals[SLABS];
    u32 before;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, before = at.slot, at.advance()) {
      shared.steps.wait(at);
      auto& stage = shared.stage[at.slot];
      if (const int left = place.end - place.begin - 64 * step; Tiles::RAGGED_SUM && left < 64)
        clear_lines(stage, left, group);
      const Operand left(stage.panel[IN_TURNS ? 0 : group]), right(stage.panel[2]);
      begin_product();
#pragma unroll
      for (int i = 0; i < 4 * SLABS; ++i) {
        const int k = i / SLABS * 16, row = i % SLABS * 64;
        wgmma<ELEMENT, A_FLIPPED, B_FLIPPED>(totals[i % SLABS], A_FLIPPED ? left.at(k, row) : left.at(row, k),
                                             B_FLIPPED ? right.at(k, 0) : right.at(0, k), k || step);
      }
      end_product();
      wait_for_products<1>();
      if (step) release(before);
    }
    turns.pass();
    wait_for_products<0>(totals[0], totals[SLABS - 1]);
    release(before);
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) work.finish(place, lines[slab], totals[slab]);
    __syncwarp();
  }
}

// `second` is b again, unless PAIRED.
template <typename Left, typename Tiles, typename Work>
DEVICE void multiply_tiles(const Left& a, const TensorMap& b, const TensorMap& second, Tiles tiles, const Work& work) {
  static_assert(!Tiles::RAGGED_SUM || (A_FLIPPED && B_FLIPPED));
  ProductShared& shared = *reinterpret_cast<ProductShared*>(shared_bytes);
  if (threadIdx.x == 0) {
    for (int slot = 0; slot < STAGES; ++slot)
      shared.steps.full[slot].init(1 + 128 * GATHER), shared.steps.empty[slot].init(CLUSTER * READERS / 32);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  __syncwarp();
  if (CLUSTER > 1) cluster_barrier();
  else __syncthreads();
  if (uniform(threadIdx.x / 128) == 0) {
    give_up_registers<GATHER ? 56 : 40>();
    load_steps(shared, a, b, second, tiles);
    if (CLUSTER > 1) cluster_barrier();  // no block may leave while the other can still arrive on its barriers
  } else {
    take_registers<GATHER ? 224 : 232>();
    multiply_steps(shared, tiles, work);
    if (CLUSTER > 1) cluster_barrier();
  }
}
