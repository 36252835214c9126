// Hopper's matrix core: a b^T for half-precision a [M, K] and b [N, K], with the epilogue left to its user.
//
// One block stays on each SM and makes tiles of 128 x 256. Two blocks form a cluster, on neighbouring rows and the same
// columns, and each loads half of b's tile for both. In warpgroup 0 one warp loads. The other two multiply 64 rows
// each.
//
// Launch MATRIX_KERNEL with an even grid, 384 threads and 193 KiB; the maps' blocks are 128 x 64. A `Work` has
//   bool wanted(int row) const                         whether to make the tiles of the 256 rows from this one on
//   void prepare(int row), before a tile's products    with the first of the thread's two rows
//   void finish(int row, int column, float (&)[128])   with the tile's first column, and the values as in wgmma.cuh
#pragma once
#include "fragment.cuh"
#include "tma.cuh"

#define MATRIX_KERNEL extern "C" __global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(384, 1)

struct MatrixShared {
  static constexpr int STAGES = 4;
  Tile<128, 64> a[STAGES];
  Tile<256, 64> b[STAGES];
  Ring<STAGES> steps;  // a slot is empty once the warps of both blocks have read it
};

// A cluster's tiles. Rows go `band` at a time through all columns, so that they stay in L2.
struct MatrixTiles {
  int rows, columns, depth, band;

  template <typename Work, typename Visit>
  DEVICE void visit(const Work& work, Visit visit) const {
    const int high = (rows + 255) / 256, wide = (columns + 255) / 256, tall = band / 256;
    for (int tile = blockIdx.x / 2; tile < high * wide; tile += gridDim.x / 2) {
      const int top = tile / (tall * wide) * tall, size = min(tall, high - top), index = tile - top * wide;
      const int row = (top + index % size) * 256;
      if (work.wanted(row)) visit(row + blockIdx.x % 2 * 128, index / size * 256);
    }
  }
};

DEVICE void cluster_barrier() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// To the same place in both blocks of the cluster, completing the same barrier in each.
DEVICE void load_box_for_both(void* to, const TensorMap& map, Barrier& done, int x, int y) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%3, %4}], [%2], %5;" ::"r"(shared_address(to)),
      "l"(&map), "r"(shared_address(&done)), "r"(x), "r"(y), "h"((unsigned short)3)
      : "memory");
}

// One arrival for the warp, in each block of the cluster.
DEVICE void arrive_in_both(Barrier& barrier) {
  asm volatile(
      "{.reg .pred p; .reg .b32 there; setp.lt.u32 p, %1, 2; @p mapa.shared::cluster.u32 there, %0, %1;"
      " @p mbarrier.arrive.shared::cluster.b64 _, [there];}" ::"r"(shared_address(&barrier)),
      "r"(threadIdx.x % 32)
      : "memory");
  __syncwarp();
}

template <typename Element, typename Work>
DEVICE void multiply_matrices(const TensorMap& a, const TensorMap& b, MatrixTiles tiles, Work& work) {
  MatrixShared& shared = *reinterpret_cast<MatrixShared*>(shared_bytes);
  if (threadIdx.x == 0) {
    shared.steps.init(16);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  __syncwarp();
  cluster_barrier();
  const int warp = uniform(threadIdx.x / 32), group = warp / 4 - 1, steps = (tiles.depth + 63) / 64;
  Cursor<MatrixShared::STAGES> at;
  if (warp < 4) {
    give_up_registers<40>();
    if (warp == 0) {
      tiles.visit(work, [&](int row, int column) {
#pragma unroll 1
        for (int step = 0; step < steps; ++step, at.advance()) {
          Barrier& full = shared.steps.acquire(at);
          if (elected()) {
            const int half = blockIdx.x % 2 * 128;
            full.arrive_expecting(sizeof(shared.a[0]) + sizeof(shared.b[0]));
            load_box(&shared.a[at.slot], a, full, 64 * step, row);
            load_box_for_both(shared.b[at.slot].panel[0] + 128 * half, b, full, 64 * step, column + half);
          }
          __syncwarp();
        }
      });
    }
    cluster_barrier();  // no block may leave while the other can still arrive on its barriers
  } else {
    take_registers<232>();
    tiles.visit(work, [&](int top, int column) {
      const int row = top + 64 * group + fragment_row();
      float total[128];
      u32 before;
      work.prepare(row);
#pragma unroll 1
      for (int step = 0; step < steps; ++step, before = at.slot, at.advance()) {
        shared.steps.wait(at);
        const Operand left(shared.a[at.slot].panel[0], 64 * group);
        const Operand right(shared.b[at.slot].panel[0]);
        begin_product();
#pragma unroll
        for (int k = 0; k < 64; k += 16) wgmma<Element, 0, 0>(total, left.at(0, k), right.at(0, k), k || step);
        end_product();
        wait_for_products<1>();
        if (step) arrive_in_both(shared.steps.empty[before]);
      }
      wait_for_products<0>(total);
      arrive_in_both(shared.steps.empty[before]);
      work.finish(row, column, total);
      __syncwarp();
    });
    cluster_barrier();
  }
}
