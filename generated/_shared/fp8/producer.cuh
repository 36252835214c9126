// The FP8 GEMM's producer warp.
#pragma once
#include "_shared/fp8/stages.cuh"

DEVICE void load_box(void* to, const TensorMap& map, Barrier& done, int x, int y, int z) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5}], [%2];" ::
          "r"(shared_address(to)),
      "l"(&map), "r"(shared_address(&done)), "r"(x), "r"(y), "r"(z)
      : "memory");
}

DEVICE void load_box_for_both(void* to, const TensorMap& map, Barrier& done, int x, int y, int z) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%3, %4, %5}], [%2], %6;" ::"r"(shared_address(to)),
      "l"(&map), "r"(shared_address(&done)), "r"(x), "r"(y), "r"(z), "h"((unsigned short)3)
      : "memory");
}

// The k-blocks of one tile from `first` to before `end`, which all lie in the matrix b, or if GATED in the first two.
template <int BLOCK_M, int BLOCK_N>
DEVICE void load_k_blocks(Shared<BLOCK_M, BLOCK_N>& shared, Cursor<Shared<BLOCK_M, BLOCK_N>::STAGES>& at,
                          Queue& queue, int& flags, const Problem& problem, const Segment& b, TileCoord coord,
                          int lines, int first, int end) {
  constexpr int GRANULE = Shared<BLOCK_M, BLOCK_N>::GRANULE, SCALES = BLOCK_N / GRANULE * !K_GROUPED;
  constexpr int HALF = BLOCK_N / 2, STEP = GATED ? 0 : HALF;  // between the columns of the two halves of B
  const bool along_n = !K_GROUPED && !problem.chained;
  const int column = (coord.across - (along_n ? b.first : 0)) * (HALF + STEP), width = along_n ? b.size : problem.width;
  const Segment& second = GATED ? problem.segments[1] : b;
  const int line = coord.row & ~3, rank = blockIdx.x % 2, lane = threadIdx.x % 32;
  const u32 row_bytes = 4 * min(BLOCK_M + 4, lines - line), column_bytes = K_GROUPED * 4 * min(BLOCK_N, width - column);
  Header ahead = {};  // each lane's scales for one of 32 k-blocks, so that their loads wait only once
#pragma unroll 1
  for (int k = first; k < end; ++k, at.advance(), flags = 0) {
    if (SCALES && (k - first) % 32 == 0) {
#pragma unroll
      for (int i = 0; i < SCALES; ++i) {
        const Segment& part = i ? second : b;
        const int down = min(k + lane, end - 1) - first, across = min(column + !GATED * GRANULE * i, width - 1) / 128;
        const float* scales = part.scale + coord.group * part.group_stride;
        ahead.block_scale[i] = scales[down * part.k_stride + across * part.column_stride];
      }
    }
    Barrier& loaded = shared.operands.acquire(at);
    if (elected()) {
      char* halves = shared.b[at.slot].panel[0];
      const int x = K_GROUPED ? 0 : (k - first) * 128, z = K_GROUPED ? k : coord.group;
      loaded.arrive_expecting(sizeof(shared.a[0]) + sizeof(shared.b[0]));
      load_box(&shared.a[at.slot], problem.a, loaded, 0, coord.row, k);
      if (coord.shares_b) {
        load_box_for_both(halves + rank * HALF * 128, *(rank ? second.b : b.b), loaded, x, column + rank * STEP, z);
      } else {
        load_box(halves, *b.b, loaded, x, column, z);
        load_box(halves + HALF * 128, *second.b, loaded, x, column + STEP, z);
      }
    }
    __syncwarp();
    Barrier& scaled = shared.scaling.acquire(at);
    auto& scales = shared.scales[at.slot];
    if (elected()) {
      load_run(scales.row_scale, problem.a_scale + i64(k) * problem.a_stride + line, row_bytes, scaled);
#if K_GROUPED
      load_run(scales.column_scale, b.scale + i64(k) * b.k_stride + column, column_bytes, scaled);
#endif
    }
    __syncwarp();
    // Last, so that at a tile's start the copies do not wait for the loads of `ahead`.
    ahead.flags = flags | (RAGGED && coord.rows - coord.row <= 64 ? SHORT_TILE : 0) | coord.row % 4;
    if (lane == (k - first) % 32) scales.header = ahead, scaled.arrive_expecting(row_bytes + column_bytes);
    __syncwarp();
    // With three stages there is no time to spare between two tiles.
    if (const int left = coord.first_k + coord.k_blocks - k; left <= 3) {
      if (left == 3) queue.claim(true);
      if (left == 2) queue.feed_ahead();
    }
  }
}

// A stage that holds only flags. What the consumers make of it is never stored.
template <int BLOCK_M, int BLOCK_N>
DEVICE void send_flags(Shared<BLOCK_M, BLOCK_N>& shared, Cursor<Shared<BLOCK_M, BLOCK_N>::STAGES>& at, int flags) {
  Barrier &loaded = shared.operands.acquire(at), &scaled = shared.scaling.acquire(at);
  if (elected()) shared.scales[at.slot].header.flags = flags, scaled.arrive(), loaded.arrive();
  __syncwarp();
  at.advance();
}

template <int BLOCK_M, int BLOCK_N>
DEVICE void run_producer(Shared<BLOCK_M, BLOCK_N>& shared, const Problem& problem, Scheduler<BLOCK_M> scheduler,
                         u32* counter, bool follows) {
  const int lines = ((K_GROUPED ? scheduler.height : scheduler.groups.rows) + 3) & ~3;
  Cursor<Shared<BLOCK_M, BLOCK_N>::STAGES> at;
  int flags = 0;
  Queue queue(shared.tiles, counter, true);
  for (TileCoord coord; scheduler.next(queue, coord); flags = NEW_TILE) {
    if (!follows && !flags) wait_for_previous_kernel();  // the counter and the ends are older than that one
    const int end = coord.first_k + coord.k_blocks;
#pragma unroll 1
    for (int k = coord.first_k, until; k < end; k = until) {
      const bool chained = !K_GROUPED && problem.chained;
      const Segment b = K_GROUPED ? problem.segments[0] : problem.segment_at(chained ? k : coord.across);
      until = chained ? min(end, k < problem.segments[1].first ? problem.segments[1].first
                                 : k < problem.segments[2].first ? problem.segments[2].first : end) : end;
      load_k_blocks(shared, at, queue, flags, problem, b, coord, lines, k, until);
    }
    // Or the storers would wait for the tile before, which only a new stage brings out, while the queue waits for them.
    if (coord.k_blocks == 0) send_flags(shared, at, flags);
  }
  send_flags(shared, at, flags | LAST);
}
