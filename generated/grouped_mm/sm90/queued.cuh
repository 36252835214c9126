// One or two grouped GEMMs in half precision, in one persistent, warp-specialised kernel.
//
// Clusters of two blocks take tiles of up to 256 x 256 from the queue of tile_list.cuh, so none waits for another.
// A block has 128 of a tile's columns, and the two share A by multicast. The tensor cores compute the transposed
// result: a tile's height is wgmma's N, which may be any multiple of 16, so ragged groups need next to no padding.
//
//   Warpgroups 0-1  consumers   Each runs wgmma on 64 columns. Its result waits in registers, rounded, and is stored
//                               during the next tile's k-loop.
//   Warp 8          producer    One thread loads A and B by TMA.
//   Warp 9          scheduler   One thread. The first block's takes the next tile, and multicasts it to both.
//
//   pipeline.full[stage]    The consumers wait. Completed by TMA's bytes.
//   pipeline.empty[stage]   The producer waits. The cluster's consumer warps arrive once wgmma has read the stage.
//   tile_full               All three wait. Completed by the bytes of `tile`.
//   tile_empty              The scheduler waits. Each consumer thread arrives once it has read `tile`, and the producer
//                           near the end of its k-loop. In the first block, the second's scheduler arrives too.
//   Named barriers 1-2      A consumer's warps meet once they have filled a staging buffer.
//
// queued.py launches it. Beside the macros of tile_list.cuh:
//
//   ELEMENT               the type of the operands, the bias and the result
//   HAS_BIAS              only for a single M-grouped GEMM
//   STAGES, SHARED_BYTES  of the pipeline, and of the launch
//   A_BOX_ROWS            of one multicast of an M-grouped GEMM's A
#pragma once
#include "arithmetic.cuh"
#include "cluster.cuh"
#include "fragment.cuh"
#include "grouped_mm/sm90/tile_list.cuh"
#include "tma.cuh"

constexpr int PANEL = 64, PANEL_BYTES = PANEL * PANEL * 2;  // a square of an operand or of the result
constexpr int BLOCK_K = PANEL, WGMMA_K = 16;
constexpr int CONSUMERS = 2, CONSUMER_WARPS = 4 * CONSUMERS;
constexpr int TILE_LEAD = 5;    // the next tile is taken when so many k-blocks are left to load
constexpr int STORE_EVERY = 2;  // k-blocks between the stores of two panels, in a k-loop that is long enough
constexpr i64 EVICT_NORMAL = 0x1000000000000000;

using Panel = char[PANEL_BYTES];

struct Shared {
  struct {
    Panel a[TILE / PANEL], b[CONSUMERS];
  } stage[STAGES];
  Panel staging[CONSUMERS][2];
  TileCoord tile;
  Ring<STAGES> pipeline;
  Barrier tile_full, tile_empty;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(shared_bytes); }
DEVICE int cluster_rank() { return blockIdx.x % 2; }

// One arrival for the warp in each block. Unlike in arrive_in_both(), no register lives from one call to the next.
DEVICE void release(u32 slot) {
  asm volatile(
      "{.reg .pred p; .reg .b32 there; setp.lt.u32 p, %1, 2; mapa.shared::cluster.u32 there, %0, %2;"
      " @p mbarrier.arrive.shared::cluster.b64 _, [there];}" ::"r"(shared_address(&shared().pipeline.empty[slot])),
      "r"(threadIdx.x % 32), "r"(threadIdx.x % 2)
      : "memory");
  __syncwarp();
}

DEVICE void load_3d(void* to, const TensorMap& map, Barrier& done, int x, int y, int z) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5}], [%2];"
      ::"r"(shared_address(to)), "l"(&map), "r"(shared_address(&done)), "r"(x), "r"(y), "r"(z)
      : "memory");
}

DEVICE void multicast_3d(void* to, const TensorMap& map, Barrier& done, int x, int y, int z) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%3, %4, %5}], [%2], %6;"
      ::"r"(shared_address(to)), "l"(&map), "r"(shared_address(&done)), "r"(x), "r"(y), "r"(z), "h"((unsigned short)3)
      : "memory");
}

DEVICE void multicast_2d(void* to, const TensorMap& map, Barrier& done, int x, int y) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%3, %4}], [%2], %5;"
      ::"r"(shared_address(to)), "l"(&map), "r"(shared_address(&done)), "r"(x), "r"(y), "h"((unsigned short)3)
      : "memory");
}

DEVICE void run_scheduler(Queue* queue) {
  Shared& s = shared();
  const int count = queue->count;
  for (u32 parity = 0;; parity ^= 1) {
    if (cluster_rank() == 0) {
      s.tile_empty.wait(parity);
      const TileCoord* tile = queue->tiles + min(atomicAdd(&queue->next, 1), count);
      s.tile_full.arrive_expecting(sizeof(TileCoord));
      asm volatile(
          "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
          " [%0], [%1], %2, [%3], %4;"
          ::"r"(shared_address(&s.tile)), "l"(tile), "n"(sizeof(TileCoord)), "r"(shared_address(&s.tile_full)),
          "h"((unsigned short)3)
          : "memory");
    } else {
      s.tile_empty.wait(parity);
      s.tile_full.arrive_expecting(sizeof(TileCoord));
      asm volatile("{.reg .b32 there; mapa.shared::cluster.u32 there, %0, 0;"
                   " mbarrier.arrive.shared::cluster.b64 _, [there];}" ::"r"(shared_address(&s.tile_empty))
                   : "memory");
    }
    s.tile_full.wait(parity);
    if (s.tile.gemm == STOP) return;
  }
}

// In a K-grouped GEMM the first k-block is the short one. The operands' maps are of sliding windows, [window, row in
// it, column], and that k-block reads across the edge of a window. So it gets zeros where another group's rows would
// be, which may hold NaN. The zeros come last, unless the k-block ends within the first window.
DEVICE int first_block_k(const TileCoord& tile) { return (tile.size_k - 1) % BLOCK_K + 1; }
DEVICE bool zeros_come_first(const TileCoord& tile) { return tile.first_k + first_block_k(tile) < BLOCK_K; }

template <int FORM>
DEVICE void load_tile(const TileCoord& tile, const TensorMap& a, const TensorMap& b, Cursor<STAGES>& at) {
  Shared& s = shared();
  const int rank = cluster_rank(), column = tile.column + rank * CONSUMERS * PANEL;
  const int k_blocks = tiles_in(tile.size_k, BLOCK_K);
  const int boxes = tiles_in(tile.height, A_BOX_ROWS), take_next_at = max(k_blocks - TILE_LEAD, 0);
  if (k_blocks == 0) s.tile_empty.arrive();
  for (int k_block = 0; k_block < k_blocks; ++k_block, at.advance()) {
    if (k_block == take_next_at) s.tile_empty.arrive();
    const int k = k_block * BLOCK_K;
    auto& stage = s.stage[at.slot];
    if constexpr (FORM == K_GROUPED) {
      const int missing = BLOCK_K - first_block_k(tile);
      const int shift = k_block > 0 ? 0 : zeros_come_first(tile) ? -missing : missing;
      const int window = shift < 0 ? tile.first_k : tile.first_k + k - missing;
      Barrier& full = s.pipeline.acquire(at);
      full.arrive_expecting(sizeof(stage));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        multicast_3d(stage.a[2 * rank + i], a, full, tile.row + (2 * rank + i) * PANEL, shift, window);
        load_3d(stage.b[i], b, full, column + i * PANEL, shift, window);
      }
    } else {
      Barrier& full = s.pipeline.acquire(at);
      full.arrive_expecting(sizeof(stage.b) + boxes * A_BOX_ROWS * BLOCK_K * 2);
      if constexpr (FORM == M_GROUPED_K_MAJOR) {
        load_3d(stage.b, b, full, k, column, tile.group);
      } else {
        load_3d(stage.b[0], b, full, column, k, tile.group);
        load_3d(stage.b[1], b, full, column + PANEL, k, tile.group);
      }
#pragma unroll
      for (int i = 0; i < TILE / A_BOX_ROWS; i += 2) {
        const int row = (i + rank) * A_BOX_ROWS;
        if (row < tile.height) multicast_2d(&stage.a[0][0] + row * BLOCK_K * 2, a, full, k, tile.row + row);
      }
    }
  }
}

DEVICE void run_producer(const TensorMap& a_0, const TensorMap& b_0, const TensorMap& a_1, const TensorMap& b_1) {
  Shared& s = shared();
  Cursor<STAGES> at;
  s.tile_empty.arrive();
  for (u32 parity = 0;; parity ^= 1) {
    s.tile_full.wait(parity);
    const TileCoord tile = s.tile;
    if (tile.gemm == STOP) break;
    if (FORM_1 == ABSENT || tile.gemm == 0) load_tile<FORM_0>(tile, a_0, b_0, at);
    else load_tile<FORM_1>(tile, a_1, b_1, at);
  }
}

struct Output {
  const TensorMap* map;
  ELEMENT* data;
  int width;
};

// A consumer's rounded result, which leaves panel by panel.
struct Epilogue {
  const Output (&outputs)[2];
  const int consumer;
  u32 pairs[TILE / 4] = {};
  int gemm = 0, row = 0, column = 0, height = 0, stored = 0, buffer = 0;

  DEVICE bool has_rows() const { return stored < height; }

  template <int PANEL_INDEX>
  DEVICE void transpose_to(u32 address) const {
#pragma unroll
    for (int i = 0; i < PANEL / ROW_STEP; ++i) {
      const u32* four = pairs + 16 * PANEL_INDEX + 4 * i;
      asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address + i * 2048),
                   "r"(four[0]), "r"(four[1]), "r"(four[2]), "r"(four[3])
                   : "memory");
    }
  }

  // Whole panels leave by TMA. A last, short one would reach into the next group, and leaves by ordinary stores.
  DEVICE void store_panel() {
    const u32 thread = threadIdx.x % 128, lane = thread % 32;
    const char* panel = shared().staging[consumer][buffer];
    const u32 address = shared_address(panel) + (lane / 16 * 8 + lane % 8) * 128 +
                        ((thread / 32 * 2 + lane / 8 % 2) ^ lane % 8) * 16;
    if (stored == 0) transpose_to<0>(address);
    else if (stored == PANEL) transpose_to<1>(address);
    else if (stored == 2 * PANEL) transpose_to<2>(address);
    else transpose_to<3>(address);
    fence_shared_for_async();
    asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");  // frees the other buffer
    asm volatile("bar.sync %0, 128;" ::"r"(1 + consumer) : "memory");

    const Output output = FORM_1 != ABSENT && gemm ? Output(outputs[1]) : Output(outputs[0]);
    if (height - stored >= PANEL) {
      if (thread == 0) {
        asm volatile(
            "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%2, %3}], [%1], %4;"
            " cp.async.bulk.commit_group;" ::"l"(output.map),
            "r"(shared_address(panel)), "r"(column), "r"(row + stored), "l"(EVICT_NORMAL)
            : "memory");
      }
    } else if (column + thread % 8 * 8 < output.width) {
#pragma unroll 1
      for (int i = thread / 8; i < height - stored; i += 16) {
        *reinterpret_cast<uint4*>(output.data + i64(row + stored + i) * output.width + column + thread % 8 * 8) =
            *reinterpret_cast<const uint4*>(panel + i * 128 + (thread % 8 ^ i % 8) * 16);
      }
    }
    __syncwarp();
    stored += PANEL, buffer ^= 1;
  }
};

// Leaves the tile's result in epilogue.pairs, after storing what was there. `bias` is for this thread's two columns.
template <int FORM, int HEIGHT>
DEVICE void run_k_loop(const TileCoord& tile, float2 bias, Epilogue& epilogue, Cursor<STAGES>& at) {
  constexpr bool A_MN_MAJOR = FORM == K_GROUPED, B_MN_MAJOR = FORM != M_GROUPED_K_MAJOR;
  Shared& s = shared();
  const int k_blocks = tiles_in(tile.size_k, BLOCK_K);
  const int store_mask = k_blocks > TILE / PANEL * STORE_EVERY ? STORE_EVERY - 1 : 0;
  float acc[HEIGHT / 2];
  u32 previous;

  const auto issue = [&](const Operand<PANEL_BYTES>& a, const Operand<PANEL_BYTES>& b, int k, int add) {
    wgmma<ELEMENT, B_MN_MAJOR, A_MN_MAJOR>(acc, B_MN_MAJOR ? b.at(k, 0) : b.at(0, k),
                                           A_MN_MAJOR ? a.at(k, 0) : a.at(0, k), add);
  };

  {
    const Operand a(s.stage[at.slot].a[0]), b(s.stage[at.slot].b[epilogue.consumer]);
    s.pipeline.wait(at);
    begin_product();
    issue(a, b, 0, 0);
    if constexpr (FORM == K_GROUPED) {
      const int size_k = zeros_come_first(tile) ? BLOCK_K : first_block_k(tile);
      end_product();
#pragma unroll 1
      for (int k = WGMMA_K; k < size_k; k += WGMMA_K) begin_product(), issue(a, b, k, 1), end_product();
    } else {
#pragma unroll
      for (int k = WGMMA_K; k < BLOCK_K; k += WGMMA_K) issue(a, b, k, 1);
      end_product();
    }
    previous = at.slot, at.advance();
  }
#pragma unroll 1
  for (int k_block = 1; k_block < k_blocks; ++k_block) {
    const Operand a(s.stage[at.slot].a[0]), b(s.stage[at.slot].b[epilogue.consumer]);
    s.pipeline.wait(at);
    begin_product();
#pragma unroll
    for (int k = 0; k < BLOCK_K; k += WGMMA_K) issue(a, b, k, 1);
    end_product();
    wait_for_products<1>();
    release(previous);
    previous = at.slot, at.advance();
    if (epilogue.has_rows() && (k_block & store_mask) == 0) epilogue.store_panel();
  }
  wait_for_products<0>(acc);
  release(previous);

#pragma unroll
  for (int i = 0; i < HEIGHT / 4; ++i) {
    const float add = i % 2 ? bias.y : bias.x;
    epilogue.pairs[i] = HAS_BIAS ? rounded<ELEMENT>(acc[2 * i] + add, acc[2 * i + 1] + add)
                                 : rounded<ELEMENT>(acc[2 * i], acc[2 * i + 1]);
  }
}

// Runs the k-loop of the least height in (LOW, HIGH] that holds the tile.
template <int FORM, int LOW = 0, int HIGH = TILE>
DEVICE void compute_tile(const TileCoord& tile, float2 bias, Epilogue& epilogue, Cursor<STAGES>& at) {
  constexpr int MIDDLE = (LOW + HIGH) / 2;
  if constexpr (FORM == K_GROUPED || HIGH - LOW == ROW_STEP) run_k_loop<FORM, HIGH>(tile, bias, epilogue, at);
  else if (tile.height > MIDDLE) compute_tile<FORM, MIDDLE, HIGH>(tile, bias, epilogue, at);
  else compute_tile<FORM, LOW, MIDDLE>(tile, bias, epilogue, at);
}

DEVICE void run_consumer(const Output (&outputs)[2], const ELEMENT* bias, i64 bias_stride_0, i64 bias_stride_1) {
  Shared& s = shared();
  Epilogue epilogue{outputs, uniform(threadIdx.x / 128)};
  Cursor<STAGES> at;
  s.tile_empty.arrive();
  for (u32 parity = 0;; parity ^= 1) {
    s.tile_full.wait(parity);
    TileCoord tile = s.tile;
    tile.gemm = uniform(tile.gemm), tile.height = uniform(tile.height);
    tile.first_k = uniform(tile.first_k), tile.size_k = uniform(tile.size_k);
    const int column = uniform(tile.column) + (cluster_rank() * CONSUMERS + epilogue.consumer) * PANEL;
    const int row = uniform(tile.output_row);
    s.tile_empty.arrive();

    // Each k-block but the first can store a panel of the tile before. What they cannot store goes first.
    while (epilogue.has_rows() && epilogue.height - epilogue.stored > tile.size_k / BLOCK_K * PANEL - PANEL)
      epilogue.store_panel();
    if (tile.gemm == STOP) break;

    float2 add = {0.0f, 0.0f};
    if (HAS_BIAS && tile.size_k > 0) {
      const auto bias_at = [&](int n) {
        return n < outputs[0].width ? widened(bias[tile.group * bias_stride_0 + n * bias_stride_1]) : 0.0f;
      };
      add = {bias_at(column + fragment_row()), bias_at(column + fragment_row() + 8)};
    }
    if (tile.size_k == 0) {
#pragma unroll
      for (u32& pair : epilogue.pairs) asm volatile("mov.b32 %0, 0;" : "=r"(pair));  // or it is hoisted, and spills
    } else if (FORM_1 == ABSENT || FORM_1 == FORM_0 || tile.gemm == 0) {
      compute_tile<FORM_0>(tile, add, epilogue, at);
    } else {
      compute_tile<FORM_1>(tile, add, epilogue, at);
    }
    epilogue.gemm = tile.gemm, epilogue.row = row, epilogue.column = column;
    epilogue.height = tile.height, epilogue.stored = 0;
  }
  wait_for_stores();
}

extern "C" __global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(128 * (CONSUMERS + 1), 1)
    queued_gemm(Queue* queue, const __grid_constant__ TensorMap a_0, const __grid_constant__ TensorMap b_0,
                const __grid_constant__ TensorMap output_map_0, ELEMENT* output_0, int width_0,
                const __grid_constant__ TensorMap a_1, const __grid_constant__ TensorMap b_1,
                const __grid_constant__ TensorMap output_map_1, ELEMENT* output_1, int width_1, const ELEMENT* bias,
                i64 bias_stride_0, i64 bias_stride_1) {
  Shared& s = shared();
  if (threadIdx.x == 0) {
    s.pipeline.init(2 * CONSUMER_WARPS);
    s.tile_full.init(1);
    s.tile_empty.init(128 * CONSUMERS + 1 + (cluster_rank() == 0));
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  __syncthreads();
  cluster_barrier();
  wait_for_previous_kernel();

  const int warp = uniform(threadIdx.x / 32);
  if (warp < CONSUMER_WARPS) {
    take_registers<232>();
    const Output outputs[2] = {{&output_map_0, output_0, width_0}, {&output_map_1, output_1, width_1}};
    run_consumer(outputs, bias, bias_stride_0, bias_stride_1);
  } else {
    give_up_registers<40>();
    if (warp == CONSUMER_WARPS && elected()) run_producer(a_0, b_0, a_1, b_1);
    else if (warp == CONSUMER_WARPS + 1 && elected()) run_scheduler(queue);
    __syncwarp();
  }
  cluster_barrier();  // no block may leave while the other can still arrive on its barriers
}
