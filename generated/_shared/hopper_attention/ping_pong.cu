// Attention forward; ping_pong.py gives the algorithm.
//
//   Warpgroup 0   producer    One warp takes tasks, and loads Q, K and V by TMA.
//   The others    consumers   Each holds 64 queries. They take turns on the tensor cores (ping-pong).
//
// Three pipelines join them: `queries`, with the task that they belong to, `keys` and `values`. In each, the producer
// waits for a stage's `empty` barrier, and the consumers for its `full`. The turns use the named barriers from 1 on.
#include "_shared/hopper_attention/common.cuh"
#include "_shared/hopper_attention/dropout.cuh"
#include "_shared/hopper_attention/nan_flag.cuh"
#include "_shared/hopper_attention/reset.cuh"

constexpr int BLOCK_M = 64 * CONSUMERS;

struct Task {
  int batch, head, first;
  int stop, steps;  // key tiles are counted down from `stop`; no steps means that no task is left
  Span all;
};

struct Shared {
  Tile<BLOCK_M, WIDTH> query[QUERY_STAGES];
  Tile<BLOCK_N, WIDTH> key[STAGES];
  Tile<BLOCK_N, VALUE_WIDTH> value[STAGES];
  Task task[QUERY_STAGES];
  Ring<QUERY_STAGES> queries;
  Ring<STAGES> keys, values;
};

DEVICE void run_producer(Shared& shared, const TensorMap& query, const TensorMap& key, const TensorMap& value,
                         const Mask& mask, Schedule schedule, int heads, int group) {
  Cursor<QUERY_STAGES> query_at;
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
    Task task = {index / heads, index % heads, (schedule.tiles - 1 - tile) * BLOCK_M};  // late queries see most keys
    if (QUERY_STAGES == 1 && elected()) prefetch_rows<WIDTH>(query, task.batch, task.head, task.first);
    Span any;
    mask.of_tile<BLOCK_M>(task.batch, task.first, any, task.all);
    task.stop = any.high, task.steps = max((any.high - any.low + BLOCK_N - 1) / BLOCK_N, 1);
    const int key_head = task.head / group;
    if (QUERY_STAGES > 1) load_queries(task);
#pragma unroll 1
    for (int step = 0; step < task.steps; ++step) {
      if (step == task.steps - 1) schedule.request();
      const int row = task.stop - (step + 1) * BLOCK_N;
      Barrier& full = shared.keys.acquire(key_at);
      if (elected()) {
        full.arrive_expecting(sizeof(shared.key[0]));
        load_rows(shared.key[key_at.slot], key, full, task.batch, key_head, row);
      }
      key_at.advance();
      load_values();
      late_batch = task.batch, late_head = key_head, late_row = row;
      if (QUERY_STAGES == 1 && step == 0) load_queries(task);  // a single buffer is in use until now
    }
  }
  load_values(), load_queries(Task{});
}

// The online softmax of a thread's two rows, in base 2.
struct Rows {
  int batch, head, row;
  float row_max[2], row_sum[2];  // each of a row's four lanes has its own part of the sum
};

struct Consumer {
  Shared& shared;
  const Mask& mask;
  const int group;
  const float factor, softcap;
  int* const nan_flag;
  const Dropout dropout;
  const int heads, sharing;  // of the queries, and how many of them share one of the keys
  const Turns<CONSUMERS> turns = {group};
  Cursor<QUERY_STAGES> query_at;
  Cursor<STAGES> key_at, value_at;
  int column, steps;  // the keys of the next scores, and the steps that are left
  Span spans[2], all;
  Rows rows;
  float acc[VALUE_WIDTH / 2];
  u32 weights[BLOCK_N / 4];
  DropoutMask<BLOCK_N> dropped;
  int key_index;  // among the key heads of all batches

  DEVICE bool next_task() {
    shared.queries.wait(query_at);
    const Task task = shared.task[query_at.slot];
    steps = uniform(task.steps), column = uniform(task.stop) - BLOCK_N;
    all = {uniform(task.all.low), uniform(task.all.high)};
    rows = {task.batch, task.head, task.first + 64 * group + fragment_row(), {-1e37f, -1e37f}};  // finite: no NaN
    spans[0] = mask.of_row(rows.batch, rows.row), spans[1] = mask.of_row(rows.batch, rows.row + 8);
    if (DROPOUT) {
      const int index = uniform(rows.batch * heads + rows.head);
      dropped.load_rows(dropout, index, rows.row, mask.length), key_index = index / sharing;
    }
    return steps;
  }

  DEVICE void start_values() {
    shared.values.wait(value_at);
    accumulate<T>(acc, weights, shared.value[value_at.slot]);
  }

  DEVICE void end_values() {
    wait_for_products<0>(acc, weights);
    shared.values.release_warp(value_at);
  }

  // One tile's masked scores. Meanwhile, with VALUES, the tile before is added to the accumulator.
  template <bool VALUES>
  DEVICE void get_scores(float (&scores)[BLOCK_N / 2]) {
    if (DROPOUT) dropped.load_columns(dropout, key_index, column, mask.other_length);
    shared.keys.wait(key_at);
    turns.take();
    multiply_transposed<T>(scores, shared.query[query_at.slot], 64 * group, shared.key[key_at.slot]);
    if (VALUES) start_values();
    turns.pass();
    wait_for_products<VALUES>(scores);
    shared.keys.release_warp(key_at);
    if (--steps == 0) shared.queries.release(query_at);
#pragma unroll
    for (int i = 0; i < BLOCK_N / 2 * SOFTCAP; ++i) scores[i] = exact_tanh(scores[i] * softcap);
    mask_edges(scores, column, spans, all);
    column -= BLOCK_N;
  }

  // Raises the maxima to these scores, and gives the factor for what was added before.
  DEVICE void update_row_max(const float (&scores)[BLOCK_N / 2], float (&rescale)[2]) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      float even = scores[2 * h], odd = scores[2 * h + 1];
#pragma unroll
      for (int i = 4 + 2 * h; i < BLOCK_N / 2; i += 4) even = fmaxf(even, scores[i]), odd = fmaxf(odd, scores[i + 1]);
      float row_max = fmaxf(even, odd);
      row_max = fmaxf(row_max, __shfl_xor_sync(~0u, row_max, 1));
      row_max = fmaxf(row_max, __shfl_xor_sync(~0u, row_max, 2));
      row_max = fmaxf(row_max * factor, rows.row_max[h]);
      rescale[h] = fast_exp2(rows.row_max[h] - row_max);
      rows.row_max[h] = row_max, rows.row_sum[h] *= rescale[h];
    }
  }

  // The weights of these scores under the present maxima, and their sums.
  DEVICE void exponentiate(const float (&scores)[BLOCK_N / 2], float (&sums)[2]) {
#pragma unroll
    for (int i = 0; i < BLOCK_N / 4; ++i) {
      const float x = fast_exp2(scores[2 * i] * factor - rows.row_max[i % 2]);
      const float y = fast_exp2(scores[2 * i + 1] * factor - rows.row_max[i % 2]);
      sums[i % 2] = i < 2 ? x + y : sums[i % 2] + (x + y);
      const Kept kept = dropped.next_pair(dropout, 2 * i);
      weights[i] = rounded<T>(kept.x ? x : 0.0f, kept.y ? y : 0.0f);
    }
  }

  template <bool VALUES>
  DEVICE void first_step() {
    float scores[BLOCK_N / 2], rescale[2];
    get_scores<VALUES>(scores);
    update_row_max(scores, rescale);
    if (VALUES) end_values();
    exponentiate(scores, rows.row_sum);
  }

  // Maxima seldom rise by much, so the weights are first tried with the old ones. That leaves the maxima and the
  // scaling of the accumulator out of most steps. A weight may then be as large as the limit below, which float16 holds
  // too.
  DEVICE void later_step() {
    float scores[BLOCK_N / 2], sums[2], rescale[2];
    get_scores<true>(scores);
    end_values();
    exponentiate(scores, sums);
    if (__any_sync(~0u, fmaxf(sums[0], sums[1]) > BLOCK_N / 2)) {  // twice what weights of at most 1 could give
      update_row_max(scores, rescale);
      scale_rows(acc, rescale);
      exponentiate(scores, sums);
    }
    rows.row_sum[0] += sums[0], rows.row_sum[1] += sums[1];
  }

  DEVICE void finish(const Rows& done, const Output<T>& output, float* lse, const SINK* sinks) {
    float scale[2];
    lse += i64(done.batch * heads + done.head) * mask.length + done.row;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      float row_max = done.row_max[h], row_sum = done.row_sum[h], decay = 1.0f;
      row_sum += __shfl_xor_sync(~0u, row_sum, 1);
      row_sum += __shfl_xor_sync(~0u, row_sum, 2);
      if (sinks) {
        const float sink = widened(sinks[done.head]) * LOG2E;
        row_max = fmaxf(row_max, sink), decay = fast_exp2(done.row_max[h] - row_max);
        row_sum = row_sum * decay + fast_exp2(sink - row_max);
      }
      scale[h] = row_sum == 0.0f ? 0.0f : __fdividef(decay, DROPOUT ? row_sum * dropout.kept_share : row_sum);
      if (threadIdx.x % 4 == 0 && done.row + 8 * h < mask.length) {
        lse[8 * h] = (row_max + __log2f(row_sum)) * (1 / LOG2E);
      }
    }
    flag_nan(nan_flag, acc);
    output.store(done.batch, done.head, done.row, 0, acc, scale);
  }

  DEVICE void run(const Output<T>& output, float* lse, const SINK* sinks) {
    if (!next_task()) return;
    first_step<false>();
    while (true) {
      clear(acc);
      while (steps) later_step();
      // A task's last values go with the first scores of the next.
      const Rows done = rows;
      if (!next_task()) {
        start_values(), end_values();
        return finish(done, output, lse, sinks);
      }
      first_step<true>();
      finish(done, output, lse, sinks);
    }
  }
};

extern "C" __global__ void __launch_bounds__(128 * (CONSUMERS + 1), 1)
    attention_forward(const __grid_constant__ TensorMap query, const __grid_constant__ TensorMap key,
                      const __grid_constant__ TensorMap value, const SINK* sinks, float* lse,  //
                      T* output, i64 batch_stride, i64 head_stride, i64 row_stride, int columns,  //
                      const int* table, int before, int after, int length, int key_length,        //
                      int* counter, int batches, int heads, int group, int section, int last_section,
                      float factor, float softcap, int* nan_flag DROPOUT_PARAMETERS) {
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  if (threadIdx.x == 0) {
    shared.queries.init(128 * CONSUMERS), shared.keys.init(4 * CONSUMERS), shared.values.init(4 * CONSUMERS);
    fence_shared_for_async();
  }
  __syncthreads();
  wait_for_previous_kernel();
  const Mask mask = {table, before, after, length, key_length};
  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    give_up_registers<CONSUMERS == 2 ? 40 : 32>();
    const Schedule schedule = {counter, batches * heads, (length + BLOCK_M - 1) / BLOCK_M, section, last_section};
    if (warp == 0) run_producer(shared, query, key, value, mask, schedule, heads, group);
  } else {
    take_registers<CONSUMERS == 2 ? 232 : 160>();
    Consumer consumer = {shared, mask, warp / 4 - 1, factor, softcap, nan_flag, {DROPOUT_FIELDS}, heads, group};
    consumer.run({output, batch_stride, head_stride, row_stride, length, columns}, lse, sinks);
  }
}
