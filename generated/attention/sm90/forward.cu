// Attention forward; forward.py gives the algorithm.
//
// Warpgroup 0 loads, with one warp. Each of the GROUPS others holds 64 queries. Three rings join them: queries (with
// the task that they belong to), keys and values. The loader waits for a slot's `empty`, and the others for its `full`.
#include "attention.cuh"

constexpr int QUERIES = 64 * GROUPS;

struct Task {
  int batch, head, first;
  int stop, steps;  // key tiles are counted down from `stop`; no steps means that no task is left
  Span all;
};

struct Shared {
  Tile<QUERIES, WIDTH> query[HELD];
  Tile<KEYS, WIDTH> key[STAGES];
  Tile<KEYS, VALUE_WIDTH> value[STAGES];
  Task task[HELD];
  Ring<HELD> queries;
  Ring<STAGES> keys, values;
};

DEVICE void load(Shared& shared, const TensorMap& query, const TensorMap& key, const TensorMap& value, const Mask& mask,
                 Schedule schedule, int heads, int group) {
  Cursor<HELD> query_at;
  Cursor<STAGES> key_at, value_at;
  int late_batch = -1, late_head, late_row;  // values are needed one step after their keys, and are loaded that late

  auto load_values = [&] {
    if (late_batch < 0) return;
    Barrier& full = shared.values.acquire(value_at);
    if (elected()) {
      full.arrive_expecting(sizeof(shared.value[0]));
      load_rows(shared.value[value_at.slot], value, full, late_batch, late_head, late_row);
    }
    value_at.advance();
  };
  auto load_queries = [&](const Task& task) {
    Barrier& full = shared.queries.acquire(query_at);
    if (elected()) {
      shared.task[query_at.slot] = task;
      full.arrive_expecting(task.steps ? sizeof(shared.query[0]) : 0);
      if (task.steps) load_rows(shared.query[query_at.slot], query, full, task.batch, task.head, task.first);
    }
    query_at.advance();
  };

  int index, tile;
  for (schedule.request(true); schedule.take(index, tile);) {
    Task task = {index / heads, index % heads, (schedule.tiles - 1 - tile) * QUERIES};  // late queries see most keys
    if (HELD == 1 && elected()) prefetch_rows<WIDTH>(query, task.batch, task.head, task.first);
    Span any;
    mask.of_tile<QUERIES>(task.batch, task.first, any, task.all);
    task.stop = any.high, task.steps = max((any.high - any.low + KEYS - 1) / KEYS, 1);
    const int key_head = task.head / group;
    if (HELD > 1) load_queries(task);
#pragma unroll 1
    for (int step = 0; step < task.steps; ++step) {
      if (step == task.steps - 1) schedule.request();
      const int row = task.stop - (step + 1) * KEYS;
      Barrier& full = shared.keys.acquire(key_at);
      if (elected()) {
        full.arrive_expecting(sizeof(shared.key[0]));
        load_rows(shared.key[key_at.slot], key, full, task.batch, key_head, row);
      }
      key_at.advance();
      load_values();
      late_batch = task.batch, late_head = key_head, late_row = row;
      if (HELD == 1 && step == 0) load_queries(task);  // a single buffer is in use until now
    }
  }
  load_values(), load_queries(Task{});
}

// The online softmax of a thread's two rows, in base 2.
struct Rows {
  int batch, head, row;
  float peak[2], mass[2];  // each of a row's four lanes has its own part of the mass
};

struct Attend {
  Shared& shared;
  const Mask& mask;
  const int group;
  const float factor, softcap;
  const Turns<GROUPS> turns = {group};
  Cursor<HELD> query_at;
  Cursor<STAGES> key_at, value_at;
  int column, steps;  // the keys of the next scores, and the steps that are left
  Span spans[2], all;
  Rows rows;
  float total[VALUE_WIDTH / 2];
  u32 weights[KEYS / 4];

  DEVICE bool next_task() {
    shared.queries.wait(query_at);
    const Task task = shared.task[query_at.slot];
    steps = uniform(task.steps), column = uniform(task.stop) - KEYS;
    all = {uniform(task.all.low), uniform(task.all.high)};
    rows = {task.batch, task.head, task.first + 64 * group + fragment_row(), {-1e37f, -1e37f}};  // finite: no NaN
    spans[0] = mask.of_row(rows.batch, rows.row), spans[1] = mask.of_row(rows.batch, rows.row + 8);
    return steps;
  }

  DEVICE void start_values() {
    shared.values.wait(value_at);
    accumulate<T>(total, weights, shared.value[value_at.slot]);
  }

  DEVICE void end_values() {
    wait_for_products<0>(total, weights);
    shared.values.release_warp(value_at);
  }

  // One tile's masked scores. Meanwhile, with VALUES, the tile before is added to the total.
  template <bool VALUES>
  DEVICE void get_scores(float (&scores)[KEYS / 2]) {
    shared.keys.wait(key_at);
    turns.take();
    multiply_transposed<T>(scores, shared.query[query_at.slot], 64 * group, shared.key[key_at.slot]);
    if (VALUES) start_values();
    turns.pass();
    wait_for_products<VALUES>(scores);
    shared.keys.release_warp(key_at);
    if (--steps == 0) shared.queries.release(query_at);
#pragma unroll
    for (int i = 0; i < KEYS / 2 * SOFTCAP; ++i) scores[i] = exact_tanh(scores[i] * softcap);
    mask_edges(scores, column, spans, all);
    column -= KEYS;
  }

  // Raises the peaks to these scores, and gives the factor for what was added before.
  DEVICE void raise_peaks(const float (&scores)[KEYS / 2], float (&shrink)[2]) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      float even = scores[2 * h], odd = scores[2 * h + 1];
#pragma unroll
      for (int i = 4 + 2 * h; i < KEYS / 2; i += 4) even = fmaxf(even, scores[i]), odd = fmaxf(odd, scores[i + 1]);
      float peak = fmaxf(even, odd);
      peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, 1));
      peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, 2));
      peak = fmaxf(peak * factor, rows.peak[h]);
      shrink[h] = fast_exp2(rows.peak[h] - peak);
      rows.peak[h] = peak, rows.mass[h] *= shrink[h];
    }
  }

  // The weights of these scores under the present peaks, and their sums.
  DEVICE void weigh(const float (&scores)[KEYS / 2], float (&sums)[2]) {
#pragma unroll
    for (int i = 0; i < KEYS / 4; ++i) {
      const float x = fast_exp2(scores[2 * i] * factor - rows.peak[i % 2]);
      const float y = fast_exp2(scores[2 * i + 1] * factor - rows.peak[i % 2]);
      sums[i % 2] = i < 2 ? x + y : sums[i % 2] + (x + y);
      weights[i] = rounded<T>(x, y);
    }
  }

  template <bool VALUES>
  DEVICE void first_step() {
    float scores[KEYS / 2], shrink[2];
    get_scores<VALUES>(scores);
    raise_peaks(scores, shrink);
    if (VALUES) end_values();
    weigh(scores, rows.mass);
  }

  // Peaks seldom rise by much, so the weights are first tried with the old ones. That leaves the maxima and the scaling
  // of the total out of most steps. A weight may then be as large as the limit below, which float16 holds too.
  DEVICE void later_step() {
    float scores[KEYS / 2], sums[2], shrink[2];
    get_scores<true>(scores);
    end_values();
    weigh(scores, sums);
    if (__any_sync(~0u, fmaxf(sums[0], sums[1]) > KEYS / 2)) {  // twice what weights of at most 1 could give
      raise_peaks(scores, shrink);
      scale_rows(total, shrink);
      weigh(scores, sums);
    }
    rows.mass[0] += sums[0], rows.mass[1] += sums[1];
  }

  DEVICE void finish(const Rows& done, const Output<T>& output, float* lse, const SINK* sinks, int heads) {
    float scale[2];
    lse += i64(done.batch * heads + done.head) * mask.length + done.row;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      float peak = done.peak[h], mass = done.mass[h], decay = 1.0f;
      mass += __shfl_xor_sync(~0u, mass, 1);
      mass += __shfl_xor_sync(~0u, mass, 2);
      if (sinks) {
        const float sink = widened(sinks[done.head]) * LOG2E;
        peak = fmaxf(peak, sink), decay = fast_exp2(done.peak[h] - peak);
        mass = mass * decay + fast_exp2(sink - peak);
      }
      scale[h] = mass == 0.0f ? 0.0f : __fdividef(decay, mass);
      if (threadIdx.x % 4 == 0 && done.row + 8 * h < mask.length) {
        lse[8 * h] = (peak + __log2f(mass)) * (1 / LOG2E);
      }
    }
    output.store(done.batch, done.head, done.row, 0, total, scale);
  }

  DEVICE void run(const Output<T>& output, float* lse, const SINK* sinks, int heads) {
    if (!next_task()) return;
    first_step<false>();
    while (true) {
      clear(total);
      while (steps) later_step();
      // A task's last values go with the first scores of the next.
      const Rows done = rows;
      if (!next_task()) {
        start_values(), end_values();
        return finish(done, output, lse, sinks, heads);
      }
      first_step<true>();
      finish(done, output, lse, sinks, heads);
    }
  }
};

extern "C" __global__ void attention_reset(int* counter) {
  let_next_kernel_start();
  *counter = 0;
}

extern "C" __global__ void __launch_bounds__(128 * (GROUPS + 1), 1)
    attention_forward(const __grid_constant__ TensorMap query, const __grid_constant__ TensorMap key,
                      const __grid_constant__ TensorMap value, const SINK* sinks, float* lse,  //
                      T* output, i64 batch_stride, i64 head_stride, i64 row_stride, int columns,  //
                      const int* table, int before, int after, int length, int key_length,        //
                      int* counter, int batches, int heads, int group, int section, int last_section,
                      float factor, float softcap) {
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  if (threadIdx.x == 0) {
    shared.queries.init(128 * GROUPS), shared.keys.init(4 * GROUPS), shared.values.init(4 * GROUPS);
    fence_shared_for_async();
  }
  __syncthreads();
  wait_for_previous_kernel();
  const Mask mask = {table, before, after, length, key_length};
  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    give_up_registers<GROUPS == 2 ? 40 : 32>();
    const Schedule schedule = {counter, batches * heads, (length + QUERIES - 1) / QUERIES, section, last_section};
    if (warp == 0) load(shared, query, key, value, mask, schedule, heads, group);
  } else {
    take_registers<GROUPS == 2 ? 232 : 160>();
    Attend attend = {shared, mask, warp / 4 - 1, factor, softcap};
    attend.run({output, batch_stride, head_stride, row_stride, length, columns}, lse, sinks, heads);
  }
}
