// What the delta rule's Hopper kernels share. triton_lib/delta_chunks.py gives the terms and the layout of scratch.
//
// Macros: T, GATE, BETA, STATE and OFFSET are the types of q, g, beta, initial_state and cu_seqlens. CHANNELS is for a
// decay per channel. PREPARE_BYTES and ALL_BYTES are the shared memory of `prepare` and of the other kernels.
#pragma once
#include "delta_tiles.cuh"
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

// As in triton_lib/sequences.py. The whole warp must call its functions.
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

// With a decay per channel, exp(G_i - G_j) is split at the middle of a block that holds both tokens, into one factor
// for the token that reads and one for that which is written. One level takes all pairs within the largest blocks
// whose factors T can hold. Each larger one takes the pairs across its middle, for which no factor exceeds one.
constexpr float LARGEST_EXPONENT = IS_BF16<T> ? 64.0f : 2.0f;

struct Level {
  int size, half;  // of its blocks; half is 0 in the first level

  DEVICE bool exists() const { return size <= CHUNK; }
  DEVICE void advance() { half = size, size *= 2; }
  DEVICE bool has(u32 row_xor_column) const { return row_xor_column - half < u32(size - half); }
  DEVICE int middle(int token) const { return (token & -size) + (size - 1) / 2; }

  // A factor that no pair uses must only be finite.
  DEVICE bool reads(int token) const { return !(~token & half); }
  DEVICE bool is_written(int token) const { return !(token & half); }
};

// The running sums G of 64 channels, less that of the chunk's middle. They start at the token -1.
struct alignas(16) Decays {
  float rows[1 + CHUNK][68];  // padded, so that a transposed fragment meets every bank once
  int sizes[4];               // of the first level, as each warp would have it

  DEVICE float* operator[](int token) { return rows[1 + token]; }
  DEVICE int first_size() const { return min(min(sizes[0], sizes[1]), min(sizes[2], sizes[3])); }
};

// How many of the lengths 1, 2, ... N there are whose every aligned run of log decays fits in a factor.
template <int N>
DEVICE int fitting_lengths(const float (&runs)[N]) {
  float longest = 0.0f;
#pragma unroll
  for (int i = 0; i < N; ++i) longest = fmaxf(longest, fabsf(runs[i]));
  int count = longest <= LARGEST_EXPONENT;
  if constexpr (N > 1) {
    float doubled[N / 2];
#pragma unroll
    for (int i = 0; i < N / 2; ++i) doubled[i] = fabsf(runs[2 * i]) + fabsf(runs[2 * i + 1]);
    count += fitting_lengths(doubled);
  }
  return count;
}

// A thread of a warpgroup takes one of 64 channels, and half of the chunk's tokens from the middle outwards.
struct HalfColumn {
  const int channel = threadIdx.x % 64, later = uniform(threadIdx.x / 64 % 2), direction = 2 * later - 1;

  DEVICE int token(int step) const { return 31 + later + direction * step; }

  // `g` is the chunk's first token of one head. Past its `size` and past `dim`, the last element is read again.
  DEVICE void load(GATE (&gates)[32], const GATE* g, u32 stride, int size, int first, int dim) const {
    g += min(first + channel, dim - 1);
#pragma unroll
    for (int step = 0; step < 32; ++step) gates[step] = g[min(token(step), size - 1) * stride];
  }

  DEVICE void add_up(Decays& decays, const GATE (&gates)[32], int tokens) const {
    float spans[32], sum = 0.0f;
    if (later) decays[31][channel] = 0.0f;
#pragma unroll
    for (int step = 0; step < 32; ++step) {
      spans[step] = token(step) < tokens ? log2_decay(widened(gates[step])) : 0.0f;
      decays[token(step) + later - 1][channel] = sum += direction * spans[step];
    }
    int size = 1 << fitting_lengths(spans);
    size = __reduce_min_sync(~0u, size);
    if (threadIdx.x % 32 == 0) decays.sizes[threadIdx.x / 32 % 4] = size;
  }
};
