// Runs the epilogue of mainloop.cuh on warps of its own, while the consumers compute the next tile.
//
// The consumers round each tile into a staging buffer in shared memory, which takes the place of a fourth stage.
//
//   EPILOGUE_WARPS = 3   Warp 0 is the producer, and warps 1-3 run the epilogue.
//   EPILOGUE_WARPS = 4   Warpgroup 3 runs it, since with GATHER all of warpgroup 0 produces.
//
//   staging.full[consumer]    The epilogue warps wait. The consumer's threads arrive after storing their 64 rows.
//   staging.empty[consumer]   The consumer waits. The epilogue's threads arrive after reading those rows.
//
// An `Epilogue` has
//   int CHUNKS                                 that a lane takes from a row: 1 or 2
//   int chunk(int lane, int which) const       which of the row's 32 those are
//   bool MAPS_ROWS, const int* row_map         whether a table names each row's place in memory, and the table
//   void adjust(TileCoord, Accumulator&) const before the rounding
//   void fetch(TileCoord, Row, Fetched&) const starts a row's loads, a batch ahead
//   void finish(TileCoord, Row, const Chunk (&)[CHUNKS], const Fetched&) const
#pragma once
#include "_shared/gemm/chunks.cuh"
#include "_shared/gemm/mainloop.cuh"

using Chunk = Pack<ELEMENT, 8>;

// For each consumer warpgroup.
struct StagingBuffer {
  Tile<64, BLOCK_N> tile[2];
  Barrier full[2], empty[2];

  DEVICE static StagingBuffer& get() { return *reinterpret_cast<StagingBuffer*>(shared_bytes + sizeof(GemmShared)); }

  DEVICE Chunk read(u32 row, u32 chunk) const {
    return reinterpret_cast<const Chunk*>(tile[row / 64].panel[chunk / 8])[row % 64 * 8 + (chunk ^ row) % 8];
  }
};

struct Row {
  bool exists;
  int index, in_memory, lane;
};

template <typename Epilogue>
struct StageAccumulator {
  const Epilogue& epilogue;
  const int group;
  u32 parity;
  using RowState = int;

  DEVICE RowState row_state(TileCoord, int row) const { return row; }

  DEVICE void finish(TileCoord coord, const RowState (&)[2], Accumulator& acc) {
    StagingBuffer& staging = StagingBuffer::get();
    u32 pairs[BLOCK_N / 4];
    epilogue.adjust(coord, acc);
    round_pairs<ELEMENT>(pairs, acc);
    staging.empty[group].wait(parity ^= 1);
    store_tile(staging.tile[group], 0, pairs);
    staging.full[group].arrive();
  }
};

// A copy that stays where it is written, and so waits for loads there. The compiler must not know that `zero` is 0.
template <typename T>
DEVICE T taken(T value, u32 zero) {
#pragma unroll
  for (int i = 0; i < int(sizeof(T) / 4); ++i) reinterpret_cast<u32*>(&value)[i] |= zero;
  return value;
}

// The warps take turns on batches of whole rows.
template <typename Scheduler, typename Epilogue>
DEVICE void run_epilogue_warp(GemmShared& shared, Scheduler scheduler, const Epilogue& epilogue, u32 warp) {
  constexpr u32 EACH = 4, BATCH = EACH * Epilogue::CHUNKS;  // a lane's rows, and the warp's
  constexpr u32 LANES = 32 / Epilogue::CHUNKS;
  const u32 own = threadIdx.x % 32 / LANES * EACH, lane = threadIdx.x % LANES;
  StagingBuffer& staging = StagingBuffer::get();
  typename Epilogue::Fetched coming[EACH] = {}, fetched[EACH];
  u32 parities = 0;  // a bit for each warpgroup
  Queue queue(shared.tiles);
  for (TileCoord coord; scheduler.next(queue, coord);) {
    if (coord.row >= coord.rows) continue;
    const u32 height = coord.row + 64 < coord.rows ? 128 : 64;
    int row_map[EACH];  // A lane holds those of four rows.
#pragma unroll
    for (int i = 0; i < EACH; ++i)
      if (Epilogue::MAPS_ROWS)
        row_map[i] = epilogue.row_map[min(coord.row + threadIdx.x % 32 * EACH + i, coord.rows - 1u)];
    auto row = [&](u32 first, u32 i) {
      const int index = coord.row + first + own + i;
      const int at = Epilogue::MAPS_ROWS ? __shfl_sync(~0u, row_map[i], (first + own) / EACH % 32) : index;
      return Row{first < height && index < coord.rows, index, at, int(lane)};
    };
    auto fetch = [&](u32 first) {
#pragma unroll
      for (int i = 0; i < EACH; ++i) epilogue.fetch(coord, row(first, i), coming[i]);
    };
    fetch(warp * BATCH);
    // Loads that a branch parts from their use share one scoreboard, so a batch must be in before the next starts.
#pragma unroll 1
    for (u32 first = warp * BATCH; first < height; first += EPILOGUE_WARPS * BATCH) {
      const u32 group = first / 64, next = first + EPILOGUE_WARPS * BATCH;
#pragma unroll
      for (int i = 0; i < EACH; ++i) fetched[i] = taken(coming[i], parities >> 2);
      fetch(next);
      if (first % 64 < EPILOGUE_WARPS * BATCH) staging.full[group].wait(parities >> group & 1);
#pragma unroll
      for (int i = 0; i < EACH; ++i) {
        Chunk chunks[Epilogue::CHUNKS];
        for (int j = 0; j < Epilogue::CHUNKS; ++j) chunks[j] = staging.read(first + own + i, epilogue.chunk(lane, j));
        epilogue.finish(coord, row(first, i), chunks, fetched[i]);
      }
      if (next / 64 > group) staging.empty[group].arrive(), parities ^= 1 << group;
    }
  }
}

// As `gemm`.
template <typename OperandA, typename Scheduler, typename Epilogue>
DEVICE void gemm_with_epilogue_warps(u32* counter, const OperandA& a, const TensorMap& b, const TensorMap& second,
                                     Scheduler scheduler, const Epilogue& epilogue) {
  static_assert(EPILOGUE_WARPS != 3 || !GATHER);
  constexpr bool OWN_WARPGROUP = EPILOGUE_WARPS == 4;
  StagingBuffer& staging = StagingBuffer::get();
  for (int group = 0; group < 2 && threadIdx.x == 0; ++group)
    staging.full[group].init(128), staging.empty[group].init(32 * EPILOGUE_WARPS);
  GemmShared& shared = init_pipeline<Scheduler>();
  const int warp = uniform(threadIdx.x / 32), role = warp / 4;
  if (role == 0) {
    if (OWN_WARPGROUP) give_up_registers<56>();
    if (OWN_WARPGROUP || warp == 0) run_producer(shared, a, b, second, scheduler, counter);
    else run_epilogue_warp(shared, scheduler, epilogue, warp - 1);
    if (CLUSTER > 1) cluster_barrier();
  } else if (OWN_WARPGROUP && role == 3) {
    take_registers<136>();
    run_epilogue_warp(shared, scheduler, epilogue, warp % 4);
    if (CLUSTER > 1) cluster_barrier();
  } else {
    if (OWN_WARPGROUP) take_registers<160>();
    StageAccumulator<Epilogue> to_staging = {epilogue, role - 1};
    run_consumer(shared, scheduler, to_staging);
    if (CLUSTER > 1) cluster_barrier();
  }
}
