// What the warps of ragged_prefill.cuh share: its sizes, its items and its shared memory.
#pragma once
#include "paged_attention/sm90/ragged_common.cuh"
#include "tma.cuh"

constexpr int WARPGROUPS = 3, TOKENS = 64 / GROUP, ITEM_TOKENS = WARPGROUPS * TOKENS;
constexpr int KEYS = 128, SLOTS = 5, QUERY_SLOTS = 4;
constexpr int STEP = 32;  // the keys by which a product narrows at the diagonal
constexpr int QUERY_BARRIERS = 2 * WARPGROUPS, ITEMS = QUEUED ? 2 : 8;  // an item that is taken early may wait

// Items are aligned to the end of their sequence, so only the cheapest one has `unused` leading tokens.
struct alignas(16) Item {
  int tiles;  // at least 1, or 0 after the last item
  int first_key, position, unused;
  int token, head, sequence;
  int lowest, length;  // the keys that the whole sequence sees
};

struct Shared {
  Tile<KEYS, DIM> tile[SLOTS];
  Tile<64, DIM> query[QUERY_SLOTS];
  Item item[ITEMS];
  Ring<SLOTS> ring;
  Ring<QUERY_BARRIERS> queries;
  Ring<ITEMS> plan;
  Barrier started;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);
