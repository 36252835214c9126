// One pass of attention's backward; passes.py gives the algorithm.
//
// A task holds 128 rows of one side (keys and values if KV_PASS, else queries and output gradients), 64 in each of two
// warpgroups, and the other side's rows stream past. It makes the gradient of its OWN keys or queries, of its VALUES,
// and if FUSED its share of the streamed queries'. TMA pads the tiles with zeros to whole panels, of WIDTH and
// VALUE_WIDTH columns. All GEMMs but that for the share stop at DIM and VALUE_DIM, the head dimensions rounded up to 16.
//
//   Warp 0           producer    Takes tasks, and loads the held and the streamed tiles by TMA.
//   Warps 1-3        writers     If FUSED, they add the shares of dQ in a fixed order; see ordered_sum.cuh.
//   Warpgroups 1-2   consumers   They recompute the scores, and run all the GEMMs.
//
//   tasks       The held tiles with their Task. The producer waits for `empty`, and all others for `full`.
//   steps       The streamed tiles with their statistics, likewise. Only the consumers read them.
//   exchanged   If FUSED: each consumer waits until both have stored their dS, which the GEMM for dQ needs whole.
#include "_shared/hopper_attention/common.cuh"
#include "_shared/hopper_attention/dropout.cuh"
#include "_shared/hopper_attention/nan_flag.cuh"
#include "_shared/hopper_attention/ordered_sum.cuh"

constexpr int ROWS = 128;
constexpr int GRAIN = FUSED ? STEP : KV_PASS ? 4 : 1;  // steps start on the sums' tiles, or where TMA can read stats
// At most 208 registers can serve the tensor cores. With room for the rounded weights, their GEMM starts EARLY. With
// no room for the scores beside their gradients, the pass is LEAN: it makes one after the other. Dropout's seeds
// take that room in a fused pass.
constexpr int REGISTERS = (OWN * WIDTH + VALUES * VALUE_WIDTH) / 2 + (1 + OWN) * STEP / 2;
constexpr bool LEAN = REGISTERS > 208, EARLY = LEAN || (REGISTERS + STEP / 4 <= 208 && !(DROPOUT && FUSED));
static_assert(!(SOFTCAP && VALUES && OWN) || (EARLY && !LEAN), "the weights and the cap's slope must be kept apart");
static_assert(!(DROPOUT && LEAN), "dS needs the weights that were dropped too");

struct Task {
  int steps;  // negative when no task is left
  int batch, head, first;
  int column, columns;  // the streamed tiles go down from this row, and each is taken for every member
  Span all;
  int tile, earlier_tile;  // if FUSED: the nearest key tile before this one that meets any query,
  Span earlier;            // the queries that it meets,
  int later_low;           // and the first that the next such tile meets
};

DEVICE Place place_at(int column, Span earlier, int later_low) {
  return {column < earlier.high && column + STEP > earlier.low, column + STEP <= later_low};
}

// What the producer tells the warpgroups of a step, since they have no registers to work it out in.
struct alignas(8) Step {
  int column;
  int packed;  // the streamed head, above the two bits of its Place

  DEVICE int head() const { return packed >> 2; }
  DEVICE Place place() const { return {bool(packed & 1), bool(packed & 2)}; }
};

struct Shared {
  Tile<ROWS, WIDTH> held[HELD_STAGES];
  Tile<STEP, WIDTH> streamed[STAGES];
  Tile<STEP, VALUE_WIDTH> streamed_values[STAGES];
#if OWN
  Tile<ROWS, VALUE_WIDTH> held_values[HELD_STAGES];
#endif
#if FUSED
  Tile<ROWS, STEP> grad_scores[2];
#endif
  float stats[STAGES][2][STEP];  // of the streamed queries: lse and delta
#if FUSED
  OrderedSum sum;
  Barrier exchanged;  // both warpgroups have written a step's grad_scores, and have read those of the step before
#endif
  Task task[HELD_STAGES];
  Step step[STAGES];
  Ring<HELD_STAGES> tasks;
  Ring<STAGES> steps;
};

struct Problem {
  Mask mask;
  int heads;       // of the tasks
  int members;     // streamed heads for each of them
  int sharing;     // how many of them share a head of the keys
  bool by_member;  // whether a task finishes one member before the next, or else one tile
  int skew;        // held tiles start this far before row 0, so that one ends where the last sequence does
  int query_skew;  // a streamed query's statistics and sums are this many columns further on
  int pitch;       // their columns
};

// The streamed tile and member of each of a task's steps.
struct Walk {
  const Problem& p;
  const int top, bottom;
  int column = top, member = 0;

  DEVICE Walk(const Problem& p, const Task& task)
      : p(p), top(uniform(task.column)), bottom(top - uniform(task.columns) * STEP) {}

  DEVICE void advance() {
    const bool next_column = p.by_member || member + 1 == p.members;
    const bool wraps = p.by_member && column - STEP == bottom;
    member = p.by_member ? member + wraps : next_column ? 0 : member + 1;
    column = wraps ? top : column - next_column * STEP;
  }
};

// `index` counts the heads of all batches. The whole warp must call this.
DEVICE Task plan(const Problem& p, int index, int tile, int tiles) {
  // Early keys and late queries have the most steps.
  Task task = {0, index / p.heads, index % p.heads, (KV_PASS ? tile : tiles - 1 - tile) * ROWS - p.skew};
  Span any, all;
  p.mask.of_tile<ROWS>(task.batch, task.first, any, task.all);
  const int stop = ((any.high + p.query_skew + GRAIN - 1) & -GRAIN) - p.query_skew;
  task.column = stop - STEP, task.columns = any.high ? (stop - any.low + STEP - 1) / STEP : 0;
  task.steps = task.columns * p.members;
  if (FUSED && task.steps) {
    task.earlier = any = {FAR, 0};
    for (task.tile = task.earlier_tile = tile; task.earlier_tile > 0 && !task.earlier.high;) {
      p.mask.of_tile<ROWS>(task.batch, --task.earlier_tile * ROWS - p.skew, task.earlier, all);
    }
    while (++tile < tiles && !any.high) p.mask.of_tile<ROWS>(task.batch, tile * ROWS - p.skew, any, all);
    task.later_low = any.low;
  }
  return task;
}

// The schedule runs over `band` tiles of every head before the next `band`, so that the shortest tasks come last.
DEVICE bool take_by_bands(Schedule schedule, int band, int& head, int& tile) {
  int first = 0;
  if (FUSED && !TABLE && band < schedule.tiles) {  // only these have bands, and registers for them
    first = uniform(schedule.ticket) / (schedule.heads * band) * band;
    if (first >= schedule.tiles) return false;
    schedule.ticket -= first * schedule.heads, schedule.tiles = min(band, schedule.tiles - first);
  }
  if (!schedule.take(head, tile)) return false;
  tile += first;
  return true;
}

DEVICE void run_producer(Shared& shared, const TensorMap& held, const TensorMap& held_values, const TensorMap& streamed,
                         const TensorMap& streamed_values, const TensorMap& stats, const Problem& p, Schedule schedule,
                         int band) {
  Cursor<HELD_STAGES> task_at;
  Cursor<STAGES> step_at;

  auto hold = [&](const Task& task, int head) {
    Barrier& full = shared.tasks.acquire(task_at);
    if (elected()) {
      shared.task[task_at.slot] = task;
      full.arrive_expecting(task.steps > 0 ? ROWS * (WIDTH + OWN * VALUE_WIDTH) * sizeof(T) : 0);
      if (task.steps > 0) {
        load_rows(shared.held[task_at.slot], held, full, task.batch, head, task.first);
#if OWN
        load_rows(shared.held_values[task_at.slot], held_values, full, task.batch, head, task.first);
#endif
      }
    }
    task_at.advance();
  };

  int index, tile;
  for (schedule.request(true); take_by_bands(schedule, band, index, tile);) {
    const Task task = plan(p, index, tile, schedule.tiles);
    const int key_head = task.head / p.sharing, held_head = KV_PASS ? key_head : task.head;
    // A single buffer is still in use, so its rows wait in L2, and the first steps are loaded ahead of them.
    const int ahead = HELD_STAGES == 1 ? min(STAGES - 1, task.steps - 1) : 0;
    if (HELD_STAGES == 1 && elected()) {
      prefetch_rows<WIDTH>(held, task.batch, held_head, task.first);
      prefetch_rows<OWN * VALUE_WIDTH>(held_values, task.batch, held_head, task.first);
    }
    if (task.steps == 0) hold(task, held_head), schedule.request();
    Walk walk(p, task);
#pragma unroll 1
    for (int step = 0; step < task.steps; ++step, walk.advance(), step_at.advance()) {
      if (step == ahead) hold(task, held_head);
      if (step == task.steps - 1) schedule.request();
      const int head = KV_PASS ? task.head * p.members + walk.member : key_head;
      Barrier& full = shared.steps.acquire(step_at);
      if (elected()) {
        const Place place = place_at(walk.column, task.earlier, task.later_low);
        shared.step[step_at.slot] = {walk.column, FUSED || DROPOUT ? head << 2 | place.follows | place.ends << 1 : 0};
        full.arrive_expecting(STEP * (WIDTH + VALUE_WIDTH) * sizeof(T) + KV_PASS * sizeof(shared.stats[0]));
        load_rows(shared.streamed[step_at.slot], streamed, full, task.batch, head, walk.column);
        load_rows(shared.streamed_values[step_at.slot], streamed_values, full, task.batch, head, walk.column);
        const int row = 2 * (index * p.members + walk.member);
        if (KV_PASS) load_box(shared.stats[step_at.slot], stats, full, walk.column + p.query_skew, row);
      }
      __syncwarp();
    }
  }
  hold(Task{-1}, 0);
}

// Waits for the next task, and gives its steps.
DEVICE int next_task(Shared& shared, Cursor<HELD_STAGES> at) {
  shared.tasks.wait(at);
  return uniform(shared.task[at.slot].steps);
}

#if FUSED
// Key tiles add to a tile of query gradients in their order. So a task waits only for tasks that were drawn before it,
// and none waits for ever, however few blocks are running.
DEVICE void write_sums(Shared& shared, int writer, float* sums, int* flags, const Problem& p) {
  Cursor<HELD_STAGES> task_at;
  Cursor<WRITERS> turn;
  for (int steps; (steps = next_task(shared, task_at)) >= 0;) {
    const Task task = shared.task[task_at.slot];
    const Span earlier = {uniform(task.earlier.low), uniform(task.earlier.high)};
    const int later_low = uniform(task.later_low), first_head = (task.batch * p.heads + task.head) * p.members;
    shared.tasks.release(task_at);
    Walk walk(p, task);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, turn.advance(), walk.advance()) {
      if (turn.slot != writer) continue;
      const i64 at = i64(first_head + walk.member) * p.pitch + walk.column + p.query_skew;
      shared.sum.write(turn, place_at(walk.column, earlier, later_low), sums + at * WIDTH, flags + (at >> 6),
                       task.earlier_tile + 1, task.tile + 1);
      __syncwarp();
    }
  }
}

// A warpgroup's part of a step's query gradient: half of the columns, or of the rows if there are only 64 columns. It
// needs the grad_scores of both warpgroups, and is made one step late so that they need not keep in step.
struct QueryGradient {
  Shared& shared;
  const int group;
  const Output<T>& output;
  const float scale;
  int* const nan_flag;
  Contributor contributor = {shared.sum, group};
  u32 exchanges = 1;  // their parity
  Step before;

  DEVICE void wait_for_other() { shared.exchanged.wait(exchanges), exchanges ^= 1; }

  DEVICE void start(float (&part)[32], int step, const Tile<ROWS, WIDTH>& keys) {
    multiply_panels<T>(part, shared.grad_scores[~step & 1], STEP > 64 ? group : 0, keys, STEP > 64 ? 0 : group);
  }

  DEVICE void end(float (&part)[32], int step, const Task& task) {
    shared.exchanged.arrive();
    if (step == 0) return;  // there was no step before, and the part is garbage
    contributor.hand_over(part, before.place());
    if (before.place().ends) {
      const int row = before.column + (STEP > 64 ? 64 * group : 0) + fragment_row();
      flag_nan(nan_flag, part);
      output.store(task.batch, before.head(), row, STEP > 64 ? 0 : 64 * group, part, {scale, scale});
    }
  }
};
#endif

// d = a[row : row + 64] b^T, over the first K columns
template <int K, int COLUMNS>
DEVICE void multiply_rows(float (&d)[STEP / 2], const Tile<ROWS, COLUMNS>& a, int row, const Tile<STEP, COLUMNS>& b) {
  const Operand left(a.panel[0], row);
  const Operand right(b.panel[0]);
  begin_product();
#pragma unroll
  for (int k = 0; k < K; k += 16) wgmma<T, 0, 0>(d, left.at(0, k), right.at(0, k), k > 0);
  end_product();
}

// d += a b, for as many columns as d has
template <int N, int COLUMNS>
DEVICE void accumulate_columns(float (&d)[N], u32 (&a)[STEP / 4], const Tile<STEP, COLUMNS>& b) {
  const Operand right(b.panel[0]);
  pin(d), pin(a);
  begin_product();
#pragma unroll
  for (int k = 0; k < STEP; k += 16) wgmma<T, 1>(d, a + k / 4, right.at(k, 0), 1);
  end_product();
}

// Rows are stored 32 columns at a time, so the accumulator is extended to that.
template <int N>
DEVICE void store_gradient(const Output<T>& to, int batch, int head, int row, const float (&values)[N], float scale) {
  float extended[(N + 15) / 16 * 16] = {};
#pragma unroll
  for (int i = 0; i < N; ++i) extended[i] = values[i];
  to.store(batch, head, row, 0, extended, {scale, scale});
}

// The statistics that go with a thread's scores: those of its two rows, or of the streamed columns.
struct Statistics {
  const float* streamed;
  float of_rows[2][2];

  // The lse (0) or the delta (1) for scores[i] and scores[i + 1].
  DEVICE float2 pair(int kind, int i) const {
    const float one = of_rows[kind][i / 2 % 2];
    return KV_PASS ? *reinterpret_cast<const float2*>(streamed + kind * STEP + i / 4 * 8) : make_float2(one, one);
  }
};

DEVICE void run_consumer(Shared& shared, int group, const Problem& p, const float* all_stats, const Output<T>& grad_own,
                         const Output<T>& grad_value, const Output<T>& grad_query, float scale, float factor,
                         float softcap, int* nan_flag, const Dropout& dropout) {
  const Turns<TURNS ? 2 : 0> turns = {group};
  Cursor<HELD_STAGES> task_at;
  Cursor<STAGES> step_at;
#if FUSED
  QueryGradient queries = {shared, group, grad_query, scale, nan_flag};
#endif
  for (int steps; (steps = next_task(shared, task_at)) >= 0;) {
    const Task& task = shared.task[task_at.slot];
    const int row = task.first + 64 * group + fragment_row();
    const Span spans[2] = {p.mask.of_row(task.batch, row), p.mask.of_row(task.batch, row + 8)};
    const Span all = {uniform(task.all.low), uniform(task.all.high)};
    Statistics stats;
    if (!KV_PASS) {
      const float* mine = all_stats + 2LL * (task.batch * p.heads + task.head) * p.pitch + row + p.skew;
      stats = {nullptr, {{mine[0], mine[8]}, {mine[p.pitch], mine[p.pitch + 8]}}};
    }
    DropoutMask<STEP> dropped;
    if (DROPOUT) {
      const int index = task.batch * p.heads + task.head;
      dropped.load_rows(dropout, KV_PASS ? index / p.sharing : index, row, p.mask.length);
    }
    const int first_head = !DROPOUT ? 0 : uniform(task.batch) * (KV_PASS ? p.heads * p.members : p.heads / p.sharing);
    float own_acc[DIM / 2], value_acc[VALUE_DIM / 2];
    clear(own_acc), clear(value_acc);

#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const auto& held = shared.held[task_at.slot];
      const auto& streamed = shared.streamed[step_at.slot];
      const auto& streamed_values = shared.streamed_values[step_at.slot];
      float scores[STEP / 2], grads[STEP / 2];
      u32 weights[STEP / 4], grad_scores[STEP / 4];
      auto start_grads = [&] {
#if OWN
        multiply_rows<VALUE_DIM>(grads, shared.held_values[task_at.slot], 64 * group, streamed_values);
#endif
      };

      shared.steps.wait(step_at);
      const Step now = {uniform(shared.step[step_at.slot].column), uniform(shared.step[step_at.slot].packed)};
      stats.streamed = shared.stats[step_at.slot][0] + fragment_column();
      if (DROPOUT) dropped.load_columns(dropout, first_head + now.head(), now.column, p.mask.other_length);
      float2 first_lse[4];  // read ahead of the GEMMs, which keep shared memory busy
#pragma unroll
      for (int j = 0; j < 4; ++j) first_lse[j] = stats.pair(0, 4 * j);
      if (TURNS == 1 || step == 0) turns.take();
      multiply_rows<DIM>(scores, held, 64 * group, streamed);
      if (!LEAN) start_grads();
      turns.pass();
      wait_for_products<OWN && !LEAN>(scores);

#pragma unroll
      for (int i = 0; i < STEP / 2 * SOFTCAP; ++i) scores[i] = exact_tanh(scores[i] * softcap);
      mask_edges(scores, now.column, spans, all);
#pragma unroll
      for (int i = 0; i < STEP / 2; i += 2) {
        const float2 lse = KV_PASS && i < 16 ? first_lse[i / 4] : stats.pair(0, i);
        const float x = fast_exp2(scores[i] * factor - lse.x), y = fast_exp2(scores[i + 1] * factor - lse.y);
        const Kept kept = EARLY && VALUES ? dropped.next_pair(dropout, i) : Kept{true, true};
        if (EARLY) weights[i / 2] = rounded<T>(kept.x ? x : 0.0f, kept.y ? y : 0.0f);
        // A masked score is -inf, which the cap's derivative must not turn into NaN.
        scores[i] = SOFTCAP ? x * fmaxf(1.0f - scores[i] * scores[i], 0.0f) : x;
        scores[i + 1] = SOFTCAP ? y * fmaxf(1.0f - scores[i + 1] * scores[i + 1], 0.0f) : y;
      }
      if (TURNS == 2 && !OWN) turns.take();
      if (VALUES && EARLY) accumulate_columns(value_acc, weights, streamed_values);
      if (OWN) {
        if (LEAN) start_grads(), wait_for_products<0>(grads, weights);
        else pin(scores), wait_for_products<VALUES && EARLY>(grads);
#pragma unroll
        for (int i = 0; i < STEP / 2; i += 2) {
          const float2 weight = LEAN ? get_pair(Pack<T, 2>{weights[i / 2]}, 0) : make_float2(scores[i], scores[i + 1]);
          const float2 delta = stats.pair(1, i);
          const Kept kept = dropped.next_pair(dropout, i);
          const float share = DROPOUT ? dropout.kept_share : 1.0f;  // `scale` divides by it again
          grad_scores[i / 2] = rounded<T>(weight.x * ((kept.x ? grads[i] : 0.0f) - delta.x * share),
                                          weight.y * ((kept.y ? grads[i + 1] : 0.0f) - delta.y * share));
          if (!EARLY) weights[i / 2] = rounded<T>(kept.x ? weight.x : 0.0f, kept.y ? weight.y : 0.0f);
        }
      }
#if FUSED
      float part[32];
      queries.wait_for_other();
      store_tile(shared.grad_scores[step & 1], 64 * group, grad_scores);
#endif
      if (TURNS == 2 && OWN) turns.take();
      if (VALUES && !EARLY) accumulate_columns(value_acc, weights, streamed_values);
#if FUSED
      queries.start(part, step, held);
#endif
      if (OWN) accumulate_columns(own_acc, grad_scores, streamed);
      if (TURNS == 2 && step == steps - 1) turns.pass();
#if FUSED
      fence_shared_for_async();
      wait_for_products<1>(part);
      queries.end(part, step, task);
      queries.before = now;
#endif
      wait_for_products<0>();
      if (OWN) pin(own_acc);
      if (VALUES) pin(value_acc);
      shared.steps.release(step_at);
    }

#if FUSED
    if (steps) {
      float part[32];
      queries.wait_for_other();
      queries.start(part, steps, shared.held[task_at.slot]);
      wait_for_products<0>(part);
      queries.end(part, steps, task);
    }
#endif
    const int batch = task.batch, head = task.head, first = task.first + 64 * group;
    shared.tasks.release(task_at);
    if (OWN) flag_nan(nan_flag, own_acc);
    if (VALUES) flag_nan(nan_flag, value_acc);
    if (OWN) store_gradient(grad_own, batch, head, first + fragment_row(), own_acc, scale);
    const float value_scale = DROPOUT ? __fdividef(1.0f, dropout.kept_share) : 1.0f;
    if (VALUES) store_gradient(grad_value, batch, head, first + fragment_row(), value_acc, value_scale);
  }
}

DEVICE int skew_of(const int* end, int length) { return TABLE && end ? uniform(-min(*end, length) & (ROWS - 1)) : 0; }

extern "C" __global__ void __launch_bounds__(384, 1) attention_backward(
    const __grid_constant__ TensorMap held, const __grid_constant__ TensorMap held_values,
    const __grid_constant__ TensorMap streamed, const __grid_constant__ TensorMap streamed_values,
    const __grid_constant__ TensorMap stats_map, const float* stats, int pitch, float* sums, int* flags,  //
    T* own, i64 own_batch, i64 own_head, i64 own_row, int own_columns,                                    //
    T* value, i64 value_batch, i64 value_head, i64 value_row, int value_columns,                          //
    T* query, i64 query_batch, i64 query_head, i64 query_row, int query_columns,                          //
    const int* table, int before, int after, int length, int other_length, const int* end, const int* query_end,
    int* counter, int batches, int tiles, int heads, int members, int sharing, int by_member, int band, int section,
    int last_section, float scale, float factor, float softcap, int* nan_flag DROPOUT_PARAMETERS) {
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  if (threadIdx.x == 0) {
    shared.tasks.init(256 + FUSED * 32 * WRITERS), shared.steps.init(256);
#if FUSED
    shared.sum.init(), shared.exchanged.init(256);
#endif
    fence_shared_for_async();
  }
  __syncthreads();
  wait_for_previous_kernel();
  const Mask mask = {table, before, after, length, other_length};
  const int skew = skew_of(end, length), query_skew = KV_PASS ? skew_of(query_end, other_length) : 0;
  const Problem problem = {mask, heads, KV_PASS ? members : 1, sharing, KV_PASS && by_member, skew, query_skew, pitch};
  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    give_up_registers<24>();
    const Schedule schedule = {counter, batches * heads, tiles, section, last_section};
    if (warp == 0) {
      run_producer(shared, held, held_values, streamed, streamed_values, stats_map, problem, schedule, band);
    }
#if FUSED
    else write_sums(shared, warp - 1, sums, flags, problem);
#endif
  } else {
    take_registers<240>();
    run_consumer(shared, warp / 4 - 1, problem, stats, {own, own_batch, own_head, own_row, length, own_columns},
                 {value, value_batch, value_head, value_row, length, value_columns},
                 {query, query_batch, query_head, query_row, other_length, query_columns}, scale, factor, softcap,
                 nan_flag, {DROPOUT_FIELDS});
  }
}
static_assert(sizeof(Shared) <= 227 * 1024);
