// Hands the tiles of a persistent kernel to its clusters as they come free, so that SMs which are busy with another
// kernel, such as a collective, hold nothing up. A tile is a number. Those that one cluster gets rise, without end.
//
// One warp of each block feeds the queue. That of the cluster's first block takes a number from a counter in global
// memory, and sends it to every block. All warps that need the tiles, the feeding ones too, read each number in turn.
//
//   ring.full[slot]    The reading warps wait. Completed by the feeding warp's arrival and the number's bytes.
//   ring.empty[slot]   The first block's feeding warp waits. The reading warps of all blocks arrive there.
//
// tile_queue.py clears the counter. With none, the clusters take turns.
#pragma once
#include "barrier.cuh"

// In shared memory, for clusters of BLOCKS blocks.
template <int BLOCKS>
struct TileSlots {
  static constexpr int COUNT = 4;  // a warp that stores results may be that many tiles behind the feeding one
  Ring<COUNT> ring;
  int tile[COUNT];

  DEVICE void init(int reading_warps) { ring.init(BLOCKS * reading_warps); }
};

// A warp's place in the queue. All its lanes must make each call.
template <int BLOCKS>
class TileQueue {
 public:
  DEVICE TileQueue(TileSlots<BLOCKS>& slots, u32* counter = nullptr, bool feeds = false)
      : slots(slots), counter(counter), feeds(feeds) {}

  // Asks for the next tile if `now`, without waiting for it. The feeding warp does so just before its tile's last loads:
  // that hides the latency, and a tile that was taken sooner might wait while another cluster is idle.
  DEVICE void claim(bool now) {
    const bool asks = now && feeds && counter && blockIdx.x % BLOCKS == 0 && threadIdx.x % 32 == 0;
    // ptxas would combine the lanes of an `add`, and so wait for it here.
    asm volatile("{.reg .pred p; setp.ne.s32 p, %2, 0; @p atom.relaxed.gpu.global.inc.u32 %0, [%1], 0x7fffffff;}"
                 : "+r"(ticket)
                 : "l"(counter), "r"(int(asks)));
    claimed = now;
  }

  // Passes the next tile on now, so that `next` finds it ready.
  DEVICE void feed_ahead() { feed(place()), fed = true; }

  DEVICE int next() {
    const Cursor<COUNT> at = place();
    if (feeds && !fed) feed(at);
    ++taken, fed = false;
    slots.ring.wait(at);
    return read(at.slot);
  }

 private:
  static constexpr int COUNT = TileSlots<BLOCKS>::COUNT;
  TileSlots<BLOCKS>& slots;
  u32* const counter;
  const bool feeds;
  bool claimed = false, fed = false;
  u32 taken = 0, ticket = 0;

  DEVICE Cursor<COUNT> place() const { return {taken % COUNT, taken / COUNT % 2}; }

  DEVICE void feed(Cursor<COUNT> at) {
    const bool leads = blockIdx.x % BLOCKS == 0;
    if (!claimed) claim(true);
    claimed = false;
    if (leads) slots.ring.acquire(at);
    if (threadIdx.x % 32 == 0) {
      const u32 tile = counter ? ticket : taken * (gridDim.x / BLOCKS) + blockIdx.x / BLOCKS;
      Barrier& full = slots.ring.full[at.slot];
      if constexpr (BLOCKS == 1) {
        slots.tile[at.slot] = tile, full.arrive();
      } else {
        full.arrive_expecting(sizeof(tile));
        for (u32 rank = 0; rank < BLOCKS && leads; ++rank) {
          asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
                           in_block(rank, &slots.tile[at.slot])),
                       "r"(tile), "r"(in_block(rank, &full))
                       : "memory");
        }
      }
    }
    __syncwarp();
  }

  // One lane reads and arrives. There is no branch, since a consumer's wgmma is under way.
  DEVICE int read(u32 slot) {
    const int first_lane = threadIdx.x % 32 == 0;
    u32 tile = 0;
    asm volatile("{.reg .pred p; setp.ne.s32 p, %2, 0; @p ld.shared.b32 %0, [%1];}"
                 : "+r"(tile)
                 : "r"(shared_address(&slots.tile[slot])), "r"(first_lane)
                 : "memory");
    tile = uniform(tile);
    // No tile is negative. Without this dependence the arrival may overtake the load, and the slot be refilled first.
    const int arrives = first_lane && int(tile) >= 0;
    Barrier& empty = slots.ring.empty[slot];
    if constexpr (BLOCKS == 1) {
      asm volatile("{.reg .pred p; setp.ne.s32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(
                       shared_address(&empty)),
                   "r"(arrives)
                   : "memory");
    } else {
      asm volatile("{.reg .pred p; setp.ne.s32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0];}" ::"r"(
                       in_block(0, &empty)),
                   "r"(arrives)
                   : "memory");
    }
    __syncwarp();
    return tile;
  }

  DEVICE static u32 in_block(u32 rank, const void* own) {
    u32 address;
    asm volatile("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(own)), "r"(rank));
    return address;
  }
};
