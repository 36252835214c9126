// The gradients of q, k, g and beta in a chunk, from its first state, its errors, and the gradients of the output, of v
// and of its last state.
//
// Each of a block's two warpgroups takes 64 key channels. Its results are transposed, with a token to a column, so that
// q and k with their decays are left operands in registers. A key has two gradients: where it reads, and where beta * k
// is written. That of g is a running sum of terms that cancel, so both signs of each are made from the same roundings.
//
// Blocks are persistent. A chunk's value channels load during the arithmetic of the chunk before it.
#pragma once
#include "delta_decays.cuh"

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

  // x and y are q and k as they read, and z is beta * k as it is written.
  DEVICE void start_pairs(u32 (&x)[16], u32 (&y)[16], u32 (&z)[16]) {
    pin(x), pin(y), pin(z), pin(to_q), pin(to_k), pin(to_written), begin_product();
    product<0>(to_q, z, shared.pairs[0], true), product<0>(to_k, z, shared.pairs[1], true);
    product<1>(to_written, x, shared.pairs[0], true), product<1>(to_written, y, shared.pairs[1], true), end_product();
  }

  DEVICE float2 by_readers(int word, u32 x, u32 y) const {
    return unpacked(x) * pair_of(to_q, word) + unpacked(y) * pair_of(to_k, word);
  }

  DEVICE float2 by_all(int word, u32 x, u32 y, u32 z) const {
    return by_readers(word, x, y) - unpacked(z) * pair_of(to_written, word);
  }

  // Adds P's diagonal, and passes the gradient of beta * k on to both.
  DEVICE void finish_written(const u32 (&q)[16], const u32 (&k)[16]) {
    ColumnSum rates;
#pragma unroll
    for (int word = 0; word < 16; ++word) {
      const float2 own = for_columns(shared.own, word), grad = pair_of(to_written, word) + own * unpacked(q[word]);
      add_product(to_q, word, own * written(word), unpacked(k[word])), add_product(to_k, word, written(word), grad);
      rates.add(word, unpacked(k[word]), grad);
    }
    publish(TO_RATE, rates.total() * of_lane(K_NORM));
  }

#if CHANNELS
  // The three gradients always lack the factors of the latest level, so that its products add to them in place.
  float to_total[32];

  DEVICE float total_at(int token, int word) const { return shared.decays[panel][token][row_of(word)]; }
  DEVICE float2 totals(int word) const {
    return make_float2(total_at(column_of(word), word), total_at(column_of(word) + 1, word));
  }

  // G where a pair's factors end. In bfloat16 no block is smaller than a pair.
  DEVICE float2 read_from(Level level, int word) const {
    auto at = [&](int place) { return total_at(level.read_from(column_of(word) + place), word); };
    return make_float2(at(0), at(!IS_BF16<T>));
  }

  DEVICE float2 written_until(Level level, int word) const {
    auto at = [&](int place) { return total_at(level.written_until(column_of(word) + place), word); };
    return make_float2(at(0), at(!IS_BF16<T>));
  }

  DEVICE static float2 decay_over(float2 span) { return IS_BF16<T> ? twice(fast_exp2(span.x)) : fast_exp2(span); }

  DEVICE void apply(int word, float2 since, float2 until) {
    scale_pair(to_q, word, since), scale_pair(to_k, word, since), scale_pair(to_written, word, until);
  }

  DEVICE void add_level(Level before, Level level) {
    u32 x[16], y[16], z[16];
#pragma unroll
    for (int i = 0; i < 4; ++i) load_block<false>(z + 4 * i, shared.spare[panel], warp_in_group(), i);
    if (level.size < CHUNK || !level.is_last()) {
#pragma unroll
      for (int word = 0; word < 16; ++word)
        z[word] &= (level.has(row_xor_column(word)) ? 0xffff : 0) | (level.has(row_xor_column(word) ^ 1) ? ~0xffff : 0);
    }
    store_tile(shared.pairs[panel], 0, z), fence_shared_for_async();
    load_transposed(x, shared.q[panel]), load_transposed(y, shared.k[panel]);
#pragma unroll
    for (int word = 0; word < 16; ++word) {
      const float2 from = read_from(level, word), until = written_until(level, word), key = unpacked(y[word]);
      const float2 since = fast_exp2(totals(word) - from);
      x[word] = packed(unpacked(x[word]) * since), y[word] = packed(key * since);
      z[word] = packed(key * written(word) * fast_exp2(until - totals(word)));
      apply(word, decay_over(from - read_from(before, word)), decay_over(written_until(before, word) - until));
    }
    pin(x), pin(y), pin(z);
    if (level.size == CHUNK) {
#pragma unroll
      for (int word = 0; word < 16; ++word) {
        float& sum = to_first[word % 2];
        sum = add_dot(add_dot(sum, unpacked(x[word]), pair_of(to_q, word)), unpacked(y[word]), pair_of(to_k, word));
      }
    } else {
#pragma unroll
      for (int word = 0; word < 16; ++word)
        set_values(to_total, word, pair_of(to_total, word) - by_all(word, x[word], y[word], z[word]));
    }
    __syncthreads(), start_pairs(x, y, z), wait_for_products<0>(to_q, to_k, to_written, x, y, z);
#pragma unroll
    for (int word = 0; word < 16; ++word)
      set_values(to_total, word, pair_of(to_total, word) + by_all(word, x[word], y[word], z[word]));
    if (!level.is_last()) __syncthreads();
  }

  DEVICE void find(u32 (&q)[16], u32 (&k)[16]) {
#pragma unroll
    for (int word = 0; word < 16; ++word) {
      scale_pair(to_q, word, factor(Q_NORM, word) * twice(scale));
      scale_pair(to_k, word, twice(-1.0f) * factor(K_NORM, word));
    }
    for (int h = 0; h < 2; ++h) to_first[h] = to_decay[h] * fast_exp2(total_at(CHUNK - 1, h));
    clear(to_total);
    const int last_size = uniform(min(shared.decays[0].last_size(), shared.decays[1].last_size()));
    Level level;
#pragma unroll 1
    do {
      const Level before = level;
      level.advance(last_size), add_level(before, level);
    } while (!level.is_last());
    load_transposed(q, shared.q[panel]), load_transposed(k, shared.k[panel]);
#pragma unroll
    for (int word = 0; word < 16; ++word) {
      const float2 span = totals(word) - read_from(level, word);
      apply(word, fast_exp2(span), fast_exp2(twice(-1.0f) * span));
    }
    finish_written(q, k);
  }

  // They take the place of G, for `store_gradients`.
  DEVICE void store_totals() {
    Decays& decays = shared.decays[panel];
#pragma unroll
    for (int i = 0; i < 32; ++i) decays[column_of(i / 2) + i % 2][row_of(i / 2)] = to_total[i];
    const float firsts[2] = {lane_sum<4>(to_first[0]), lane_sum<4>(to_first[1])};
    if (threadIdx.x % 4 == 0) decays[-1][row_of(0)] = firsts[0], decays[-1][row_of(1)] = firsts[1];
    __syncwarp();
  }
#else
  DEVICE void find(u32 (&q)[16], u32 (&k)[16]) {
    u32 z[16];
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
    pin(to_first), start_pairs(q, k, z);
    const float first = to_first[0] + to_first[1] + (to_decay[0] + to_decay[1]) * shared.factors[DECAY][0];
    const float of_warp = lane_sum<32>(first);
    wait_for_products<0>(to_q, to_k, to_written, q, k, z);
    if (threadIdx.x % 32 == 0) shared.to_first[threadIdx.x / 32] = of_warp;
    __syncwarp();
    ColumnSum totals;
#pragma unroll
    for (int word = 0; word < 16; ++word) totals.add(word, by_all(word, q[word], k[word], z[word]), twice(1.0f));
    publish(TO_TOTAL, totals.total()), finish_written(q, k);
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
    ChannelGates gates;
    gates.load(g + token_head * dim, heads * dim, chunk.size, 64 * panel, dim);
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
    gates.add_up(shared.decays[panel], chunk.size);
#endif
    shared.keys_loaded.wait(parities >> 2);
    if (ragged) clear_rows(shared.q[panel], chunk.size), clear_rows(shared.k[panel], chunk.size);
    found.store_pairs(), fence_shared_for_async(), __syncthreads();
    u32 raw_q[16], raw_k[16];
    found.find(raw_q, raw_k), found.share_heads(held, task.member, group);

    const bool last = task.member + 1 == group;
    if (last && normalise) {
      found.publish_along(ALONG_Q, Q_NORM, raw_q, found.to_q);
      found.publish_along(ALONG_K, K_NORM, raw_k, found.to_k);
    }
    __syncthreads(), start_keys(next);
#if CHANNELS
    found.store_totals();
#endif
    if (last) {
      found.store_across(shared.pairs[panel], ALONG_Q, raw_q, found.to_q, normalise);
      found.store_across(shared.spare[panel], ALONG_K, raw_k, found.to_k, normalise);
    }
    sync_group();
    if (last) {
      const i64 start = (chunk.token * key_heads + task.key_head) * dim + 64 * panel;
      copy_out(grad_q + start, key_heads * dim, shared.pairs[panel], chunk.size, dim - 64 * panel);
      copy_out(grad_k + start, key_heads * dim, shared.spare[panel], chunk.size, dim - 64 * panel);
    }

    if (warp == 6) put_tokens(grad_beta + token_head, heads, chunk.size, found.published(TO_RATE));
#if CHANNELS
    const int tokens = 64 * panel + gates.channel() < dim ? chunk.size : 0;
    gates.store_gradients(grad_g + token_head * dim + 64 * panel, heads * dim, tokens, shared.decays[panel]);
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
