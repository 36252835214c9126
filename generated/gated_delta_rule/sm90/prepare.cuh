// The delta rule within a chunk, for one value head: what `prepare_chunks` in portable/chunks.py stores.
//
// A block is one warpgroup, and several share an SM, so that one's loads and waits overlap another's arithmetic.
//
// A block is one warpgroup. An elected thread loads q and k by TMA, and all wait for them on `loaded`.
#pragma once
#include "gated_delta_rule/sm90/decays.cuh"
#include "gated_delta_rule/sm90/solve.cuh"

struct PrepareShared {
  Keys q, k;
#if CHANNELS
  Square x, y, z;  // q and k as they read, and beta * k as it is written, with a level's factors
  Decays decays;
  float q_norm[CHUNK], k_norm[CHUNK], written[CHUNK];
#else
  Factors factors;
#endif
  Barrier loaded;
};

#if CHANNELS
DEVICE float inverse_length(Keys& keys, int row) {
  float2 sum = twice(0.0f);
#pragma unroll
  for (int column = 0; column < 128; column += 8) {
    const Pack<T, 8> x = piece<8>(keys[column / 64], row, column % 64);
#pragma unroll
    for (int i = 0; i < 4; ++i) sum = sum + get_pair(x, i) * get_pair(x, i);
  }
  return rsqrtf(sum.x + sum.y + NORM_EPS);
}

// Four channels of a token with a level's factors: q and k as they read, and beta * k as it is written.
struct Decayed {
  Pack<T, 4> x, y, z;

  DEVICE Decayed(PrepareShared& shared, int panel, int token, int channel, Level level) {
    auto sums = [&](int token) { return shared.decays.four(token, channel); };
    const Pack<float, 4> own = sums(token);
    const Pack<float, 4> first = sums(level.read_from(token)), last = sums(level.written_until(token));
    const Pack<T, 4> q = piece<4>(shared.q[panel], token, channel), k = piece<4>(shared.k[panel], token, channel);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float2 since = fast_exp2(get_pair(own, i) - get_pair(first, i));
      const float2 until = fast_exp2(get_pair(last, i) - get_pair(own, i));
      x.word[i] = packed(get_pair(q, i) * twice(shared.q_norm[token]) * since);
      y.word[i] = packed(get_pair(k, i) * twice(shared.k_norm[token]) * since);
      z.word[i] = packed(get_pair(k, i) * twice(shared.written[token]) * until);
    }
  }
};

// The square holds P on and below its diagonal, and the transpose of L above it.
DEVICE void add_level(float (&square)[32], PrepareShared& shared, int panel, Level level) {
#pragma unroll 4
  for (int step = 0; step < 8; ++step) {
    const int token = threadIdx.x / 16 + 8 * step, channel = threadIdx.x % 16 * 4;
    const Decayed found(shared, panel, token, channel, level);
    piece<4>(shared.x, token, channel) = found.x, piece<4>(shared.y, token, channel) = found.y;
    piece<4>(shared.z, token, channel) = found.z;
  }
  fence_shared_for_async(), __syncthreads();
  float below[32], above[32];
  begin_product();
  product<0, 0>(below, shared.x, shared.z, false), product<0, 0>(above, shared.z, shared.y, false);
  end_product(), wait_for_products<0>(below, above);
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    const float term = row_of(i / 2) >= column_of(i / 2) + i % 2 ? below[i] : above[i];
    if (level.has(row_xor_column(i / 2) ^ i % 2)) square[i] += term;
  }
  __syncthreads();
}
#endif

extern "C" __global__ void __launch_bounds__(128, CHANNELS ? 3 : 4)
    prepare(MAP q, MAP k, const GATE* g, const BETA* beta, T* scores, f16* inverses, Factors* all_factors, T* q_read,
            T* k_read, T* k_write, SIZES) {
  static_assert(sizeof(PrepareShared) <= PREPARE_BYTES);
  PrepareShared& shared = *reinterpret_cast<PrepareShared*>(shared_bytes);
  const int head = blockIdx.x % heads, warp = uniform(threadIdx.x / 32);
  const Chunk chunk = Sequences{offsets, count, length}.find(blockIdx.x / heads);
  if (chunk.size <= 0) return;
  if (warp == 0 && elected()) {
    shared.loaded.init(1), fence_shared_for_async();
    shared.loaded.arrive_expecting(2 * sizeof(Keys));
    load_keys(shared.q, q, shared.loaded, chunk, head / group);
    load_keys(shared.k, k, shared.loaded, chunk, head / group);
  }
#if CHANNELS
  const int token = threadIdx.x % CHUNK;
  const i64 start = (chunk.token * heads + head) * dim;
  const BETA own_beta = beta[(chunk.token + min(token, chunk.size - 1)) * heads + head];
  ChannelGates gates;
  gates.load(g + start, heads * dim, chunk.size, 0, dim);
#else
  TokenGates gates;
  if (warp == 0) gates.load(g, beta, chunk, head, heads);
#endif
  __syncthreads(), shared.loaded.wait(0);
  if (offsets && chunk.size < CHUNK) {
    for (int i = 0; i < 2; ++i) clear_rows(shared.q[i], chunk.size), clear_rows(shared.k[i], chunk.size);
    fence_shared_for_async(), __syncthreads();
  }

  Factors& factors = all_factors[blockIdx.x];
  u32 lower[16], words[16];
#if CHANNELS
  const float unit = normalise ? inverse_length(warp < 2 ? shared.q : shared.k, token) : 1.0f;
  if (warp < 2) {
    factors[Q_NORM][token] = unit, shared.q_norm[token] = unit * scale;
  } else {
    const float rate = token < chunk.size ? widened(own_beta) : 0.0f;
    factors[K_NORM][token] = shared.k_norm[token] = unit;
    factors[RATE][token] = rate, shared.written[token] = rate * unit;
  }
  float square[32] = {};
#pragma unroll 1
  for (int panel = 0; panel < 2; ++panel) {
    gates.add_up(shared.decays, chunk.size);
    if (panel == 0) gates.load(g + start, heads * dim, chunk.size, 64, dim);
    __syncthreads();
    if (warp < 2) factors[DECAY + panel][token] = fast_exp2(shared.decays[CHUNK - 1][token]);
    const int channel = threadIdx.x % 16 * 4, rows = 64 * panel + channel < dim ? chunk.size : 0;
#pragma unroll
    for (int step = 0; step < 8; ++step) {
      const int row = threadIdx.x / 16 + 8 * step;
      const Decayed found(shared, panel, row, channel, Level());
      const i64 at = start + u32(row * heads * dim + 64 * panel + channel);
      store_if(row < rows, q_read + at, found.x), store_if(row < rows, k_read + at, found.y);
      store_if(row < rows, k_write + at, found.z);
    }
    const int last_size = uniform(shared.decays.last_size());
#pragma unroll 1
    for (Level level; !level.is_last();) level = level.next(last_size), add_level(square, shared, panel, level);
  }
#pragma unroll
  for (int word = 0; word < 16; ++word) {
    const int above = column_of(word) - row_of(word);
    lower[word] = lower_part(pair_of(square, word), word, 0);
    words[word] = rounded<f16>(above > 0 ? -square[2 * word] : 0.0f, above >= 0 ? -square[2 * word + 1] : 0.0f);
  }
  store_transposed(shared.q[1], words), __syncthreads();
#else
  find_pairs<true>(lower, words, shared.factors, shared.q, shared.k, gates, chunk.size, normalise, scale);
  store_tile(shared.q[1], 0, words);
#endif

  store_tile(shared.q[0], 0, lower), invert(words, shared.q[1]), store_transposed(shared.q[1], words), __syncthreads();
  copy_out(scores + i64(blockIdx.x) * 4096, 64, shared.q[0]);
  copy_out(inverses + i64(blockIdx.x) * 4096, 64, shared.q[1]);
#if !CHANNELS
  copy_factors(factors, shared.factors);
#endif
}
