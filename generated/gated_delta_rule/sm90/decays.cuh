// The delta rule's decay per channel: the running sums G, and the levels at which pairs of tokens are multiplied.
//
// exp(G_i - G_j) is split at the middle of a block that holds both tokens, into one factor for the token that reads and
// one for that which is written. Each level halves the blocks and takes the pairs across their middles, for which no
// factor exceeds one. The last takes all pairs within the largest blocks whose factors T can hold.
#pragma once
#include "gated_delta_rule/sm90/common.cuh"

constexpr float LARGEST_EXPONENT = IS_BF16<T> ? 64.0f : 2.0f;

// The default is the level of the states, which lie before and after the chunk.
struct Level {
  int size, half;  // of its blocks; half is 0 in the last level
  int mask, read_offset, write_offset;

  DEVICE Level(int size = 2 * CHUNK, bool last = false) : size(size), half(last ? 0 : size >> 1) {
    mask = last ? -size : -half, write_offset = (size >> 1) - 1 + (size == 1), read_offset = last ? write_offset : -1;
  }

  DEVICE bool is_last() const { return half == 0; }
  DEVICE Level next(int last_size) const { return Level(half, half == last_size); }
  DEVICE bool has(u32 row_xor_column) const { return row_xor_column - half < u32(size - half); }

  // The tokens at which a token's two factors end. They are defined even where no pair uses them.
  DEVICE int read_from(int token) const { return (token & mask) + read_offset; }
  DEVICE int written_until(int token) const { return (token & mask) + write_offset; }
};

// G for 64 channels, from the token -1 on.
struct alignas(16) Decays {
  float rows[1 + CHUNK][68];  // padded, so that a transposed fragment meets every bank once
  int sizes[4];               // of the last level, as each warp would have it

  DEVICE float* operator[](int token) { return rows[1 + token]; }
  DEVICE Pack<float, 4>& four(int token, int channel) {
    return *reinterpret_cast<Pack<float, 4>*>(rows[1 + token] + channel);
  }
  DEVICE int last_size() const { return min(min(sizes[0], sizes[1]), min(sizes[2], sizes[3])); }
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

template <typename Element>
DEVICE float element_of(const Pack<Element, 4>& four, int index) {
  return index % 2 ? get_pair(four, index / 2).y : get_pair(four, index / 2).x;
}

// A thread's 4 channels of 8 tokens of g. Each warp of a warpgroup has 16 channels, as in a transposed fragment.
struct ChannelGates {
  Pack<GATE, 4> raw[8];
  u32 live;  // a bit for each that has a gradient

  DEVICE static int channel() { return warp_in_group() * 16 + threadIdx.x % 4 * 4; }
  DEVICE static int token(int step) { return threadIdx.x % 32 / 4 * 8 + step; }

  // The sum over the lanes that have the same channels of earlier tokens.
  DEVICE static float sum_before(float sum) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int step = 4; step < 32; step *= 2) {
      const float earlier = __shfl_up_sync(~0u, sum, step);
      if (lane >= step) sum += earlier;
    }
    sum = __shfl_up_sync(~0u, sum, 4);
    return lane < 4 ? 0.0f : sum;
  }

  // `g` is the chunk's first token of one head. Past its `size` and past `dim`, the last elements are read again.
  DEVICE void load(const GATE* g, u32 stride, int size, int first, int dim) {
    g += min(first + channel(), dim - 4);
#pragma unroll
    for (int step = 0; step < 8; ++step)
      raw[step] = *reinterpret_cast<const Pack<GATE, 4>*>(g + min(token(step), size - 1) * stride);
  }

  DEVICE void add_up(Decays& decays, int size) {
    float spans[4][8], sums[4], of_8 = 0.0f, of_16 = 0.0f, of_32 = 0.0f;
    live = ~0u;
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      float sum = 0.0f, run = 0.0f;
#pragma unroll
      for (int step = 0; step < 8; ++step) {
        const float g = element_of(raw[step], c);
        if (g < LEAST_G) live ^= 1u << 8 * c + step;
        spans[c][step] = (g < LEAST_G ? LEAST_G : g) * (token(step) < size ? LOG2E : 0.0f);
        sum += spans[c][step], run += fabsf(spans[c][step]);
      }
      sums[c] = sum_before(sum), of_8 = fmaxf(of_8, run);
      of_16 = fmaxf(of_16, run += __shfl_xor_sync(~0u, run, 4));
      of_32 = fmaxf(of_32, run + __shfl_xor_sync(~0u, run, 8));
    }
#pragma unroll
    for (int step = 0; step < 8; ++step) {
      Pack<float, 4> four;
      for (int c = 0; c < 4; ++c) four.word[c] = __float_as_uint(sums[c] += spans[c][step]);
      decays.four(token(step), channel()) = four;
    }
    int count = 4 + (of_16 <= LARGEST_EXPONENT) + (of_32 <= LARGEST_EXPONENT);
    if (__any_sync(~0u, of_8 > LARGEST_EXPONENT)) {
      count = 4;
#pragma unroll
      for (int c = 0; c < 4; ++c) count = min(count, fitting_lengths(spans[c]));
    }
    count = __reduce_min_sync(~0u, count);
    if (threadIdx.x % 32 < 4) decays.four(-1, channel()) = {};
    if (threadIdx.x % 32 == 0) decays.sizes[warp_in_group()] = 1 << count;
    __syncwarp();
  }

  // `terms` has the gradient of the chunk's first g at the token -1, and then that of each G.
  DEVICE void store_gradients(GATE* to, u32 stride, int size, Decays& terms) const {
    Pack<float, 4> held[8];
    float grads[4];
#pragma unroll
    for (int step = 0; step < 8; ++step) held[step] = terms.four(token(step), channel());
    const Pack<float, 4> first = terms.four(-1, channel());
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      float sum = element_of(held[0], c);
#pragma unroll
      for (int step = 1; step < 8; ++step) sum += element_of(held[step], c);
      grads[c] = element_of(first, c) - sum_before(sum);
    }
#pragma unroll
    for (int step = 0; step < 8; ++step) {
      auto grad = [&](int c) { return live & 1u << 8 * c + step ? grads[c] : 0.0f; };
      Pack<GATE, 4> four;
      set_pair(four, 0, grad(0), grad(1)), set_pair(four, 1, grad(2), grad(3));
      store_if(token(step) < size, to + (token(step) * stride + channel()), four);
      for (int c = 0; c < 4; ++c) grads[c] -= element_of(held[step], c);
    }
  }
};
