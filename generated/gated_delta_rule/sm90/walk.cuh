// The delta rule with a decay per head, along a whole sequence. P and the inverses never leave shared memory.
//
// A block carries 64 value channels of one head's state, transposed, so that every product in the chain takes its left
// operand from the registers that the one before it filled.
//
//   Warpgroup 0      carry   The recurrence: it takes the state from chunk to chunk.
//   Warpgroups 1-2   solve   They take turns on the chunks ahead of it, for P and the inverse.
//   Warpgroup 3      move    The producer: it copies each chunk's results out of its stage, and refills the stage.
//
//   loaded[stage]   A solver waits. Completed by TMA's bytes.
//   solved[stage]   The carrier waits. The solver's threads arrive.
//   walked[stage]   The producer waits, as does a solver that needs the chunk's buffers. The carrier's threads arrive.
#pragma once
#include "gated_delta_rule/sm90/solve.cuh"

// What a walk leaves: the output; each chunk's first state and errors; or, from the sequence's end, the gradients of v
// and of each chunk's last state, and the factors.
enum Goal { OUTPUT, STATES, GRADIENTS };

constexpr int STAGES = 4, SOLVED = 3;

struct Stage {
  Keys q, k;      // the state takes the place of q
  Square values;  // v or the output's gradient, and then the other result
};

struct WalkShared {
  Stage stages[STAGES];
  Square scores[SOLVED], inverses[SOLVED];
  Factors factors[STAGES];
  Barrier loaded[STAGES], solved[STAGES], walked[STAGES];
};

struct Layer {
  Sequences sequences;
  const GATE* g;
  const BETA* beta;
  int heads, group, dim, value_dim;
  bool normalise;
  float scale;
};

// rows = rows b, in float16 with each row scaled to fit. Where keys are alike this product cancels, and its operands
// in bfloat16 would cause most of the error.
struct Solution {
  u32 words[16];
  float unit[2];

  template <int FLIP>
  DEVICE void start(float (&rows)[32], const Square& inverse) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      float most[4];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float own = fmaxf(fabsf(rows[4 * i + 2 * h]), fabsf(rows[4 * i + 2 * h + 1]));
        most[i % 4] = i < 4 ? own : fmaxf(most[i % 4], own);
      }
      float peak = fmaxf(fmaxf(fmaxf(most[0], most[1]), fmaxf(most[2], most[3])), 1e-30f);
      for (int lanes = 1; lanes < 4; lanes *= 2) peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, lanes));
      const u32 power = (__float_as_uint(peak) & 0x7f800000) - (14 << 23);
      unit[h] = __uint_as_float(power);
#pragma unroll
      for (int word = h; word < 16; word += 2)
        words[word] = packed<f16>(pair_of(rows, word) * twice(__uint_as_float((254 << 23) - power)));
    }
    pin(words), begin_product(), product<FLIP, f16>(rows, words, inverse, false), end_product();
  }

  DEVICE void finish(float (&rows)[32]) { wait_for_products<0>(rows, words), scale_rows(rows, unit); }
};

template <Goal GOAL>
struct Walk {
  WalkShared& shared;
  const Layer& layer;
  int blocks, block, head, sequence, slot, steps;
  Chunk whole;

  // `index` counts sequences x heads x blocks.
  DEVICE Walk(WalkShared& shared, const Layer& layer, int index) : shared(shared), layer(layer) {
    blocks = (layer.value_dim + 63) / 64, block = index % blocks;
    head = index / blocks % layer.heads, sequence = index / blocks / layer.heads;
    whole = layer.sequences.whole(sequence, slot), steps = (whole.size + CHUNK - 1) / CHUNK;
  }

  DEVICE int place(int step) const { return GOAL == GRADIENTS ? steps - 1 - step : step; }
  DEVICE Chunk chunk(int step) const { return whole.from(place(step) * CHUNK); }
  DEVICE void wait(Barrier (&barriers)[STAGES], u32 step) const { barriers[step % STAGES].wait(step / STAGES % 2); }

  DEVICE void solve(int first) const {
    const bool first_warp = uniform(warp_in_group()) == 0;
    TokenGates next;
    if (first_warp && first < steps) next.load(layer.g, layer.beta, chunk(first), head, layer.heads);
#pragma unroll 1
    for (int step = first; step < steps; step += 2) {
      const TokenGates gates = next;
      if (first_warp && step + 2 < steps) next.load(layer.g, layer.beta, chunk(step + 2), head, layer.heads);
      Stage& stage = shared.stages[step % STAGES];
      const int size = chunk(step).size;
      wait(shared.loaded, step);
      if (layer.sequences.offsets && size < CHUNK) {
        for (int i = 0; i < 2; ++i) clear_rows(stage.q[i], size), clear_rows(stage.k[i], size);
        clear_rows(stage.values, size), fence_shared_for_async(), sync_group();
      }
      u32 scores[16], words[16];
      find_pairs<GOAL != STATES>(scores, words, shared.factors[step % STAGES], stage.q, stage.k, gates, size,
                                 layer.normalise, layer.scale);
      if (step >= SOLVED) wait(shared.walked, step - SOLVED);
      if (GOAL != STATES) store_tile(shared.scores[step % SOLVED], 0, scores);
      Square& inverse = shared.inverses[step % SOLVED];
      store_tile(inverse, 0, words), invert(words, inverse), store_tile(inverse, 0, words);
      fence_shared_for_async(), shared.solved[step % STAGES].arrive();
    }
  }

  // Unless `fed`, the values count as zeros. `results` is laid out as v is, or for STATES as the errors are.
  DEVICE void move(const TensorMap& q, const TensorMap& k, const TensorMap& values, bool fed, T* results, T* states,
                   Factors* factors) const {
    const bool first_warp = uniform(warp_in_group()) == 0;
    const int key_head = head / layer.group;
#pragma unroll 1
    for (int step = -STAGES; step < steps; ++step) {
      const int at = (step + STAGES) % STAGES;
      Stage& stage = shared.stages[at];
      if (step >= 0) {
        const i64 index = i64(slot + place(step)) * layer.heads + head, part = index * blocks + block;
        const Chunk done = chunk(step);
        wait(shared.walked, step);
        if (GOAL == STATES) {
          copy_out(results + part * 4096, 64, stage.values);
        } else {
          copy_out(results + (done.token * layer.heads + head) * layer.value_dim + 64 * block,
                   layer.heads * layer.value_dim, stage.values, done.size, layer.value_dim - 64 * block);
        }
        for (int i = 0; i < 2 && GOAL != OUTPUT; ++i) copy_out(states + part * 8192 + 64 * i, 128, stage.q[i]);
        if (GOAL == GRADIENTS && block == 0) copy_factors(factors[index], shared.factors[at]);
        sync_group();
      }
      if (first_warp && step + STAGES < steps && elected()) {
        const Chunk next = chunk(step + STAGES);
        Barrier& loaded = shared.loaded[at];
        loaded.arrive_expecting(sizeof(Stage) - (GOAL == STATES ? sizeof(Keys) : 0));
        if (GOAL != STATES) load_keys(stage.q, q, loaded, next, key_head);
        load_keys(stage.k, k, loaded, next, key_head);
        load_box(&stage.values, values, loaded, 64 * block, fed ? next.first : -CHUNK, head, next.row);
      }
      __syncwarp();
    }
  }

  DEVICE static void decay(float (&state)[64], const Factors& factors) {
    const float by[2] = {factors[DECAY][0], factors[DECAY][0]};
    scale_rows(state, by);
  }

  DEVICE static void keep(Stage& stage, const u32 (&seen)[32]) {
    sync_group();  // every warp is done with q and the values
    store_tile(reinterpret_cast<Tile<64, 128>&>(stage.q), 0, seen);
  }

  DEVICE static void step_forward(float (&state)[64], u32 (&seen)[32], Stage& stage, const Factors& factors,
                                  const Square& scores, const Square& inverse) {
    float errors[32], output[32];
    u32 words[16], written[16];
    pin(seen), begin_product(), product<0>(errors, seen, stage.k[0], false), end_product();
    if (GOAL == OUTPUT) product<0>(output, seen, stage.q[0], false), end_product();
    load_transposed(words, stage.values), decay(state, factors);
    wait_for_products<GOAL == OUTPUT>(errors);
#pragma unroll
    for (int word = 0; word < 16; ++word) {
      const float2 left = unpacked(words[word]) - for_columns(factors[K_READ], word) * pair_of(errors, word);
      errors[2 * word] = left.x, errors[2 * word + 1] = left.y;
    }
    Solution solution;
    solution.start<0>(errors, inverse);
    if (GOAL == OUTPUT) {
      wait_for_products<1>(output, seen);
#pragma unroll
      for (int word = 0; word < 16; ++word) scale_pair(output, word, for_columns(factors[Q_READ], word));
    } else {
      keep(stage, seen);
    }
    solution.finish(errors), round_pairs<T>(words, errors);
    if (GOAL == OUTPUT)
      pin(words), pin(output), begin_product(), product<0>(output, words, scores, true), end_product();
#pragma unroll
    for (int word = 0; word < 16; ++word)
      written[word] = packed(pair_of(errors, word) * for_columns(factors[K_WRITE], word));
    pin(written), pin(state), begin_product(), product<1>(state, written, stage.k[0], true), end_product();
    if (GOAL == OUTPUT) {
      u32 found[16];
      wait_for_products<1>(output, words), round_pairs<T>(found, output), store_transposed(stage.values, found);
    } else {
      store_tile(stage.values, 0, words);
    }
    wait_for_products<0>(state, written);
  }

  DEVICE static void step_back(float (&grad)[64], u32 (&seen)[32], Stage& stage, const Factors& factors,
                               const Square& scores, const Square& inverse) {
    float to_values[32], by_scores[32];
    u32 incoming[16], read[16];
    load_transposed(incoming, stage.values);
    pin(seen), pin(incoming), begin_product();
    product<1>(by_scores, incoming, scores, false), end_product();
    product<0>(to_values, seen, stage.k[0], false), end_product();
    decay(grad, factors), wait_for_products<1>(by_scores, incoming);  // `read` then takes the registers of `incoming`
#pragma unroll
    for (int word = 0; word < 16; ++word)
      read[word] = packed(unpacked(incoming[word]) * for_columns(factors[Q_READ], word));
    pin(read), pin(grad), begin_product(), product<1>(grad, read, stage.q[0], true), end_product();
    wait_for_products<1>(to_values, seen);
#pragma unroll
    for (int word = 0; word < 16; ++word) {
      const float2 sum = pair_of(by_scores, word) + for_columns(factors[K_WRITE], word) * pair_of(to_values, word);
      to_values[2 * word] = sum.x, to_values[2 * word + 1] = sum.y;
    }
    Solution solution;
    solution.start<1>(to_values, inverse);
    wait_for_products<1>(grad, read), keep(stage, seen);
    solution.finish(to_values);
#pragma unroll
    for (int word = 0; word < 16; ++word)
      read[word] = packed(pair_of(to_values, word) * (twice(-1.0f) * for_columns(factors[K_READ], word)));
    pin(read), pin(grad), begin_product(), product<1>(grad, read, stage.k[0], true), end_product();
    round_pairs<T>(incoming, to_values), store_transposed(stage.values, incoming);
    wait_for_products<0>(grad, read);
  }

  // From one [N, heads, dim, value_dim] tensor to another. Either may be null.
  template <typename First, typename Last>
  DEVICE void carry(const First* first, Last* last) const {
    const int dim = layer.dim, value_dim = layer.value_dim, rows = value_dim - 64 * block;
    const i64 start = (i64(sequence) * layer.heads + head) * dim * value_dim + 64 * block;
    float state[64] = {};
    if (first) {
#pragma unroll
      for (int i = 0; i < 64; ++i) {
        const int row = row_of(i / 2), column = column_of(i / 2) + i % 2;
        const float value = widened(first[start + (min(column, dim - 1) * value_dim + min(row, rows - 1))]);
        state[i] = row < rows && column < dim ? value : 0.0f;
      }
    }
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const int at = step % STAGES;
      const Square &scores = shared.scores[step % SOLVED], &inverse = shared.inverses[step % SOLVED];
      u32 seen[32];
      round_pairs<T>(seen, state);
      wait(shared.solved, step);
      if (GOAL == GRADIENTS) step_back(state, seen, shared.stages[at], shared.factors[at], scores, inverse);
      else step_forward(state, seen, shared.stages[at], shared.factors[at], scores, inverse);
      shared.walked[at].arrive();
    }
    if (last) {
#pragma unroll
      for (int i = 0; i < 64; ++i) {
        const int row = row_of(i / 2), column = column_of(i / 2) + i % 2;
        if (row < rows && column < dim) put(last + start + (column * value_dim + row), state[i]);
      }
    }
  }
};

// Sets up the barriers, and has each warpgroup take its role, which calls one of a Walk's three loops.
template <typename Carry, typename Solve, typename Move>
DEVICE void take_roles(Carry carry, Solve solve, Move move) {
  static_assert(sizeof(WalkShared) <= ALL_BYTES);
  WalkShared& shared = *reinterpret_cast<WalkShared*>(shared_bytes);
  if (threadIdx.x == 0) {
    for (int i = 0; i < STAGES; ++i) shared.loaded[i].init(1), shared.solved[i].init(128), shared.walked[i].init(128);
    fence_shared_for_async();
  }
  __syncthreads();
  const int role = uniform(threadIdx.x / 128);
  if (role == 0) take_registers<208>(), carry(shared);
  else if (role < 3) solve(shared, role - 1);
  else give_up_registers<48>(), move(shared);
}
