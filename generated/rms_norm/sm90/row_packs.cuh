// Access to rows of WIDTH elements of type ELEMENT in packs of 16 bytes, and to their weight, of type WEIGHT.
#pragma once
#include "prelude.cuh"

constexpr int PACK = 16 / sizeof(ELEMENT);
constexpr int PAIRS = PACK / 2;
constexpr int ROW_PACKS = WIDTH / PACK;
constexpr int PACKS = (ROW_PACKS + BLOCK - 1) / BLOCK;  // per thread

using Values = Pack<ELEMENT, PACK>;
using Weights = Pack<WEIGHT, PACK>;

// Where in the row this thread's k-th pack lies, and whether the row reaches that far.
DEVICE int place(int k) { return k * BLOCK + threadIdx.x; }
DEVICE bool inside(int k) { return (k + 1) * BLOCK <= ROW_PACKS || place(k) < ROW_PACKS; }

// Unless ALIGNED, a row may start at any element.
DEVICE Values load_pack(const ELEMENT* row, int pack) {
  if constexpr (ALIGNED) return reinterpret_cast<const Values*>(row)[pack];
  const unsigned short* halves = reinterpret_cast<const unsigned short*>(row + pack * PACK);
  Values v;
#pragma unroll
  for (int i = 0; i < 4; ++i) v.word[i] = halves[2 * i] | u32(halves[2 * i + 1]) << 16;
  return v;
}

DEVICE void store_pack(ELEMENT* row, int pack, const Values& v) { reinterpret_cast<Values*>(row)[pack] = v; }

DEVICE Weights load_weights(const Weights* weight, int k) {
  return WEIGHTED && inside(k) ? weight[place(k)] : Weights{};
}

DEVICE float2 scale_pair(const Weights& weights, int pair, float offset) {
  if constexpr (!WEIGHTED) return make_float2(1.0f, 1.0f);
  const float2 w = get_pair(weights, pair);
  return make_float2(w.x + offset, w.y + offset);
}
