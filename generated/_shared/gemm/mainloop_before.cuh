// The mainloop of a persistent, warp-specialised GEMM in half precision. Its user gives the scheduler and the epilogue.
//
// One block stays on each SM and computes tiles of 128 x 256, in k-blocks of 64.
//
//   Warpgroup 0    producer    One warp loads A and B by TMA. With GATHER all four load A, by cp.async.
//   Warpgroups 1-2 consumers   Each runs wgmma on 64 rows, and then the epilogue.
//
//   pipeline.full[stage]    The consumers wait. Completed by TMA's bytes, and with GATHER by each producer's copies.
//   pipeline.empty[stage]   The producer waits. The cluster's consumer warps arrive once wgmma has read the stage.
//
// hopper.py launches a GEMM_KERNEL. The tensor maps' boxes are 1 x 64 x 64. In a K-grouped GEMM, element (z, y, x) of a
// map is (z + y, x) of its matrix, and y is below 64. So the first k-block can start at a negative y, and gets zeros
// where the rows of the group before would be.
//
//   ELEMENT                 the operands' type
//   CLUSTER                 2: blocks on neighbouring rows each multicast half of B's tile
//   A_MN_MAJOR, B_MN_MAJOR  A is [K, M] and B is [K, N] in memory. Otherwise they are K-major: [M, K] and [N, K].
//   GATHER                  A's rows in memory are named by a table
//   PAIRED                  a tile's halves are the same columns of two matrices
//   EPILOGUE_WARPS          0, or the warps that run the epilogue; see epilogue_warps.cuh
//
// Schedulers are in scheduler.cuh. An `Epilogue` has
//   RowState row_state(TileCoord, int row) const                       before the k-loop, for each row of this thread
//   void finish(TileCoord, const RowState (&)[2], Accumulator&) const  for 64 rows, with the values as in wgmma.cuh
#pragma once
#include "cluster.cuh"
#include "fragment.cuh"
#include "_shared/gemm/scheduler_before.cuh"
#include "tma.cuh"

constexpr int GEMM_THREADS = EPILOGUE_WARPS == 4 ? 512 : 384;

#if CLUSTER > 1
#define GEMM_KERNEL extern "C" __global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(GEMM_THREADS, 1)
#else
#define GEMM_KERNEL extern "C" __global__ void __launch_bounds__(GEMM_THREADS, 1)
#endif

// A kernel's parameters for a, and what it passes on.
#if GATHER
#define A_PARAMETERS const ELEMENT *source, i64 source_stride, const int *source_rows, int source_width
#define A_OPERAND Gathered{source, source_stride, source_rows, source_width}
#else
#define A_PARAMETERS const __grid_constant__ TensorMap a_map
#define A_OPERAND a_map
#endif

constexpr int STAGES = EPILOGUE_WARPS ? 3 : 4, PANELS = 2 + BLOCK_N / 64, PANEL_BYTES = 64 * 128;
using Accumulator = float[BLOCK_N / 2];

// In either orientation a panel has 64 rows of a or columns of b. The first two are a's.
struct GemmShared {
  Tile<64, 64 * PANELS> stage[STAGES];
  Ring<STAGES> pipeline;  // a slot is empty once its readers in every block of the cluster are done
};

struct Gathered {
  const ELEMENT* rows;
  i64 stride;
  const int* table;
  int width;  // a multiple of 8
};

// Where the k-loop starts. That of a K-grouped GEMM ends on a whole k-block.
template <typename Scheduler>
DEVICE int first_k(TileCoord coord) {
  return Scheduler::K_GROUPED ? coord.end - coord.k_blocks() * 64 : coord.begin;
}

template <typename Scheduler, bool MN_MAJOR, bool BATCHED, bool MULTICAST>
DEVICE void load_panel(void* to, const TensorMap& map, Barrier& done, TileCoord coord, int first, int k) {
  const int x = MN_MAJOR ? first : k, y = Scheduler::K_GROUPED ? min(k - coord.begin, 0) : MN_MAJOR ? k : first;
  const int z = Scheduler::K_GROUPED ? max(k, coord.begin) : BATCHED ? coord.matrix : 0;
  if constexpr (MULTICAST) {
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
template <typename Scheduler>
DEVICE void load_b(char (*to)[PANEL_BYTES], const TensorMap& b, const TensorMap& second, Barrier& full, TileCoord coord,
                   int k) {
#pragma unroll
  for (int i = 0; i < 4 / CLUSTER; ++i) {
    const int panel = i + blockIdx.x % CLUSTER * 2, first = coord.column + 64 * (PAIRED ? panel % 2 : panel);
    const TensorMap& map = PAIRED && panel >= 2 ? second : b;
    load_panel<Scheduler, B_MN_MAJOR, Scheduler::B_BATCHED, (CLUSTER > 1)>(to[panel], map, full, coord, first, k);
  }
}

template <typename Scheduler>
DEVICE void run_producer(GemmShared& shared, const TensorMap& a, const TensorMap& b, const TensorMap& second,
                         Scheduler scheduler) {
  if (uniform(threadIdx.x / 32) > 0) return;
  Cursor<STAGES> at;
  for (TileCoord coord; scheduler.next(coord);) {
#pragma unroll 1
    for (int k = first_k<Scheduler>(coord); k < coord.end; k += 64, at.advance()) {
      Barrier& full = shared.pipeline.acquire(at);
      if (elected()) {
        auto& panels = shared.stage[at.slot].panel;
        full.arrive_expecting(sizeof(panels));
#pragma unroll
        for (int i = 0; i < 2; ++i)
          load_panel<Scheduler, A_MN_MAJOR, Scheduler::A_BATCHED, false>(panels[i], a, full, coord, coord.row + 64 * i,
                                                                         k);
        load_b<Scheduler>(panels + 2, b, second, full, coord, k);
      }
      __syncwarp();
    }
  }
}

// Each thread copies 16 bytes of eight rows, and its arrival follows them.
template <typename Scheduler>
DEVICE void run_producer(GemmShared& shared, Gathered a, const TensorMap& b, const TensorMap& second,
                         Scheduler scheduler) {
  constexpr int SOURCES = A_MN_MAJOR ? 4 : 8;
  const int line = threadIdx.x / 8, chunk = threadIdx.x % 8, warp = uniform(threadIdx.x / 32);
  Cursor<STAGES> at;
  int sources[SOURCES];
  for (TileCoord coord; scheduler.next(coord);) {
#pragma unroll
    for (int i = 0; i < SOURCES * !A_MN_MAJOR; ++i)
      sources[i] = __ldg(a.table + min(coord.row + line + 16 * i, coord.rows - 1));
#pragma unroll 1
    for (int k = first_k<Scheduler>(coord); k < coord.end; k += 64, at.advance()) {
      if (A_MN_MAJOR) {
#pragma unroll
        for (int i = 0; i < SOURCES; ++i) sources[i] = __ldg(a.table + max(k + line + 16 * i, coord.begin));
        asm volatile("prefetch.global.L1 [%0];" ::"l"(a.table + min(k + 128 + 4 * line, coord.end - 1)));
      }
      Barrier& full = shared.pipeline.acquire(at);
      auto& panels = shared.stage[at.slot].panel;
      if (warp == 0 && elected()) {
        full.arrive_expecting(sizeof(panels) - 2 * PANEL_BYTES);
        load_b<Scheduler>(panels + 2, b, second, full, coord, k);
      }
      __syncwarp();
      const u32 to = shared_address(panels) + 128 * line + 16 * (chunk ^ line % 8);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int column = (A_MN_MAJOR ? coord.row + i / 4 * 64 : k) + 8 * chunk;
        const bool inside = column < a.width && (!A_MN_MAJOR || k + line + i % 4 * 16 >= coord.begin);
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
DEVICE void fence_gathered() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile("fence.proxy.async::generic.acquire.sync_restrict::shared::cluster.cluster;" ::: "memory");
#else
  fence_shared_for_async();
#endif
}

template <typename Scheduler, typename Epilogue>
DEVICE void run_consumer(GemmShared& shared, Scheduler scheduler, Epilogue& epilogue) {
  const int group = uniform(threadIdx.x / 128) - 1;
  auto release = [&](u32 slot) {
    if (CLUSTER > 1) arrive_in_both(shared.pipeline.empty[slot]);
    else shared.pipeline.empty[slot].arrive_warp();
  };
  Cursor<STAGES> at;
  TileCoord coming;
  for (bool more = scheduler.next(coming); more;) {
    const TileCoord coord = coming;
    const int k_blocks = coord.k_blocks(), top = coord.row + 64 * group;
    if (top >= coord.rows) {
#pragma unroll 1
      for (int k_block = 0; k_block < k_blocks; ++k_block, at.advance()) shared.pipeline.wait(at), release(at.slot);
      more = scheduler.next(coming);
      continue;
    }
    const typename Epilogue::RowState states[2] = {epilogue.row_state(coord, top + fragment_row()),
                                                   epilogue.row_state(coord, top + fragment_row() + 8)};
    Accumulator acc = {};  // or ptxas takes the last tile's to be alive, and the epilogue cannot have their registers
    pin(acc);
    u32 before;
#pragma unroll 1
    for (int k_block = 0; k_block < k_blocks; ++k_block, before = at.slot, at.advance()) {
      shared.pipeline.wait(at);
      if (GATHER) fence_gathered();
      const Operand a_tile(shared.stage[at.slot].panel[group]), b_tile(shared.stage[at.slot].panel[2]);
      begin_product();
#pragma unroll
      for (int k = 0; k < 64; k += 16) {
        // ptxas refuses an instruction that needs more than a thread's even share of the registers.
        constexpr int WIDTH = GEMM_THREADS == 512 ? BLOCK_N / 2 : BLOCK_N;
#pragma unroll
        for (int n = 0; n < BLOCK_N; n += WIDTH) {
          wgmma<ELEMENT, A_MN_MAJOR, B_MN_MAJOR>(reinterpret_cast<float (&)[WIDTH / 2]>(acc[n / 2]),
                                                 A_MN_MAJOR ? a_tile.at(k, 0) : a_tile.at(0, k),
                                                 B_MN_MAJOR ? b_tile.at(k, n) : b_tile.at(n, k), 1);
        }
      }
      end_product();
      wait_for_products<1>();
      if (k_block) release(before);
    }
    more = scheduler.next(coming);  // its divisions hide behind the last k-block
    wait_for_products<0>(acc);
    if (k_blocks) release(before);
    epilogue.finish(coord, states, acc);
    __syncwarp();
  }
}

// The whole block must call this. Barriers that thread 0 has set up before are then ready too.
template <typename Scheduler>
DEVICE GemmShared& init_pipeline() {
  static_assert(!Scheduler::K_GROUPED || (A_MN_MAJOR && B_MN_MAJOR));
  GemmShared& shared = *reinterpret_cast<GemmShared*>(shared_bytes);
  if (threadIdx.x == 0) {
    for (int slot = 0; slot < STAGES; ++slot)
      shared.pipeline.full[slot].init(1 + 128 * GATHER), shared.pipeline.empty[slot].init(CLUSTER * 8);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  __syncwarp();
  if (CLUSTER > 1) cluster_barrier();
  else __syncthreads();
  return shared;
}

// `second` is b again, unless PAIRED.
template <typename OperandA, typename Scheduler, typename Epilogue>
DEVICE void gemm(const OperandA& a, const TensorMap& b, const TensorMap& second, Scheduler scheduler,
                 const Epilogue& epilogue) {
  GemmShared& shared = init_pipeline<Scheduler>();
  if (uniform(threadIdx.x / 128) == 0) {
    give_up_registers<GATHER ? 56 : 40>();
    run_producer(shared, a, b, second, scheduler);
    if (CLUSTER > 1) cluster_barrier();  // no block may leave while the other can still arrive on its barriers
  } else {
    take_registers<GATHER ? 224 : 232>();
    run_consumer(shared, scheduler, epilogue);
    if (CLUSTER > 1) cluster_barrier();
  }
}
