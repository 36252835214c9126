// Runs the epilogue of products.cuh on warps of its own, while the tensor cores make the next tile.
//
// Each tile is rounded and handed over in shared memory, in place of a fourth stage. Launch with 210 KiB. FINISHERS is
// 3 for the loading warpgroup's idle warps, or 4 for a warpgroup more, which GATHER needs. A `Work` has
//   int CHUNKS                                       that a lane takes from a row: 1 or 2
//   int chunk(int lane, int which) const             which of the row's 32 those are
//   bool MOVES, const int* places                    whether a table names each row's place in memory, and the table
//   void adjust(Place, Total&) const                 before the rounding
//   void fetch(Place, Row, Fetched&) const           starts a row's loads, a batch ahead
//   void finish(Place, Row, const Chunk (&)[CHUNKS], const Fetched&) const
#pragma once
#include "chunks.cuh"
#include "products.cuh"

using Chunk = Pack<ELEMENT, 8>;

// For each multiplying warpgroup.
struct Handover {
  Tile<64, TILE_WIDTH> tile[2];
  Barrier full[2], empty[2];

  DEVICE static Handover& get() { return *reinterpret_cast<Handover*>(shared_bytes + sizeof(ProductShared)); }

  DEVICE Chunk read(u32 row, u32 chunk) const {
    return reinterpret_cast<const Chunk*>(tile[row / 64].panel[chunk / 8])[row % 64 * 8 + (chunk ^ row) % 8];
  }
};

struct Row {
  bool exists;
  int index, place, lane;
};

template <typename Work>
struct HandOver {
  const Work& work;
  const int group;
  u32 parity;
  using Line = int;

  DEVICE Line line(Place, int row) const { return row; }

  DEVICE void finish(Place place, const Line (&)[2], Total& total) {
    Handover& handover = Handover::get();
    u32 pairs[TILE_WIDTH / 4];
    work.adjust(place, total);
    round_pairs<ELEMENT>(pairs, total);
    handover.empty[group].wait(parity ^= 1);
    store_tile(handover.tile[group], 0, pairs);
    handover.full[group].arrive();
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
template <typename Tiles, typename Work>
DEVICE void finish_rows(Tiles tiles, const Work& work, u32 warp) {
  constexpr u32 EACH = 4, BATCH = EACH * Work::CHUNKS, LANES = 32 / Work::CHUNKS;  // a lane's rows, and the warp's
  const u32 own = threadIdx.x % 32 / LANES * EACH, lane = threadIdx.x % LANES;
  Handover& handover = Handover::get();
  typename Work::Fetched coming[EACH] = {}, fetched[EACH];
  u32 parities = 0;  // a bit for each warpgroup
  for (Place place; tiles.next(place);) {
    if (place.row >= place.rows) continue;
    const u32 height = place.row + 64 < place.rows ? 128 : 64;
    int places[EACH];  // A lane holds those of four rows.
#pragma unroll
    for (int i = 0; i < EACH; ++i)
      if (Work::MOVES) places[i] = work.places[min(place.row + threadIdx.x % 32 * EACH + i, place.rows - 1u)];
    auto row = [&](u32 first, u32 i) {
      const int index = place.row + first + own + i;
      const int at = Work::MOVES ? __shfl_sync(~0u, places[i], (first + own) / EACH % 32) : index;
      return Row{first < height && index < place.rows, index, at, int(lane)};
    };
    auto fetch = [&](u32 first) {
#pragma unroll
      for (int i = 0; i < EACH; ++i) work.fetch(place, row(first, i), coming[i]);
    };
    fetch(warp * BATCH);
    // Loads that a branch parts from their use share one scoreboard, so a batch must be in before the next starts.
#pragma unroll 1
    for (u32 first = warp * BATCH; first < height; first += FINISHERS * BATCH) {
      const u32 group = first / 64, next = first + FINISHERS * BATCH;
#pragma unroll
      for (int i = 0; i < EACH; ++i) fetched[i] = taken(coming[i], parities >> 2);
      fetch(next);
      if (first % 64 < FINISHERS * BATCH) handover.full[group].wait(parities >> group & 1);
#pragma unroll
      for (int i = 0; i < EACH; ++i) {
        Chunk chunks[Work::CHUNKS];
        for (int j = 0; j < Work::CHUNKS; ++j) chunks[j] = handover.read(first + own + i, work.chunk(lane, j));
        work.finish(place, row(first, i), chunks, fetched[i]);
      }
      if (next / 64 > group) handover.empty[group].arrive(), parities ^= 1 << group;
    }
  }
}

// As `multiply_tiles`.
template <typename Left, typename Tiles, typename Work>
DEVICE void multiply_and_finish(const Left& a, const TensorMap& b, const TensorMap& second, Tiles tiles,
                                const Work& work) {
  static_assert(FINISHERS != 3 || !GATHER);
  constexpr bool APART = FINISHERS == 4;
  Handover& handover = Handover::get();
  for (int group = 0; group < 2 && threadIdx.x == 0; ++group)
    handover.full[group].init(128), handover.empty[group].init(32 * FINISHERS);
  ProductShared& shared = begin_tiles<Tiles>();
  const int warp = uniform(threadIdx.x / 32), role = warp / 4;
  if (role == 0) {
    if (APART) give_up_registers<56>();
    if (APART || warp == 0) load_steps(shared, a, b, second, tiles);
    else finish_rows(tiles, work, warp - 1);
    if (CLUSTER > 1) cluster_barrier();
  } else if (APART && role == 3) {
    take_registers<136>();
    finish_rows(tiles, work, warp % 4);
    if (CLUSTER > 1) cluster_barrier();
  } else {
    if (APART) take_registers<160>();
    HandOver<Work> handing = {work, role - 1};
    multiply_steps(shared, tiles, handing);
    if (CLUSTER > 1) cluster_barrier();
  }
}
