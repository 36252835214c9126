// The planning warp of ragged_prefill.cuh, which publishes a block's items: from a queue, or dealt out by their cost.
#pragma once
#include "paged_attention/sm90/prefill_shared.cuh"

constexpr int ITEM_OVERHEAD = 48;  // the fixed cost of an item, in keys

// Up to 32 sequences, one per lane. Their units (a sequence's item, for all heads) are ranked from late to early.
struct Sequences {
  int index, start, count, length, levels;

  DEVICE int units_from(int level) const { return __reduce_add_sync(~0u, max(levels - level, 0)); }

  // Gives the lane that holds the unit, and the unit's first query counted from the sequence's end.
  DEVICE int2 locate(int rank) const {
    int level = 0, above = __reduce_max_sync(~0u, levels), skipped = 0;
    while (above - level > 1) {
      const int middle = (level + above) / 2, units = units_from(middle);
      if (units > rank) level = middle;
      else above = middle, skipped = units;
    }
    const u32 earlier = __ballot_sync(~0u, levels > level) & ((1u << threadIdx.x % 32) - 1);
    const int lane = __ffs(__ballot_sync(~0u, levels > level && __popc(earlier) == rank - skipped)) - 1;
    return make_int2(lane, (level - levels) * ITEM_TOKENS);
  }
};

// Those from `base` on. A length that is out of range counts as 0, and sets `wrong`.
DEVICE Sequences read_sequences(const int* seq_lens, const int* offsets, int base, int batch, int capacity,
                                bool& wrong) {
  Sequences mine = {base + int(threadIdx.x % 32)};
  if (mine.index < batch) {
    mine.start = offsets[mine.index], mine.count = offsets[mine.index + 1] - mine.start;
    mine.length = seq_lens[mine.index];
    if ((u32)mine.length > (u32)capacity) wrong |= mine.count > 0, mine.length = 0;
    mine.levels = (mine.count + ITEM_TOKENS - 1) / ITEM_TOKENS;
  }
  return mine;
}

// `unit` is as `locate` gives it.
DEVICE void publish_item(Shared& shared, Cursor<ITEMS>& at, const Sequences& mine, int2 unit, int head, int left) {
  Barrier& full = shared.plan.acquire(at);
  if (threadIdx.x % 32 == unit.x) {
    Item& item = shared.item[at.slot];
    const int position = mine.length + unit.y, unused = max(-unit.y - mine.count, 0);
    const int first_key = first_seen(position + unused, left) / RUN * RUN;
    item.tiles = max((position + ITEM_TOKENS - first_key + KEYS - 1) / KEYS, 1);
    item.first_key = first_key, item.position = position, item.unused = unused;
    item.token = mine.start + mine.count + unit.y, item.head = head;
    item.sequence = mine.index, item.lowest = first_seen(mine.length - mine.count, left);
    item.length = mine.length;
    full.arrive();
  }
  __syncwarp();
  at.advance();
}

DEVICE void publish_end(Shared& shared, Cursor<ITEMS> at) {
  Barrier& full = shared.plan.acquire(at);
  if (threadIdx.x % 32 == 0) shared.item[at.slot].tiles = 0, full.arrive();
}

// Takes items from a counter, late units first, so that a block which finds no free SM holds nothing up. Returns
// whether a length was out of range.
DEVICE bool take_items(Shared& shared, u32* counter, const int* seq_lens, const int* offsets, int batch, int kv_heads,
                       int capacity, int left) {
  Cursor<ITEMS> at;
  const auto next_ticket = [&] {
    shared.plan.acquire(at);  // only once there is room for its item
    u32 ticket = 0;
    if (threadIdx.x % 32 == 0) ticket = atomicAdd(counter, 1u);
    return uniform(ticket);
  };
  bool wrong = false;
#pragma unroll 1
  for (int base = 0, first = 0, ticket = next_ticket(); base < batch; base += 32) {
    const Sequences mine = read_sequences(seq_lens, offsets, base, batch, capacity, wrong);
    const int end = first + mine.units_from(0) * kv_heads;
#pragma unroll 1
    for (; ticket < end; ticket = next_ticket()) {
      publish_item(shared, at, mine, mine.locate((ticket - first) / kv_heads), (ticket - first) % kv_heads, left);
    }
    first = end;
  }
  publish_end(shared, at);
  return wrong;
}

// Every block runs the same greedy schedule: the next largest job goes to the team of TEAM blocks with the least work.
// A team's blocks take adjacent heads. Returns whether a length was out of range.
DEVICE bool plan_items(Shared& shared, const int* seq_lens, const int* offsets, int batch, int kv_heads, int capacity,
                       int left) {
  constexpr int PER_LANE = (TEAMS + 31) / 32;
  const int lane = threadIdx.x % 32, team = blockIdx.x / TEAM, jobs_per_unit = kv_heads / TEAM;
  u32 load[PER_LANE];  // work << 8 | team
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) load[i] = lane + 32 * i < TEAMS ? lane + 32 * i : ~0u;
  Cursor<ITEMS> at;
  bool wrong = false;
#pragma unroll 1
  for (int base = 0; base < batch; base += 32) {
    const Sequences mine = read_sequences(seq_lens, offsets, base, batch, capacity, wrong);
    const auto publish = [&](int2 unit, int job) {
      publish_item(shared, at, mine, unit, job * TEAM + blockIdx.x % TEAM, left);
    };
    // The first jobs go to the teams in order, so a team can start on its own without the schedule.
    const int units = mine.units_from(0);
    const bool early = base == 0 && team / jobs_per_unit < units;
    if (early) publish(mine.locate(team / jobs_per_unit), team % jobs_per_unit);
    bool published = early;
#pragma unroll 1
    for (int level = __reduce_max_sync(~0u, mine.levels) - 1; level >= 0; --level) {
      const int first = (level - mine.levels) * ITEM_TOKENS, position = mine.length + first;
      const u32 costs = min(max(position + ITEM_TOKENS - first_seen(position, left), 0) + ITEM_OVERHEAD, 1 << 22) << 8;
#pragma unroll 1
      for (u32 rest = __ballot_sync(~0u, mine.levels > level); rest; rest &= rest - 1) {
        const int holder = __ffs(rest) - 1;
        const u32 cost = __shfl_sync(~0u, costs, holder);
#pragma unroll 1
        for (int job = 0; job < jobs_per_unit; ++job) {
          u32 least = load[0];
#pragma unroll
          for (int i = 1; i < PER_LANE; ++i) least = min(least, load[i]);
          least = __reduce_min_sync(~0u, least);
#pragma unroll
          for (int i = 0; i < PER_LANE; ++i) {
            if (32 * i + 32 <= TEAMS || load[i] != ~0u) load[i] += (load[i] == least ? cost : 0) - (least & ~255u);
          }
          if (least % 256 == team) {
            if (!published) publish(make_int2(holder, first), job);
            published = false;
          }
        }
      }
    }
  }
  publish_end(shared, at);
  return wrong;
}
