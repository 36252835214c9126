// What the delta rule's Hopper kernels share. portable/chunks.py gives the terms and the layout of scratch.
//
// Macros: T, GATE, BETA, STATE and OFFSET are the types of q, g, beta, initial_state and cu_seqlens. CHANNELS is for a
// decay per channel. PREPARE_BYTES and ALL_BYTES are the shared memory of `prepare` and of the other kernels.
#pragma once
#include "gated_delta_rule/sm90/tiles.cuh"
#include "reduce.cuh"
#include "tma.cuh"

constexpr int CHUNK = 64;
constexpr float LEAST_G = -40.0f, NORM_EPS = 1e-6f;
// Here Q_NORM is without the scale. A decay per channel has no TOTAL, Q_READ, K_READ or K_WRITE.
enum Factor { DECAY, Q_NORM = 2, K_NORM, TOTAL, Q_READ, K_READ, K_WRITE, RATE, FACTORS };

typedef float Factors[FACTORS][CHUNK];
typedef Square Keys[2];  // a chunk of q or k, or 64 value channels of a transposed state

// Every kernel's parameters start with the maps of q and k, and end in SIZES.
#define MAP const __grid_constant__ TensorMap
#define SIZES \
  const OFFSET *offsets, int count, int length, int heads, int group, int dim, int value_dim, int normalise, float scale

struct Chunk {
  int row, first, size;  // its row of the batch, its place in that, and the tokens left in its sequence
  i64 token;             // among all B * S

  DEVICE Chunk from(int place) const { return {row, first + place, size - place, token + place}; }
};

// As in _shared/recurrent/sequences.py. The whole warp must call its functions.
struct Sequences {
  const OFFSET* offsets;
  int count, length;

  DEVICE int offset(int index) const { return uniform(min(max(i64(offsets[index]), i64(0)), i64(length))); }

  DEVICE int slots_per_row() const { return (length + CHUNK - 1) / CHUNK; }

  // A sequence's first chunk, and its slot.
  DEVICE Chunk whole(int sequence, int& slot) const {
    if (!offsets) return slot = sequence * slots_per_row(), Chunk{sequence, 0, length, i64(sequence) * length};
    const int first = offset(sequence);
    return slot = first / CHUNK + sequence, Chunk{0, first, max(offset(sequence + 1) - first, 0), first};
  }

  // An unused slot has no tokens.
  DEVICE Chunk find(int slot) const {
    int sequence = offsets ? 0 : slot / slots_per_row(), first;
    for (int beyond = offsets ? count : 0; beyond - sequence > 1;) {
      const int middle = (sequence + beyond) / 2;
      if (offset(middle) / CHUNK + middle <= slot) sequence = middle;
      else beyond = middle;
    }
    const Chunk all = whole(sequence, first);
    return all.from(slot < first ? all.size : (slot - first) * CHUNK);
  }
};

// TMA does not know where a document ends, and what follows may be NaN, so the caller clears those rows.
DEVICE void load_keys(Keys& to, const TensorMap& map, Barrier& done, const Chunk& chunk, int head) {
  for (int panel = 0; panel < 2; ++panel) load_box(&to[panel], map, done, 64 * panel, chunk.first, head, chunk.row);
}

// NaN stays NaN.
DEVICE float log2_decay(float g) { return (g < LEAST_G ? LEAST_G : g) * LOG2E; }

// The running sum over a warp whose lanes each hold two adjacent tokens.
DEVICE float2 running_sum(float2 pair) {
  const int lane = threadIdx.x % 32;
  float sum = pair.x + pair.y;
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const float earlier = __shfl_up_sync(~0u, sum, step);
    sum += lane >= step ? earlier : 0.0f;
  }
  const float before = __shfl_up_sync(~0u, sum, 1);
  return make_float2(pair.x + (lane ? before : 0.0f), sum);
}
