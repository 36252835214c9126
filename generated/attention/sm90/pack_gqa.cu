// Attention forward with the heads of a group packed into the same tasks; pack_gqa.py gives the algorithm.
//
//   Warpgroups 0-1  consumers     Each holds 64 queries. They take turns on the tensor cores (ping-pong).
//   Warp 8          KV producer   One thread loads the tiles of K and of V.
//   Warp 9          scheduler     Takes the next task, tells the others, and loads each consumer's Q.
//
//   kv.full[stage]            The consumers wait. Completed by TMA's bytes.
//   kv.empty[stage]           The KV producer waits. The consumers' warps arrive once wgmma has read the stage.
//   queries.full[consumer]    That consumer waits. Completed by TMA's bytes.
//   queries.empty[consumer]   The scheduler waits. The consumer's threads arrive once Q is in their registers.
//   ranges.full               The KV producer waits for the scheduler.
//   ranges.empty              The scheduler waits. The KV producer arrives near its task's end, so tasks go late.
//   Named barriers 1-2        The turns.
//
// No block waits for another. The macros, beside TABLE of common.cuh:
//
//   T, SINK, SINKS        the types of the elements and of the sinks, and whether the call has those
//   WIDTH, VALUE_WIDTH    the head dimensions, rounded up to 16; TMA pads with zeros
//   STAGES, SHARED_BYTES  of the KV pipeline, and of the launch
#include "_shared/common/softmax.cuh"
#include "_shared/hopper_attention/common.cuh"
#include "attention/sm90/load_tile.cuh"
#include "_shared/hopper_attention/nan_flag.cuh"
#include "_shared/hopper_attention/reset.cuh"

constexpr int BLOCK_M = 64;   // queries of a consumer
constexpr int WARP_M = 16;    // queries of a warp
constexpr int BLOCK_N = 128;  // keys of a step
constexpr int HALF_N = BLOCK_N / 2;
// A step's PV GEMM takes so many keys before the QK GEMM, and the others beside the first exponentials. Where it is
// long enough to cover them, fewer are 1% to 5% faster.
constexpr int EARLY_N = VALUE_WIDTH == 128 ? 32 : HALF_N;
constexpr int CONSUMERS = 2;
constexpr int PANEL = 64, PADDED = 2 * PANEL;  // columns of a TMA box, and of a tile
constexpr int KEY_PANELS = (WIDTH + PANEL - 1) / PANEL, VALUE_PANELS = (VALUE_WIDTH + PANEL - 1) / PANEL;
constexpr float WEIGHT_LIMIT = 32768.0f;  // weights stay below this, which float16 can hold
constexpr float NO_PEAK = -1e38f;         // the peak of a row that has seen nothing
constexpr float LN2 = 0.6931471805599453f;

struct Problem {
  Mask mask;
  int key_heads, group_size;
  int band;     // the fewest tasks that cover some rows for a whole group
  float scale;  // takes a score to base 2
  const SINK* sinks;
  float* lse;
  int* nan_flag;

  // Rows past the last are never stored. They get its span, so that they make no step a masked one.
  DEVICE Span span_of(int batch, int row) const { return mask.of_row(batch, min(row, mask.length - 1)); }
};

// The keys of a task: `count` from `origin` on, a multiple of HALF_N. After the last task it is 0.
struct alignas(16) KeyRange {
  int batch, head, origin, count;
};

// A consumer's share of a task: BLOCK_M queries of one head.
struct alignas(16) Task {
  int batch, head, row, count;
  Span all;  // the keys that all of them see, counted from the origin
  int origin;
};

struct Shared {
  Tile<BLOCK_N, PADDED> stage[STAGES];  // K and V in turn
  Tile<BLOCK_M, PADDED> query[CONSUMERS];
  Tile<BLOCK_M, PADDED> output[CONSUMERS];  // staging buffers
  Task task[CONSUMERS];                     // each travels with its queries
  KeyRange range;
  Ring<STAGES> kv;
  Ring<CONSUMERS> queries;
  Ring<1> ranges;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

DEVICE void store_box(const TensorMap& map, const void* from, int x, int y, int z, int w) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5}], [%1];" ::"l"(&map),
               "r"(shared_address(from)), "r"(x), "r"(y), "r"(z), "r"(w)
               : "memory");
}

DEVICE void run_kv_producer(Shared& shared, const TensorMap& key, const TensorMap& value) {
  Cursor<STAGES> at;
  Cursor<1> range_at;
  while (true) {
    shared.ranges.wait(range_at);
    const KeyRange range = shared.range;
    if (!range.count) return;
    const auto load = [&](const TensorMap& map, int panels, int first) {
      Barrier& full = shared.kv.acquire(at);
      full.arrive_expecting(panels * sizeof(shared.stage[0].panel[0]));
#pragma unroll
      for (int i = 0; i < panels; ++i)
        load_box(shared.stage[at.slot].panel[i], map, full, i * PANEL, range.origin + first, range.head, range.batch);
      at.advance();
    };
    const int top = (range.count - 1) / BLOCK_N * BLOCK_N;
#pragma unroll 1
    for (int first = top; first >= 0; first -= BLOCK_N) {
      if (first == min(top, BLOCK_N)) shared.ranges.release(range_at);
      load(key, KEY_PANELS, first), load(value, VALUE_PANELS, first);
    }
  }
}

// A key head's queries are cut into shares, which are numbered by their rows and then by their head. A task has
// consecutive ones, and the first task the last, since those see most keys. LANES lanes work out each consumer's.
constexpr int LANES = 32 / CONSUMERS;

// `share` is the last of the task's.
DEVICE Task plan_task(const Problem& p, int batch, int key_head, int share) {
  const int lane = threadIdx.x % 32;
  share -= lane / LANES;
  const int row = max(share, 0) / p.group_size * BLOCK_M, head = key_head * p.group_size + max(share, 0) % p.group_size;
  Span any = {FAR, 0}, all = {0, FAR};
#pragma unroll
  for (int i = 0; i < BLOCK_M; i += LANES) {
    const Span span = p.span_of(batch, row + i + lane % LANES);
    any = {min(any.low, span.low), max(any.high, span.high)};
    all = {max(all.low, span.low), min(all.high, span.high)};
  }
#pragma unroll
  for (int bit = 1; bit < LANES; bit *= 2)
    all = {max(all.low, __shfl_xor_sync(~0u, all.low, bit)), min(all.high, __shfl_xor_sync(~0u, all.high, bit))};
  any = {__reduce_min_sync(~0u, any.low), __reduce_max_sync(~0u, any.high)};
  const int count = max(any.high - any.low + HALF_N - 1, HALF_N) / HALF_N * HALF_N, origin = any.high - count;
  // A consumer that is left over gets rows past the last.
  return {batch, head, share < 0 ? p.mask.length : row, count, {all.low - origin, all.high - origin}, origin};
}

// The schedule's tiles are bands, and each task of a band counts as a head. So the heads of a row, which are adjacent
// in memory, are read and written at about the same time.
DEVICE Task next_task(const Problem& p, Schedule& schedule, int& key_head) {
  const int shares = (p.mask.length + BLOCK_M - 1) / BLOCK_M * p.group_size;
  int index, band, share;
  do {
    schedule.request();
    if (!schedule.take(index, band)) return {};
    share = shares - 1 - (band * p.band + index % p.band) * CONSUMERS;
  } while (share < 0);  // the last band may be half empty
  key_head = index / p.band % p.key_heads;
  return plan_task(p, index / p.band / p.key_heads, key_head, share);
}

DEVICE void run_scheduler(Shared& shared, const Problem& p, const TensorMap& query, Schedule schedule) {
  const int lane = threadIdx.x % 32;
  Cursor<CONSUMERS> at;
  for (Cursor<1> range_at;; range_at.advance()) {
    Barrier& range_full = shared.ranges.acquire(range_at);
    int key_head = 0;
    const Task task = next_task(p, schedule, key_head);
    if (lane == 0) shared.range = {task.batch, key_head, task.origin, task.count}, range_full.arrive();
    if (task.count && lane % LANES == 0)
      prefetch_rows<KEY_PANELS * PANEL>(query, task.batch, task.head, task.row);  // the buffers may still be in use
#pragma unroll 1
    for (int group = 0; group < CONSUMERS; ++group, at.advance()) {
      Barrier& full = shared.queries.acquire(at);
      if (lane == group * LANES) {
        shared.task[group] = task;
        full.arrive_expecting(task.count ? KEY_PANELS * sizeof(shared.query[0].panel[0]) : 0);
        for (int panel = 0; panel < KEY_PANELS && task.count; ++panel)
          load_box(shared.query[group].panel[panel], query, full, panel * PANEL, task.row, task.head, task.batch);
      }
      __syncwarp();
    }
    if (!uniform(task.count)) return;
  }
}

// A step runs the PV GEMM of the pending weights and the QK GEMM of the next keys, and then turns those scores into the
// new pending weights.
struct Consumer {
  Shared& shared;
  const Problem& p;
  const TensorMap& output_map;
  const int warp, group;
  const Turns<CONSUMERS> turns;

  Cursor<STAGES> at;
  u32 query_parity = 0;
  Task task = {};
  int first_key = 0;  // of the current step, counted from the task's origin
  Span spans[2];      // of this thread's rows, less the origin and its first column
  u32 query[WIDTH / 4], weights[BLOCK_N / 4];
  float scores[BLOCK_N / 2], output[VALUE_WIDTH / 2];
  float peak[2] = {0.0f, 0.0f};   // a scaled score of the row, at most log2(WEIGHT_LIMIT) below the largest
  float total[2] = {0.0f, 0.0f};  // this thread's part of the sum of the weights

  DEVICE Consumer(Shared& shared, const Problem& p, const TensorMap& output_map, int warp)
      : shared(shared), p(p), output_map(output_map), warp(warp), group(warp / 4), turns(group) {}

  DEVICE Task fetch_task() {
    shared.queries.full[group].wait(query_parity);
    query_parity ^= 1;
    const Task next = shared.task[group];
    load_tile(query, shared.query[group], 0);
    shared.queries.empty[group].arrive();
    const Span all = {uniform(next.all.low), uniform(next.all.high)};
    return {uniform(next.batch), uniform(next.head), uniform(next.row), uniform(next.count), all, next.origin};
  }

  DEVICE void fetch_spans() {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const Span span = p.span_of(task.batch, task.row + fragment_row() + 8 * h);
      spans[h] = {span.low - task.origin - fragment_column(), span.high - task.origin - fragment_column()};
    }
  }

  DEVICE void await_slot() { shared.kv.wait(at); }

  DEVICE u32 take_slot() {
    const u32 slot = at.slot;
    at.advance();
    return slot;
  }

  DEVICE u32 await_keys() { return await_slot(), take_slot(); }

  // This warp is done with the two slots, or with that of the keys.
  DEVICE void release(u32 value_slot, u32 key_slot, bool both = true) {
    const u32 lane = threadIdx.x % 32, address = shared_address(&shared.kv.empty[lane ? value_slot : key_slot]);
    asm volatile("{.reg .pred p; setp.lt.u32 p, %1, %2; @p mbarrier.arrive.shared::cta.b64 _, [%0];}"
                 ::"r"(address), "r"(lane), "r"(both ? 2 : 1)
                 : "memory");
  }

  // The descriptor of a slot from a row and a column on.
  DEVICE i64 operand(u32 slot, int row, int column) const {
    constexpr u32 PANEL_BYTES = Tile<BLOCK_N, PADDED>::PANEL_BYTES;
    const u32 start = shared_address(shared.stage) % (1 << 18) / 16 + slot * (sizeof(shared.stage[0]) / 16);
    const u32 offset = column / PANEL * PANEL_BYTES + row * 128 + column % PANEL * 2;
    return 1LL << 62 | 64LL << 32 | (start + offset / 16 + (PANEL_BYTES / 16 << 16));
  }

  template <int FROM, int TO>
  DEVICE void issue_pv(u32 slot, bool add) {
#pragma unroll
    for (int k = FROM; k < TO; k += 16) wgmma<T, 1>(output, weights + k / 4, operand(slot, k, 0), add || k > 0);
  }

  template <int KEYS>
  DEVICE void issue_qk(u32 slot) {
    auto& result = reinterpret_cast<float(&)[KEYS / 2]>(scores);
#pragma unroll
    for (int k = 0; k < WIDTH; k += 16) wgmma<T, 0>(result, query + k / 4, operand(slot, 0, k), k > 0);
  }

  template <int KEYS>
  DEVICE void pin_scores() {
    pin(reinterpret_cast<float(&)[KEYS / 2]>(scores));
  }

  // Hides the keys ABOVE each row's span, or those below it, among the HALF_N from FROM on.
  template <int FROM, bool ABOVE>
  DEVICE void hide() {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int edge = (ABOVE ? spans[h].high : spans[h].low) - first_key;
#pragma unroll
      for (int column = FROM; column < FROM + HALF_N; column += 8) {
        if ((column >= edge) == ABOVE) scores[column / 2 + 2 * h] = MINUS_INFINITY;
        if ((column + 1 >= edge) == ABOVE) scores[column / 2 + 2 * h + 1] = MINUS_INFINITY;
      }
    }
  }

  template <int FROM>
  DEVICE void mask() {
    if (first_key + FROM + HALF_N > task.all.high) hide<FROM, true>();
    if (first_key + FROM < task.all.low) hide<FROM, false>();
  }

  DEVICE float weight(int i) const { return fast_exp2(fmaf(scores[i], p.scale, -peak[i / 2 % 2])); }

  DEVICE void keep_pair(int i, float x, float y, float (&sum)[2]) {
    sum[i % 2] = i < 2 ? x + y : sum[i % 2] + (x + y);
    weights[i] = rounded<T>(x, y);
  }

  template <int FROM, int TO>
  DEVICE void exponentiate(float (&sum)[2]) {
#pragma unroll
    for (int i = FROM / 4; i < TO / 4; ++i) {
      const float x = weight(2 * i), y = weight(2 * i + 1);
      keep_pair(i, x, y, sum);
    }
  }

  // The largest scaled score of row h among the first KEYS keys.
  template <int KEYS>
  DEVICE float largest(int h) const {
    float most = fmaxf(scores[2 * h], scores[2 * h + 1]);
#pragma unroll
    for (int i = 4 + 2 * h; i < KEYS / 2; i += 4) most = fmaxf(most, fmaxf(scores[i], scores[i + 1]));
    return row_max(most) * p.scale;
  }

  // Accepts the weights of this step, or redoes them from the true peaks if any may be too large.
  template <int KEYS>
  DEVICE void rescale_if_needed(float (&sum)[2]) {
    if (__builtin_expect(__any_sync(~0u, fmaxf(sum[0], sum[1]) > WEIGHT_LIMIT), 0)) {
      float factor[2];
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const float raised = fmaxf(peak[h], largest<KEYS>(h));
        factor[h] = fast_exp2(peak[h] - raised);
        peak[h] = raised, total[h] *= factor[h];
      }
      scale_rows(output, factor);
      exponentiate<0, KEYS>(sum);
    }
    total[0] += sum[0], total[1] += sum[1];
  }

  // Another document's NaN or infinity can only come from a value, and then spoils its column in every row of the
  // warpgroup. So one of a thread's two rows is enough to find it.
  DEVICE void look_for_nan() {
    float zeros[2] = {0.0f, 0.0f};
#pragma unroll
    for (int i = 0; i < VALUE_WIDTH / 4; ++i) zeros[i % 2] = fmaf(output[i / 2 * 4 + i % 2], 0.0f, zeros[i % 2]);
    flag_nan(p.nan_flag, zeros);
  }

  // Normalises the output into this warp's rows of shared memory. Gives the lse of row threadIdx.x % 2.
  DEVICE float stage_output(int head) {
    float sum[2] = {row_sum(total[0]), row_sum(total[1])}, inverse[2], logarithm;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      float decay = 1.0f;
      if (SINKS) {
        const float sink = widened(p.sinks[head]) * LOG2E, raised = fmaxf(peak[h], sink);
        decay = fast_exp2(peak[h] - raised);
        peak[h] = raised, sum[h] = sum[h] * decay + fast_exp2(sink - raised);
      }
      asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse[h]) : "f"(sum[h] ? sum[h] : 1.0f));
      inverse[h] *= decay;
    }
    look_for_nan();
    u32 pairs[PADDED / 4] = {};
#pragma unroll
    for (int i = 0; i < VALUE_WIDTH / 4; ++i)
      pairs[i] = rounded<T>(output[2 * i] * inverse[i % 2], output[2 * i + 1] * inverse[i % 2]);
    store_tile(shared.output[group], 0, pairs);
    const bool lower = threadIdx.x % 2;
    asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(logarithm) : "f"(lower ? sum[1] : sum[0]));
    return (logarithm + (lower ? peak[1] : peak[0])) * LN2;
  }

  DEVICE void send_output(const Task& done, float row_lse) {
    fence_shared_for_async();
    __syncwarp();
    const int row = warp % 4 * WARP_M;
    if (elected()) {
#pragma unroll
      for (int panel = 0; panel < VALUE_PANELS; ++panel) {
        const char* from = shared.output[group].panel[panel] + row * 128;
        store_box(output_map, from, panel * PANEL, done.row + row, done.head, done.batch);
      }
    }
    const int h = threadIdx.x % 4, mine = done.row + fragment_row() + 8 * h;
    if (h < 2 && mine < p.mask.length)
      p.lse[i64(done.batch * p.key_heads * p.group_size + done.head) * p.mask.length + mine] = row_lse;
    __syncwarp();
  }

  DEVICE void await_staging() {
    wait_for_store_reads();
    __syncwarp();
  }

  // The GEMMs of a task's first step, on KEYS keys. PENDING weights are left from the task before.
  template <int PENDING, int KEYS>
  DEVICE void first_gemms(bool add) {
    const u32 value_slot = PENDING ? take_slot() : 0, key_slot = await_keys();
    turns.take();
    begin_product();
    issue_pv<0, PENDING>(value_slot, add);
    issue_qk<KEYS>(key_slot);
    turns.pass();
    end_product();
    fetch_spans();
    await_staging();
    wait_for_products<0>(output);
    pin_scores<KEYS>();
    release(value_slot, key_slot, PENDING > 0);
  }

  // The first step of a task, which also finishes the task before.
  template <int KEYS>
  DEVICE void first_step(const Task& done) {
    if (done.count > HALF_N) first_gemms<BLOCK_N, KEYS>(done.count > BLOCK_N);
    else if (done.count) first_gemms<HALF_N, KEYS>(false);
    else first_gemms<0, KEYS>(false);
    mask<0>();
    if (KEYS == BLOCK_N) mask<HALF_N>();
    const float row_lse = stage_output(done.head);
#pragma unroll
    for (int h = 0; h < 2; ++h) peak[h] = fmaxf(largest<16>(h), NO_PEAK), total[h] = 0.0f;
    float sum[2];
    exponentiate<0, KEYS>(sum);
    rescale_if_needed<KEYS>(sum);
    if (done.count) send_output(done, row_lse);
    await_slot();
  }

  // A later step. MASKED says whether the keys may need a mask.
  template <int PENDING, bool MASKED>
  DEVICE void step(bool add) {
    constexpr bool LATE = PENDING == BLOCK_N;  // whether some of the PV GEMM follows the QK GEMM
    first_key -= BLOCK_N;
    const u32 value_slot = take_slot(), key_slot = await_keys();
    turns.take();
    begin_product();
    issue_pv<0, LATE ? EARLY_N : PENDING>(value_slot, add);
    issue_qk<BLOCK_N>(key_slot);
    if (!LATE) turns.pass();
    end_product();
    if (LATE) {
      issue_pv<EARLY_N, BLOCK_N>(value_slot, add);
      turns.pass();
      end_product();
    }
    wait_for_products<LATE>(scores);
    if (!LATE) pin(output), release(value_slot, key_slot), await_slot();

    float sum[2];
    if (MASKED) mask<0>(), mask<HALF_N>();
    exponentiate<0, EARLY_N>(sum);
    constexpr int WAITING = (HALF_N - EARLY_N) / 2;  // weights whose registers the PV GEMM still reads
    float waiting[WAITING ? WAITING : 1];
#pragma unroll
    for (int i = 0; i < WAITING; ++i) waiting[i] = weight(EARLY_N / 2 + i);
    if (LATE && WAITING) pin(waiting);
    if (LATE) pin(sum), await_slot(), wait_for_products<0>(output, weights), release(value_slot, key_slot);
    if (LATE && WAITING) pin(waiting);
#pragma unroll
    for (int i = 0; i < WAITING; i += 2) keep_pair(EARLY_N / 4 + i / 2, waiting[i], waiting[i + 1], sum);
    exponentiate<HALF_N, BLOCK_N>(sum);
    rescale_if_needed<BLOCK_N>(sum);
  }

  template <int PENDING>
  DEVICE void last_step() {
    const u32 value_slot = take_slot();
    await_staging();
    turns.take();
    begin_product();
    issue_pv<0, PENDING>(value_slot, task.count > BLOCK_N);
    end_product();
    if (group == 0) turns.pass();  // nobody would take the other's
    wait_for_products<0>(output);
    send_output(task, stage_output(task.head));
    wait_for_store_reads();
  }

  DEVICE void run() {
    clear(output), clear(scores);
    Task next = fetch_task();
    if (!next.count) {
      if (group == 0) turns.take();
      return;
    }
    do {
      const Task done = task;
      task = next;
      first_key = (task.count - 1) / BLOCK_N * BLOCK_N;
      bool add = false;
      if (task.count - first_key > HALF_N) {
        first_step<BLOCK_N>(done);
      } else {
        first_step<HALF_N>(done);
        if (first_key) step<HALF_N, true>(add), add = true;
      }
      while (first_key) {
        if (first_key > task.all.high || first_key - BLOCK_N < task.all.low) {
          step<BLOCK_N, true>(add), add = true;
        } else {
          do step<BLOCK_N, false>(add), add = true;
          while (first_key - BLOCK_N >= task.all.low);
        }
      }
      next = fetch_task();
    } while (next.count);
    task.count > HALF_N ? last_step<BLOCK_N>() : last_step<HALF_N>();
  }
};

extern "C" __global__ void __launch_bounds__(128 * (CONSUMERS + 1), 1)
    attention_forward_pack_gqa(const __grid_constant__ TensorMap query, const __grid_constant__ TensorMap key,
                               const __grid_constant__ TensorMap value, const __grid_constant__ TensorMap output,
                               const int* table, int before, int after, int length, int key_length,  //
                               int key_heads, int group_size, int band, float scale, const SINK* sinks, float* lse,
                               int* nan_flag, int* counter, int batches, int bands, int section, int last_section) {
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  const Mask mask = {table, before, after, length, key_length};
  const Problem problem = {mask, key_heads, group_size, band, scale, sinks, lse, nan_flag};
  const int warp = uniform(threadIdx.x / 32), group = warp / 4;
  if (threadIdx.x == 0) {
    shared.kv.init(CONSUMERS * 4), shared.queries.init(128), shared.ranges.init(1);
    fence_shared_for_async();
  }
  if (threadIdx.x == 32) prefetch_map(query), prefetch_map(key), prefetch_map(value), prefetch_map(output);
  __syncthreads();
  wait_for_previous_kernel();
  if (group == CONSUMERS) {
    give_up_registers<40>();
    const Schedule schedule = {counter, batches * key_heads * band, bands, section, last_section};
    if (warp % 4 == 0 && elected()) run_kv_producer(shared, key, value);
    if (warp % 4 == 1) run_scheduler(shared, problem, query, schedule);
  } else {
    take_registers<232>();
    Consumer consumer(shared, problem, output, warp);
    consumer.run();
  }
}
