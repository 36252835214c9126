// The gradients of q, k, g and beta in a chunk, from its first state, its errors, and the gradients of the output, of v
// and of its last state.
//
// Each of a block's two warpgroups takes 64 key channels. Its results are transposed, with a token to a column, so that
// q and k with their decays are left operands in registers. A key has two gradients: where it reads, and where beta * k
// is written. That of g is a running sum of terms that cancel, so both signs of each are made from the same roundings.
//
// Blocks are persistent. A chunk's value channels load during the arithmetic of the chunk before it.
#pragma once
#include "delta_solve.cuh"

// Of 64 value channels.
struct ValueStage {
  Square incoming[2], errors;  // the gradients of the output and of v
  Keys state, grad_state;
};

// Sums over the key channels, for each token.
enum Sum { ALONG_Q, ALONG_K, TO_RATE, TO_TOTAL, SUMS };

struct GradientShared {
  ValueStage stages[2];
  Keys q, k;
  Square pairs[2], spare[2];  // the gradients of the raw q k^T and k k^T, as one level takes them and whole
#if CHANNELS
  Decays decays[2];
#endif
  alignas(16) Factors factors;
  float own[CHUNK];  // the diagonal of the first, which the squares leave out
  float2 sums[SUMS][8][32];
  float to_first[8];
  Barrier values_loaded[2], keys_loaded;
};

// A block takes the value heads that share q and k one after another.
struct Task {
  int key, member;  // `key` counts slots x key heads
  int key_head, head, index;
  Chunk chunk;
};

// A thread's part of a sum over each column of a warp's fragment.
struct ColumnSum {
  float parts[16];

  DEVICE void add(int word, float2 a, float2 b) {
    float* part = parts + word / 2 * 2;
    part[0] = word % 2 ? fmaf(a.x, b.x, part[0]) : a.x * b.x, part[1] = word % 2 ? fmaf(a.y, b.y, part[1]) : a.y * b.y;
  }

  // Each lane gets two adjacent columns.
  DEVICE float2 total() {
    halve<8>(), halve<4>(), halve<2>();
    return pair_of(parts, 0);
  }

  template <int KEPT>
  DEVICE void halve() {
    const bool upper = threadIdx.x & 2 * KEPT;
#pragma unroll
    for (int i = 0; i < KEPT; ++i) {
      const float low = parts[i], high = parts[i + KEPT];
      parts[i] = (upper ? high : low) + __shfl_xor_sync(~0u, upper ? low : high, 2 * KEPT);
    }
  }
};

DEVICE void set_values(float* values, int word, float2 pair) { values[2 * word] = pair.x, values[2 * word + 1] = pair.y; }
DEVICE void add_product(float* values, int word, float2 a, float2 b) {
  set_values(values, word, pair_of(values, word) + a * b);
}
DEVICE float add_dot(float sum, float2 a, float2 b) { return fmaf(a.y, b.y, fmaf(a.x, b.x, sum)); }

// Each lane of a warp has two adjacent tokens.
template <typename Element>
DEVICE void put_tokens(Element* to, int stride, int size, float2 pair) {
  const int token = threadIdx.x % 32 * 2;
  if (token < size) put(to + token * stride, pair.x);
  if (token + 1 < size) put(to + (token + 1) * stride, pair.y);
  __syncwarp();
}

// One chunk of one value head. `to_q` and `to_k` are for the raw q and k, before the part along each is taken out.
struct ChunkGradients {
  GradientShared& shared;
  const int panel;
  const float scale;
  float to_q[32], to_k[32], to_written[32], to_pairs[32];
  float to_first[2] = {}, to_decay[2] = {};  // of the chunk's first g and of its whole decay, for this thread's rows
  float2 to_rate = {};

  DEVICE ChunkGradients(GradientShared& shared, int panel, float scale) : shared(shared), panel(panel), scale(scale) {}

  DEVICE float2 factor(Factor which, int word) const { return for_columns(shared.factors[which], word); }
  DEVICE float2 written(int word) const { return factor(RATE, word) * factor(K_NORM, word); }
  DEVICE float2 of_lane(Factor which) const { return pair_of(shared.factors[which], threadIdx.x % 32); }
  DEVICE void publish(Sum which, float2 sum) { shared.sums[which][threadIdx.x / 32][threadIdx.x % 32] = sum; }

  DEVICE void add_values(const ValueStage& stage, bool add) {
    begin_product();
    product<0, 1>(to_pairs, stage.incoming[panel], stage.errors, add);
    product<1, 0>(to_q, stage.state[panel], stage.incoming[0], add);
    product<1, 0>(to_k, stage.state[panel], stage.incoming[1], add);
    product<1, 1>(to_written, stage.grad_state[panel], stage.errors, add);
    end_product();
    u32 state[16], grad[16];
    load_transposed(state, stage.state[panel]), load_transposed(grad, stage.grad_state[panel]);
#pragma unroll
    for (int word = 0; word < 16; ++word)
      to_decay[word % 2] = add_dot(to_decay[word % 2], unpacked(state[word]), unpacked(grad[word]));
    wait_for_products<0>(to_pairs, to_q, to_k, to_written);
  }

  DEVICE void store_pairs() {
    const float* norms = shared.factors[panel ? K_NORM : Q_NORM];
    const float sign = panel ? -1.0f : scale, by[2] = {norms[row_of(0)] * sign, norms[row_of(1)] * sign};
    scale_rows(to_pairs, by);
    u32 words[16];
    float own[2] = {};
#pragma unroll
    for (int word = 0; word < 16; ++word) {
      float2 pair = pair_of(to_pairs, word);
      if (word % 4 % 3 == 0 && word / 4 == warp_in_group()) own[word % 2] = threadIdx.x & 4 ? pair.y : pair.x;
      if (!CHANNELS) pair = pair * fast_exp2(twice(shared.factors[TOTAL][row_of(word)]) - factor(TOTAL, word));
      words[word] = lower_part(pair, word, 1);
    }
    if (panel == 0 && threadIdx.x % 4 == threadIdx.x % 32 / 8)
      shared.own[row_of(0)] = own[0], shared.own[row_of(1)] = own[1];
    __syncwarp();
    store_tile(CHANNELS ? shared.spare[panel] : shared.pairs[panel], 0, words);
  }

  // by_written (+)= pairs[0]^T x + pairs[1]^T y
  DEVICE void multiply_readers(float (&by_written)[32], const u32 (&x)[16], const u32 (&y)[16], bool add) {
    product<1>(by_written, x, shared.pairs[0], add), product<1>(by_written, y, shared.pairs[1], true);
  }

  DEVICE void multiply_written(float (&by_q)[32], float (&by_k)[32], const u32 (&z)[16], bool add) {
    product<0>(by_q, z, shared.pairs[0], add), product<0>(by_k, z, shared.pairs[1], add);
  }

  // Passes on a gradient of beta * k.
  DEVICE void pass_on(ColumnSum& rates, int word, float2 key, float2 grad) {
    rates.add(word, key, grad), add_product(to_k, word, written(word), grad);
  }

#if CHANNELS
  float to_total[32];

  DEVICE float total_at(int token, int word) const { return shared.decays[panel][token][row_of(word)]; }
  DEVICE float2 totals(int word) const {
    return make_float2(total_at(column_of(word), word), total_at(column_of(word) + 1, word));
  }

  DEVICE void through_states() {
    u32 q[16], k[16];
    ColumnSum rates;
    load_transposed(q, shared.q[panel]), load_transposed(k, shared.k[panel]);
#pragma unroll
    for (int h = 0; h < 2; ++h) to_first[h] = to_decay[h] * fast_exp2(total_at(CHUNK - 1, h) - total_at(-1, h));
#pragma unroll
    for (int word = 0; word < 16; ++word) {
      const float2 x = unpacked(q[word]), y = unpacked(k[word]), own = for_columns(shared.own, word);
      const float2 since = fast_exp2(totals(word) - twice(total_at(-1, word)));
      const float2 carried = pair_of(to_written, word) * fast_exp2(twice(total_at(CHUNK - 1, word)) - totals(word));
      scale_pair(to_q, word, since * (factor(Q_NORM, word) * twice(scale)));
      scale_pair(to_k, word, since * (twice(-1.0f) * factor(K_NORM, word)));
      const float2 read = x * pair_of(to_q, word) + y * pair_of(to_k, word), z = y * written(word);
      to_first[word % 2] += read.x + read.y;
      set_values(to_total, word, read - z * carried);
      add_product(to_q, word, own, z), pass_on(rates, word, y, carried + own * x);
    }
    to_rate = rates.total();
  }

  // A level's factors for tokens that read, or that are written. Levels start with blocks of two tokens or more.
  template <bool READS>
  DEVICE float2 level_factors(Level level, int word) const {
    const int token = column_of(word);
    const float2 middle = twice(total_at(level.middle(token), word));
    const float2 span = READS ? totals(word) - middle : middle - totals(word);
    auto used = [&](int token) { return READS ? level.reads(token) : level.is_written(token); };
    return fast_exp2(make_float2(used(token) ? span.x : 0.0f, used(token + 1) ? span.y : 0.0f));
  }

  DEVICE void add_level(Level level) {
    u32 x[16], y[16], z[16];
#pragma unroll
    for (int i = 0; i < 4; ++i) load_block<false>(z + 4 * i, shared.spare[panel], warp_in_group(), i);
#pragma unroll
    for (int word = 0; word < 16; ++word)
      z[word] &= (level.has(row_xor_column(word)) ? 0xffff : 0) | (level.has(row_xor_column(word) ^ 1) ? ~0xffff : 0);
    store_tile(shared.pairs[panel], 0, z), fence_shared_for_async();
    load_transposed(x, shared.q[panel]), load_transposed(y, shared.k[panel]);
#pragma unroll
    for (int word = 0; word < 16; ++word) {
      const float2 since = level_factors<true>(level, word), key = unpacked(y[word]);
      x[word] = packed(unpacked(x[word]) * since), y[word] = packed(key * since);
      z[word] = packed(key * written(word) * level_factors<false>(level, word));
    }
    pin(x), pin(y), pin(z), __syncthreads();
    {
      float by_written[32];
      u32 k[16];
      ColumnSum rates;
      begin_product(), multiply_readers(by_written, x, y, false), end_product();
      load_transposed(k, shared.k[panel]), wait_for_products<0>(by_written, x, y);
#pragma unroll
      for (int word = 0; word < 16; ++word) {
        set_values(to_total, word, pair_of(to_total, word) - unpacked(z[word]) * pair_of(by_written, word));
        pass_on(rates, word, unpacked(k[word]), pair_of(by_written, word) * level_factors<false>(level, word));
      }
      to_rate = to_rate + rates.total();
    }
    float by_q[32], by_k[32];
    pin(to_total), pin(to_k), pin(z), begin_product(), multiply_written(by_q, by_k, z, false), end_product();
    wait_for_products<0>(by_q, by_k, z);
#pragma unroll
    for (int word = 0; word < 16; ++word) {
      const float2 since = level_factors<true>(level, word);
      add_product(to_total, word, unpacked(x[word]), pair_of(by_q, word));
      add_product(to_total, word, unpacked(y[word]), pair_of(by_k, word));
      add_product(to_q, word, since, pair_of(by_q, word)), add_product(to_k, word, since, pair_of(by_k, word));
    }
    __syncthreads();
  }

  // The gradients of G take its place, and that of the g after the middle takes the place of the token -1.
  DEVICE void find() {
    through_states();
    const int size = uniform(min(shared.decays[0].first_size(), shared.decays[1].first_size()));
#pragma unroll 1
    for (Level level = {max(size, 2), size == 1}; level.exists(); level.advance()) add_level(level);
    Decays& decays = shared.decays[panel];
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      decays[column_of(i / 2) + i % 2][row_of(i / 2)] = to_total[i];
      if (i < 16) to_first[i / 2 % 2] -= to_total[i];
    }
    const float middles[2] = {lane_sum<4>(to_first[0]), lane_sum<4>(to_first[1])};
    if (threadIdx.x % 4 == 0) decays[-1][row_of(0)] = middles[0], decays[-1][row_of(1)] = middles[1];
    __syncwarp();
  }
#else
  DEVICE void find() {
    u32 q[16], k[16], z[16];
    load_transposed(q, shared.q[panel]), load_transposed(k, shared.k[panel]);
    const float2 last = twice(shared.factors[TOTAL][CHUNK - 1]);
#pragma unroll
    for (int word = 0; word < 16; ++word) {
      scale_pair(to_q, word, factor(Q_READ, word)), scale_pair(to_k, word, twice(-1.0f) * factor(K_READ, word));
      scale_pair(to_written, word, fast_exp2(last - factor(TOTAL, word)));
      to_first[0] = add_dot(to_first[0], unpacked(q[word]), pair_of(to_q, word));
      to_first[1] = add_dot(to_first[1], unpacked(k[word]), pair_of(to_k, word));
      z[word] = packed(unpacked(k[word]) * written(word));
    }
    pin(q), pin(k), pin(z), pin(to_q), pin(to_k), pin(to_written), pin(to_first), begin_product();
    multiply_written(to_q, to_k, z, true), multiply_readers(to_written, q, k, true), end_product();
    const float first = to_first[0] + to_first[1] + (to_decay[0] + to_decay[1]) * shared.factors[DECAY][0];
    const float of_warp = lane_sum<32>(first);
    wait_for_products<0>(to_q, to_k, to_written, q, k, z);
    if (threadIdx.x % 32 == 0) shared.to_first[threadIdx.x / 32] = of_warp;
    __syncwarp();
    ColumnSum totals, rates;
#pragma unroll
    for (int word = 0; word < 16; ++word) {
      const float2 x = unpacked(q[word]), y = unpacked(k[word]), own = for_columns(shared.own, word);
      const float2 read = x * pair_of(to_q, word) + y * pair_of(to_k, word);
      totals.add(word, read - unpacked(z[word]) * pair_of(to_written, word), twice(1.0f));
      add_product(to_q, word, own, unpacked(z[word])), pass_on(rates, word, y, pair_of(to_written, word) + own * x);
    }
    publish(TO_TOTAL, totals.total()), to_rate = rates.total();
  }
#endif

  // Sums over the value heads that share q and k wait in the block's own part of global memory.
  DEVICE void share_heads(Pack<float, 4>* held, int member, int group) {
    held += blockIdx.x * 16 * 256 + threadIdx.x;
    if (member > 0) {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const Pack<float, 4> four = held[256 * i];
        for (int j = 0; j < 2; ++j) add_product(i < 8 ? to_q : to_k, i % 8 * 2 + j, get_pair(four, j), twice(1.0f));
      }
    }
    if (member + 1 < group) {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const float* values = (i < 8 ? to_q : to_k) + i % 8 * 4;
        Pack<float, 4> four;
        set_pair(four, 0, values[0], values[1]), set_pair(four, 1, values[2], values[3]), held[256 * i] = four;
      }
    }
  }

  DEVICE void publish_along(Sum which, Factor norm, const u32 (&raw)[16], const float (&grad)[32]) {
    ColumnSum along;
#pragma unroll
    for (int word = 0; word < 16; ++word) along.add(word, unpacked(raw[word]), pair_of(grad, word));
    publish(which, along.total() * of_lane(norm) * of_lane(norm));
  }

  // Over all eight warps, for a lane's two tokens.
  DEVICE float2 published(Sum which) const {
    float2 sum = shared.sums[which][0][threadIdx.x % 32];
#pragma unroll
    for (int warp = 1; warp < 8; ++warp) sum = sum + shared.sums[which][warp][threadIdx.x % 32];
    return sum;
  }

  DEVICE void store_across(Square& tile, Sum which, u32 (&raw)[16], const float (&grad)[32], bool normalise) const {
    const float2 along = normalise ? published(which) : twice(0.0f);
#pragma unroll
    for (int word = 0; word < 16; word += 2) {
      const int lane = column_of(word) / 2;
      const float2 by = make_float2(__shfl_sync(~0u, along.x, lane), __shfl_sync(~0u, along.y, lane));
      for (int i = word; i < word + 2; ++i) raw[i] = packed(pair_of(grad, i) - by * unpacked(raw[i]));
    }
    store_transposed(tile, raw);
  }
};

// Unless `fed`, grad_output counts as zeros. The states, the errors and the states' gradients are 2-D maps.
extern "C" __global__ void __launch_bounds__(256, 1)
    gradients(MAP q, MAP k, MAP grad_output, MAP grad_v, MAP states, MAP errors, MAP grad_states, const GATE* g,
              const Factors* factors, Pack<float, 4>* held, T* grad_q, T* grad_k, GATE* grad_g, BETA* grad_beta,
              int slots, int fed, SIZES) {
  static_assert(sizeof(GradientShared) <= ALL_BYTES);
  GradientShared& shared = *reinterpret_cast<GradientShared*>(shared_bytes);
  const int warp = uniform(threadIdx.x / 32), panel = warp / 4, key_heads = heads / group, keys = slots * key_heads;
  const int blocks = (value_dim + 63) / 64;

  auto first_from = [&](int key) {
    Task task = {key};
    for (; task.key < keys; task.key += gridDim.x) {
      const int slot = task.key / key_heads;
      task.key_head = task.key - slot * key_heads, task.head = task.key_head * group, task.index = task.key * group;
      task.chunk = Sequences{offsets, count, length}.find(slot);
      if (task.chunk.size > 0) break;
    }
    return task;
  };
  auto load_values = [&](const Task& task, int block) {
    ValueStage& stage = shared.stages[block % 2];
    Barrier& done = shared.values_loaded[block % 2];
    const int row = 64 * (task.index * blocks + block);
    done.arrive_expecting(sizeof(ValueStage));
    load_box(&stage.incoming[0], grad_output, done, 64 * block, fed ? task.chunk.first : -CHUNK, task.head, task.chunk.row);
    load_box(&stage.incoming[1], grad_v, done, 64 * block, task.chunk.first, task.head, task.chunk.row);
    load_box(&stage.errors, errors, done, 0, row);
    for (int i = 0; i < 2; ++i)
      load_box(&stage.state[i], states, done, 64 * i, row), load_box(&stage.grad_state[i], grad_states, done, 64 * i, row);
  };
  auto start_values = [&](const Task& task) {
    if (warp < min(blocks, 2) && task.key < keys && elected()) load_values(task, warp);
    __syncwarp();
  };
  auto start_keys = [&](const Task& task) {
    if (warp == 2 && task.key < keys && elected()) {
      shared.keys_loaded.arrive_expecting(2 * sizeof(Keys) + sizeof(Factors));
      load_run(shared.factors, factors + task.index, sizeof(Factors), shared.keys_loaded);
      load_keys(shared.q, q, shared.keys_loaded, task.chunk, task.key_head);
      load_keys(shared.k, k, shared.keys_loaded, task.chunk, task.key_head);
    }
    __syncwarp();
  };
  auto prefetch = [&](const Task& task) {
    if (!PREFETCH || task.key >= keys) return;
    if (warp == 3 && elected()) {
      for (int i = 0; i < 4; ++i) prefetch_box(i < 2 ? q : k, i % 2 * 64, task.chunk.first, task.key_head, task.chunk.row);
    }
    __syncwarp();
    if (CHANNELS) {
      const i64 token = task.chunk.token + min(int(threadIdx.x / 4), task.chunk.size - 1);
      const GATE* line = g + (token * heads + task.head) * dim + min(int(threadIdx.x % 4 * 32), dim - 1);
      asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
    }
  };

  if (threadIdx.x == 0) {
    shared.values_loaded[0].init(1), shared.values_loaded[1].init(1), shared.keys_loaded.init(1);
    fence_shared_for_async();
  }
  __syncthreads();
  Task task = first_from(blockIdx.x);
  start_values(task), start_keys(task);
  for (u32 parities = 0; task.key < keys; parities ^= 4) {  // a bit for each barrier
    const Chunk chunk = task.chunk;
    const bool ragged = offsets && chunk.size < CHUNK;
    const i64 token_head = chunk.token * heads + task.head;
    ChunkGradients found(shared, panel, scale);
#if CHANNELS
    const HalfColumn column;
    GATE gates[32];
    column.load(gates, g + token_head * dim, heads * dim, chunk.size, 64 * panel, dim);
#else
    const int token = threadIdx.x % 32 * 2;
    GATE gates[2];
    for (int i = 0; i < 2 && warp == 7; ++i) gates[i] = g[token_head + min(token + i, chunk.size - 1) * heads];
#endif

#pragma unroll 1
    for (int block = 0; block < blocks; ++block) {
      ValueStage& stage = shared.stages[block % 2];
      shared.values_loaded[block % 2].wait(parities >> block % 2 & 1), parities ^= 1 << block % 2;
      if (ragged) clear_rows(stage.incoming[panel], chunk.size), fence_shared_for_async(), __syncthreads();
      found.add_values(stage, block > 0);
      if (block + 2 < blocks) {
        __syncthreads();
        if (warp == 0 && elected()) load_values(task, block + 2);
        __syncwarp();
      }
    }
    Task next = task;
    ++next.head, ++next.index;
    if (++next.member == group) next = first_from(task.key + gridDim.x);
    __syncthreads(), start_values(next), prefetch(next);

#if CHANNELS
    u32 live = 0;  // a bit for each of this thread's g that has a gradient
#pragma unroll
    for (int step = 0; step < 32; ++step) live |= u32(!(widened(gates[step]) < LEAST_G)) << step;
    column.add_up(shared.decays[panel], gates, chunk.size);
#endif
    shared.keys_loaded.wait(parities >> 2);
    if (ragged) clear_rows(shared.q[panel], chunk.size), clear_rows(shared.k[panel], chunk.size);
    found.store_pairs(), fence_shared_for_async(), __syncthreads();
    found.find(), found.publish(TO_RATE, found.to_rate * found.of_lane(K_NORM));
    found.share_heads(held, task.member, group);

    const bool last = task.member + 1 == group;
    u32 raw_q[16], raw_k[16];
    load_transposed(raw_q, shared.q[panel]), load_transposed(raw_k, shared.k[panel]);
    if (last && normalise) {
      found.publish_along(ALONG_Q, Q_NORM, raw_q, found.to_q);
      found.publish_along(ALONG_K, K_NORM, raw_k, found.to_k);
    }
    __syncthreads(), start_keys(next);
    if (last) {
      found.store_across(shared.pairs[panel], ALONG_Q, raw_q, found.to_q, normalise);
      found.store_across(shared.spare[panel], ALONG_K, raw_k, found.to_k, normalise);
      sync_group();
      const i64 start = (chunk.token * key_heads + task.key_head) * dim + 64 * panel;
      copy_out(grad_q + start, key_heads * dim, shared.pairs[panel], chunk.size, dim - 64 * panel);
      copy_out(grad_k + start, key_heads * dim, shared.spare[panel], chunk.size, dim - 64 * panel);
    }

    if (warp == 6) put_tokens(grad_beta + token_head, heads, chunk.size, found.published(TO_RATE));
#if CHANNELS
    Decays& to_totals = shared.decays[panel];
    const int channel = 64 * panel + column.channel, tokens = channel < dim ? chunk.size : 0;
    float sum = to_totals[-1][column.channel], terms[32];
#pragma unroll
    for (int step = 0; step < 32; ++step) terms[step] = to_totals[column.token(step)][column.channel];
    GATE* to = grad_g + token_head * dim + channel;
#pragma unroll
    for (int step = 0; step < 32; ++step) {
      const float before = sum;
      sum -= column.direction * terms[step];
      const float grad = live >> step & 1 ? column.later ? before : sum : 0.0f;
      if (column.token(step) < tokens) put(to + u32(column.token(step) * heads * dim), grad);
    }
    __syncwarp();
#else
    if (warp == 7) {
      const float2 to_total = found.published(TO_TOTAL), through = running_sum(to_total);
      const float before = __shfl_up_sync(~0u, through.y, 1);
      float first = 0.0f;
      for (int i = 0; i < 8; ++i) first += shared.to_first[i];
      const float2 grads = make_float2(widened(gates[0]) < LEAST_G ? 0.0f : first - (token ? before : 0.0f),
                                       widened(gates[1]) < LEAST_G ? 0.0f : first - through.x);
      put_tokens(grad_g + token_head, heads, chunk.size, grads);
    }
#endif
    task = next;
  }
}
