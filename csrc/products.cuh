// Hopper's core for half-precision products whose tiles, loads and epilogue are its user's.
//
// One block stays on each SM and makes tiles of 128 x 256. Warpgroup 0 loads, in steps of 64 along the sum, and the
// other two multiply 64 rows each. Launch PRODUCT_KERNEL with 384 threads and 193 KiB. The maps' blocks are
// 1 x 64 x 64. In a ragged sum, element (z, y, x) of a map is (z + y, x) of its matrix, and y is below 64. So the first
// step can start at a negative y, and gets zeros where the rows of the group before would be.
//
//   ELEMENT               the operands' type
//   CLUSTER               2: blocks on neighbouring rows each load half of b's tile for both
//   A_FLIPPED, B_FLIPPED  a is [M, K] and b is [N, K] in memory, or if flipped [K, M] and [K, N]
//   GATHER                a's rows in memory are named by a table
//   PAIRED                a tile's halves are the same columns of two matrices
//   FINISHERS             0, or the warps that run the epilogue; see finishers.cuh
//
// `Tiles` are in product_tiles.cuh. A `Work` has
//   Line line(Place, int row) const                       before the products, for each row of this thread
//   void finish(Place, const Line (&)[2], Total&) const   for 64 rows, with the values as in wgmma.cuh
#pragma once
#include "cluster.cuh"
#include "fragment.cuh"
#include "product_tiles.cuh"
#include "tma.cuh"

constexpr int PRODUCT_THREADS = FINISHERS == 4 ? 512 : 384;

#if CLUSTER > 1
#define PRODUCT_KERNEL extern "C" __global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(PRODUCT_THREADS, 1)
#else
#define PRODUCT_KERNEL extern "C" __global__ void __launch_bounds__(PRODUCT_THREADS, 1)
#endif

// A kernel's parameters for a, and what it passes on.
#if GATHER
#define LEFT_PARAMETERS const ELEMENT *source, i64 source_stride, const int *source_rows, int source_width
#define LEFT Gathered{source, source_stride, source_rows, source_width}
#else
#define LEFT_PARAMETERS const __grid_constant__ TensorMap left
#define LEFT left
#endif

constexpr int STAGES = FINISHERS ? 3 : 4, PANELS = 2 + TILE_WIDTH / 64, PANEL_BYTES = 64 * 128;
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

// Where a step starts along the sum. A ragged one ends on a whole step.
template <typename Tiles>
DEVICE int first_step(Place place) {
  return Tiles::RAGGED_SUM ? place.end - place.steps() * 64 : place.begin;
}

template <typename Tiles, bool FLIPPED, bool STACKED, bool FOR_BOTH>
DEVICE void load_panel(void* to, const TensorMap& map, Barrier& done, Place place, int first, int k) {
  const int x = FLIPPED ? first : k, y = Tiles::RAGGED_SUM ? min(k - place.begin, 0) : FLIPPED ? k : first;
  const int z = Tiles::RAGGED_SUM ? max(k, place.begin) : STACKED ? place.matrix : 0;
  if constexpr (FOR_BOTH) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%0], [%1, {%3, %4, %5}], [%2], %6;" ::"r"(shared_address(to)),
        "l"(&map), "r"(shared_address(&done)), "r"(x), "r"(y), "r"(z), "h"((unsigned short)3)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5}], [%2];" ::
            "r"(shared_address(to)),
        "l"(&map), "r"(shared_address(&done)), "r"(x), "r"(y), "r"(z)
        : "memory");
  }
}

// One thread asks for this block's part of b's panels.
template <typename Tiles>
DEVICE void load_right(char (*to)[PANEL_BYTES], const TensorMap& b, const TensorMap& second, Barrier& full, Place place,
                       int k) {
#pragma unroll
  for (int i = 0; i < 4 / CLUSTER; ++i) {
    const int panel = i + blockIdx.x % CLUSTER * 2, first = place.column + 64 * (PAIRED ? panel % 2 : panel);
    const TensorMap& map = PAIRED && panel >= 2 ? second : b;
    load_panel<Tiles, B_FLIPPED, Tiles::B_STACKED, (CLUSTER > 1)>(to[panel], map, full, place, first, k);
  }
}

template <typename Tiles>
DEVICE void load_steps(ProductShared& shared, const TensorMap& a, const TensorMap& b, const TensorMap& second,
                       Tiles tiles) {
  if (uniform(threadIdx.x / 32) > 0) return;
  Cursor<STAGES> at;
  for (Place place; tiles.next(place);) {
#pragma unroll 1
    for (int k = first_step<Tiles>(place); k < place.end; k += 64, at.advance()) {
      Barrier& full = shared.steps.acquire(at);
      if (elected()) {
        auto& panels = shared.stage[at.slot].panel;
        full.arrive_expecting(sizeof(panels));
#pragma unroll
        for (int i = 0; i < 2; ++i)
          load_panel<Tiles, A_FLIPPED, Tiles::A_STACKED, false>(panels[i], a, full, place, place.row + 64 * i, k);
        load_right<Tiles>(panels + 2, b, second, full, place, k);
      }
      __syncwarp();
    }
  }
}

// Each thread copies 16 bytes of eight lines, and its arrival follows them.
template <typename Tiles>
DEVICE void load_steps(ProductShared& shared, Gathered a, const TensorMap& b, const TensorMap& second, Tiles tiles) {
  constexpr int SOURCES = A_FLIPPED ? 4 : 8;
  const int line = threadIdx.x / 8, chunk = threadIdx.x % 8, warp = uniform(threadIdx.x / 32);
  Cursor<STAGES> at;
  int sources[SOURCES];
  for (Place place; tiles.next(place);) {
#pragma unroll
    for (int i = 0; i < SOURCES * !A_FLIPPED; ++i)
      sources[i] = __ldg(a.table + min(place.row + line + 16 * i, place.rows - 1));
#pragma unroll 1
    for (int k = first_step<Tiles>(place); k < place.end; k += 64, at.advance()) {
      if (A_FLIPPED) {
#pragma unroll
        for (int i = 0; i < SOURCES; ++i) sources[i] = __ldg(a.table + max(k + line + 16 * i, place.begin));
        asm volatile("prefetch.global.L1 [%0];" ::"l"(a.table + min(k + 128 + 4 * line, place.end - 1)));
      }
      Barrier& full = shared.steps.acquire(at);
      auto& panels = shared.stage[at.slot].panel;
      if (warp == 0 && elected()) {
        full.arrive_expecting(sizeof(panels) - 2 * PANEL_BYTES);
        load_right<Tiles>(panels + 2, b, second, full, place, k);
      }
      __syncwarp();
      const u32 to = shared_address(panels) + 128 * line + 16 * (chunk ^ line % 8);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int column = (A_FLIPPED ? place.row + i / 4 * 64 : k) + 8 * chunk;
        const bool inside = column < a.width && (!A_FLIPPED || k + line + i % 4 * 16 >= place.begin);
        const ELEMENT* from = a.rows + sources[i % SOURCES] * a.stride + min(column, a.width - 8);
        asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(to + 2048 * i), "l"(from),
                     "r"(inside ? 16 : 0)  // the rest is filled with zeros
                     : "memory");
      }
      asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(&full)) : "memory");
    }
  }
  commit_copies(), wait_for_copies<0>();
}

// Lets the tensor cores read what other threads have copied. The narrow form costs nothing.
DEVICE void admit_gathered() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile("fence.proxy.async::generic.acquire.sync_restrict::shared::cluster.cluster;" ::: "memory");
#else
  fence_shared_for_async();
#endif
}

template <typename Tiles, typename Work>
DEVICE void multiply_steps(ProductShared& shared, Tiles tiles, Work& work) {
  const int group = uniform(threadIdx.x / 128) - 1;
  auto release = [&](u32 slot) {
    if (CLUSTER > 1) arrive_in_both(shared.steps.empty[slot]);
    else shared.steps.empty[slot].arrive_warp();
  };
  Cursor<STAGES> at;
  Place coming;
  for (bool more = tiles.next(coming); more;) {
    const Place place = coming;
    const int steps = place.steps(), top = place.row + 64 * group;
    if (top >= place.rows) {
#pragma unroll 1
      for (int step = 0; step < steps; ++step, at.advance()) shared.steps.wait(at), release(at.slot);
      more = tiles.next(coming);
      continue;
    }
    const typename Work::Line lines[2] = {work.line(place, top + fragment_row()),
                                          work.line(place, top + fragment_row() + 8)};
    Total total = {};  // or ptxas takes the last tile's to be alive, and the epilogue cannot have their registers
    pin(total);
    u32 before;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, before = at.slot, at.advance()) {
      shared.steps.wait(at);
      if (GATHER) admit_gathered();
      const Operand left(shared.stage[at.slot].panel[group]), right(shared.stage[at.slot].panel[2]);
      begin_product();
#pragma unroll
      for (int k = 0; k < 64; k += 16) {
        // ptxas refuses an instruction that needs more than a thread's even share of the registers.
        constexpr int WIDTH = PRODUCT_THREADS == 512 ? TILE_WIDTH / 2 : TILE_WIDTH;
#pragma unroll
        for (int n = 0; n < TILE_WIDTH; n += WIDTH) {
          wgmma<ELEMENT, A_FLIPPED, B_FLIPPED>(reinterpret_cast<float(&)[WIDTH / 2]>(total[n / 2]),
                                               A_FLIPPED ? left.at(k, 0) : left.at(0, k),
                                               B_FLIPPED ? right.at(k, n) : right.at(n, k), 1);
        }
      }
      end_product();
      wait_for_products<1>();
      if (step) release(before);
    }
    more = tiles.next(coming);  // its divisions hide behind the last step
    wait_for_products<0>(total);
    if (steps) release(before);
    work.finish(place, lines, total);
    __syncwarp();
  }
}

// The whole block must call this. Barriers that thread 0 has set up before are then ready too.
template <typename Tiles>
DEVICE ProductShared& begin_tiles() {
  static_assert(!Tiles::RAGGED_SUM || (A_FLIPPED && B_FLIPPED));
  ProductShared& shared = *reinterpret_cast<ProductShared*>(shared_bytes);
  if (threadIdx.x == 0) {
    for (int slot = 0; slot < STAGES; ++slot)
      shared.steps.full[slot].init(1 + 128 * GATHER), shared.steps.empty[slot].init(CLUSTER * 8);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  __syncwarp();
  if (CLUSTER > 1) cluster_barrier();
  else __syncthreads();
  return shared;
}

// `second` is b again, unless PAIRED.
template <typename Left, typename Tiles, typename Work>
DEVICE void multiply_tiles(const Left& a, const TensorMap& b, const TensorMap& second, Tiles tiles, const Work& work) {
  ProductShared& shared = begin_tiles<Tiles>();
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
