// Attention for a few queries per sequence, where reading the cache takes all the time.
//
// The runs of 16 keys of all sequences form one list, cut into equal parts. A block takes one part for HEADS strips: 16
// rows (token, head) each, of adjacent key heads. `merge` joins the parts of each sequence.
//
// Warps: all alike, PHASES to a strip. Each takes every PHASES-th run through a cp.async ring of its own, which runs on
// across sequences.
// Barriers: __syncthreads() alone, after a sequence's queries are stored and before the sum over the warps.
#pragma once
#include "_shared/common/warp_mma.cuh"
#include "paged_attention/sm90/ragged_common.cuh"

constexpr int PHASES = WARPS / HEADS, RUN_BYTES = RUN * DIM * 2;

struct Sequence {
  int first_run, token, count, length;
};

struct Shared {
  char stage[WARPS][STAGES][2 * RUN_BYTES];  // keys, then values; or a warp's 16 rows of results
  uint4 queries[HEADS * 16][DIM / 8];
  float2 softmax[WARPS][16];                 // peak and sum
  int results[WARPS];                        // the stage that holds the results
  Sequence sequence[MAX_BATCH + 1];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

DEVICE int lowest_key(const Sequence& sequence, int left) { return first_seen(sequence.length - sequence.count, left); }

// The sequence that holds this run.
DEVICE int sequence_of(const Shared& shared, int batch, int run) {
  int low = 0;
  for (int high = batch; high - low > 1;) {
    const int middle = (low + high) / 2;
    if (shared.sequence[middle].first_run <= run) low = middle;
    else high = middle;
  }
  return low;
}

// Fills shared.sequence. Returns whether one of this thread's lengths was out of range.
DEVICE bool list_sequences(Shared& shared, const int* seq_lens, const int* offsets, int batch, int capacity, int left) {
  bool wrong = false;
#pragma unroll 1
  for (int b = threadIdx.x; b < batch; b += 32 * WARPS) {
    Sequence sequence = {0, offsets[b], offsets[b + 1] - offsets[b], seq_lens[b]};
    if ((u32)sequence.length > (u32)capacity) wrong |= sequence.count > 0, sequence.length = 0;
    if (sequence.count > 0) sequence.first_run = (sequence.length + RUN - 1) / RUN - lowest_key(sequence, left) / RUN;
    shared.sequence[b] = sequence;
  }
  __syncthreads();
  if (threadIdx.x < 32) {
    int total = 0;
#pragma unroll 1
    for (int base = 0; base < batch; base += 32) {
      const int b = base + threadIdx.x, runs = b < batch ? shared.sequence[b].first_run : 0;
      int through = runs;
#pragma unroll
      for (int step = 1; step < 32; step *= 2) {
        const int before = __shfl_up_sync(~0u, through, step);
        if (threadIdx.x >= step) through += before;
      }
      if (b < batch) shared.sequence[b].first_run = total + through - runs;
      total += __shfl_sync(~0u, through, 31);
    }
    if (threadIdx.x == 0) shared.sequence[batch].first_run = total;
  }
  __syncthreads();
  return wrong;
}

// Part p of sequence b fills the slot p + b of `partial` [slots, strips, 16, DIM] and `softmax` [slots, strips, 16].
// `spans` gets each sequence's first slot, number of slots, first token and number of tokens.
extern "C" __global__ void __launch_bounds__(32 * WARPS, 1)
    decode(const ELEMENT* query, const ELEMENT* key_cache, const ELEMENT* value_cache, const int* table,
           const int* seq_lens, const int* offsets, float* partial, float2* softmax, int4* spans, i64 token_stride,
           i64 query_head_stride, i64 key_page_stride, i64 key_slot_stride, i64 key_head_stride, i64 value_page_stride,
           i64 value_slot_stride, i64 value_head_stride, int batch, int kv_heads, int pages, int page_size,
           int max_pages, int left, float factor, float cap_factor) {
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const int first_head = blockIdx.x * HEADS % kv_heads, first_row = blockIdx.x * HEADS / kv_heads * 16;
  const int head = first_head + warp % HEADS, phase = warp / HEADS;
  if (warp == WARPS - 1) prefetch_table(table, (i64)batch * max_pages, blockIdx.y * 32 + lane);
  let_next_kernel_start();
  const bool wrong_length = list_sequences(shared, seq_lens, offsets, batch, max_pages * page_size, left);
  const int total = shared.sequence[batch].first_run, share = max((total + gridDim.y - 1) / gridDim.y, 1u);
  const int begin = min((int)blockIdx.y * share, total), end = min(begin + share, total);

  // Each lane looks up one of the warp's next 32 runs: where it starts, and which of its keys to read.
  bool wrong_page = false;
  i64 key_start = 0, value_start = 0;
  u32 wanted = 0;
  int requested = 0, free_stage = 0;
  const auto request = [&] {
    const int run = begin + phase + requested * PHASES;
    if (run < end) {
      const int ahead = run + lane * PHASES;
      if (requested % 32 == 0 && ahead < end) {
        const int b = sequence_of(shared, batch, ahead);
        const Sequence sequence = shared.sequence[b];
        const int lowest = lowest_key(sequence, left), key = (lowest / RUN + ahead - sequence.first_run) * RUN;
        const int entry = (u32)key / page_size, slot = key - entry * page_size;
        int page = table[(i64)b * max_pages + entry];
        wanted = (1u << min(sequence.length - key, RUN)) - (1u << max(lowest - key, 0));
        if ((u32)page >= (u32)pages) wrong_page = true, page = 0, wanted = 0;
        key_start = page * key_page_stride + slot * key_slot_stride + head * key_head_stride;
        value_start = page * value_page_stride + slot * value_slot_stride + head * value_head_stride;
      }
      const int half = lane / 16, piece = lane % 16, source = requested % 32;
      const ELEMENT* keys = key_cache + __shfl_sync(~0u, key_start, source) + half * key_slot_stride + piece * 8;
      const ELEMENT* values =
          value_cache + __shfl_sync(~0u, value_start, source) + half * value_slot_stride + piece * 8;
      const u32 rows = __shfl_sync(~0u, wanted, source) >> half;
      const u32 to = shared_address(shared.stage[warp][free_stage]) + half * 256;
#pragma unroll
      for (int row = 0; row < RUN; row += 2) {
        copy_or_zero<true>(to + row * 256 + (piece ^ (row % 8 + half)) * 16, keys + row * key_slot_stride,
                           rows >> row & 1);
      }
#pragma unroll
      for (int row = 0; row < RUN; row += 2) {
        copy_or_zero<true>(to + RUN_BYTES + row * 256 + (piece ^ (row % 8 + half)) * 16,
                           values + row * value_slot_stride, rows >> row & 1);
      }
    }
    commit_copies();
    ++requested;
    free_stage = free_stage == STAGES - 1 ? 0 : free_stage + 1;
  };

  // The threads carry the next sequence's queries to shared memory, in pieces of 16 bytes.
  constexpr int PIECES = HEADS * 8 / WARPS;
  uint4 next_queries[PIECES] = {};
  const auto load_queries = [&](int b) {
    const Sequence sequence = shared.sequence[b];
#pragma unroll
    for (int i = 0; i < PIECES; ++i) {
      const int place = threadIdx.x / 16 + i * 2 * WARPS, row = first_row + place % 16;
      const int token = sequence.token + min(row / GROUP, sequence.count - 1);
      const int query_head = (first_head + place / 16) * GROUP + row % GROUP;
      const ELEMENT* from = query + token * token_stride + query_head * query_head_stride;
      next_queries[i] = __ldg(reinterpret_cast<const uint4*>(from) + lane % 16);
    }
  };
  int b = sequence_of(shared, batch, begin);
  if (begin < end) load_queries(b);
#pragma unroll 1
  for (int stage = 1; stage < STAGES; ++stage) request();

  if (blockIdx.x == 0 && blockIdx.y == gridDim.y - 1) {
#pragma unroll 1
    for (int i = threadIdx.x; i < batch; i += 32 * WARPS) {
      const Sequence sequence = shared.sequence[i];
      const int after = shared.sequence[i + 1].first_run, part = sequence.first_run / share;
      const int parts = after > sequence.first_run ? (after - 1) / share - part + 1 : 0;
      spans[i] = make_int4(part + i, parts, sequence.token, sequence.count);
    }
  }

  int run = begin + phase;
  for (int reached = begin; reached < end;) {
    const Sequence sequence = shared.sequence[b];
    const i64 first_strip = ((i64)(blockIdx.y + b) * gridDim.x + blockIdx.x) * HEADS;
    reached = min(shared.sequence[b + 1].first_run, end);
#pragma unroll
    for (int i = 0; i < PIECES; ++i) {
      const int place = threadIdx.x / 16 + i * 2 * WARPS;
      shared.queries[place][lane % 16 ^ place % 8] = next_queries[i];
    }
    __syncthreads();
    u32 queries[DIM / 16][4];
#pragma unroll
    for (int k = 0; k < DIM / 16; ++k) {
      const uint4* row = shared.queries[warp % HEADS * 16 + lane % 16];
      load_matrices(queries[k], shared_address(row + ((2 * k + lane / 16) ^ lane % 8)));
    }
    if (reached < end) b = sequence_of(shared, batch, reached), load_queries(b);

    float out[DIM / 2], peak[2] = {MINUS_INFINITY, MINUS_INFINITY}, sum[2] = {};
    clear(out);
#pragma unroll 1
    for (; run < reached; run += PHASES) {
      __syncwarp();
      request();
      wait_for_copies<STAGES - 1>();
      __syncwarp();
      const u32 stage = shared_address(shared.stage[warp][free_stage]);
      float scores[8] = {};
#pragma unroll
      for (int k = 0; k < DIM / 16; ++k) {
        u32 keys[4];
        load_matrices(keys, stage + (lane % 8 + lane / 16 * 8) * 256 + ((2 * k + lane / 8 % 2) ^ lane % 8) * 16);
        mma<ELEMENT>(scores, queries[k], keys), mma<ELEMENT>(scores + 4, queries[k], keys + 2);
      }
      const int key = (lowest_key(sequence, left) / RUN + run - sequence.first_run) * RUN + fragment_column();
      float decay[2];
      u32 weights[4];
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const int last = sequence.length - sequence.count + (first_row + lane / 4 + 8 * h) / GROUP - key;
        float x[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int column = i / 2 * 8 + i % 2;
          const float score = scores[i / 2 * 4 + 2 * h + i % 2];
          x[i] = (CAPPED ? exact_tanh(score * cap_factor) : score) * factor;
          if (column > last || (WINDOW && column < last - left)) x[i] = MINUS_INFINITY;
        }
        const float top = fmaxf(peak[h], row_max(fmaxf(fmaxf(x[0], x[1]), fmaxf(x[2], x[3])))), base = finite_peak(top);
        decay[h] = fast_exp2(peak[h] - base), peak[h] = top;
#pragma unroll
        for (int i = 0; i < 4; ++i) x[i] = fast_exp2(x[i] - base);
        sum[h] = sum[h] * decay[h] + (x[0] + x[1]) + (x[2] + x[3]);
        weights[h] = rounded<ELEMENT>(x[0], x[1]), weights[2 + h] = rounded<ELEMENT>(x[2], x[3]);
      }
      scale_rows(out, decay);
#pragma unroll
      for (int j = 0; j < DIM / 16; ++j) {
        u32 values[4];
        load_transposed(values, stage + RUN_BYTES + lane % 16 * 256 + ((2 * j + lane / 16) ^ lane % 8) * 16);
        mma<ELEMENT>(out + 8 * j, weights, values), mma<ELEMENT>(out + 8 * j + 4, weights, values + 2);
      }
    }

    // The stage that a warp read last is free, and takes its results, swizzled in groups of 8 columns.
    __syncwarp();
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int row = lane / 4 + 8 * h;
      float2* to = reinterpret_cast<float2*>(shared.stage[warp][free_stage]) + row * (DIM / 2) + lane % 4;
#pragma unroll
      for (int j = 0; j < DIM / 8; ++j) to[(j ^ row % 4) * 4] = make_float2(out[4 * j + 2 * h], out[4 * j + 2 * h + 1]);
      const float whole = row_sum(sum[h]);
      if (lane % 4 == 0) shared.softmax[warp][row] = make_float2(peak[h], whole);
    }
    if (lane == 0) shared.results[warp] = free_stage;
    __syncthreads();
#pragma unroll 2
    for (int i = 0; i < 16 / PHASES; ++i) {
      const int row = phase + i * PHASES, strip = warp % HEADS;
      float top = MINUS_INFINITY, whole = 0.0f;
#pragma unroll
      for (int p = 0; p < PHASES; ++p) top = fmaxf(top, shared.softmax[strip + p * HEADS][row].x);
      float4 joined = {};
#pragma unroll
      for (int p = 0; p < PHASES; ++p) {
        const int w = strip + p * HEADS;
        const float weight = fast_exp2(shared.softmax[w][row].x - finite_peak(top));
        const float4 x =
            reinterpret_cast<const float4*>(shared.stage[w][shared.results[w]])[row * 32 + (lane ^ row % 4 * 2)];
        whole += weight * shared.softmax[w][row].y;
        joined.x += weight * x.x, joined.y += weight * x.y, joined.z += weight * x.z, joined.w += weight * x.w;
      }
      reinterpret_cast<float4*>(partial)[((first_strip + strip) * 16 + row) * 32 + lane] = joined;
      if (lane == 0) softmax[(first_strip + strip) * 16 + row] = make_float2(top, whole);
    }
  }
  if (wrong_length && blockIdx.x == 0 && blockIdx.y == 0) reject_length();
  if (wrong_page) reject_page();
}

// A block joins the parts of one strip of one sequence, with 16 lanes to a row.
extern "C" __global__ void __launch_bounds__(256, 1)
    merge(const float* partial, const float2* softmax, const int4* spans, const SINK* sinks,
          ELEMENT* output, float* lse, int tokens, int kv_heads) {
  constexpr int AT_ONCE = HEADS < 4 ? 4 : 8;
  const int row = blockIdx.y / kv_heads * 16 + threadIdx.x / 16, piece = threadIdx.x % 16;
  const int head = blockIdx.y % kv_heads * GROUP + row % GROUP, heads = kv_heads * GROUP;
  wait_for_previous_kernel();
  const int4 span = spans[blockIdx.x];
  const int begin = spans[0].z;
  const int4 last = spans[gridDim.x - 1];
  if (row / GROUP < span.w) {
    const float sink = sink_of(sinks, head);
    float out[8] = {}, peak = MINUS_INFINITY, sum = 0.0f;
#pragma unroll 1
    for (int first = 0; first < span.y; first += AT_ONCE) {
      float2 state[AT_ONCE];
      Pack<float, 8> x[AT_ONCE];
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) {
        const i64 slot = span.x + min(first + i, span.y - 1);
        const i64 index = (slot * gridDim.y + blockIdx.y) * 16 + threadIdx.x / 16;
        state[i] = softmax[index], x[i] = reinterpret_cast<const Pack<float, 8>*>(partial)[index * 16 + piece];
        if (first + i >= span.y) state[i].x = MINUS_INFINITY;
      }
      float top = peak;
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) top = fmaxf(top, state[i].x);
      const float base = finite_peak(top), decay = fast_exp2(peak - base);
      peak = top, sum *= decay;
#pragma unroll
      for (int j = 0; j < 8; ++j) out[j] *= decay;
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) {
        const float weight = fast_exp2(state[i].x - base);
        sum += weight * state[i].y;
#pragma unroll
        for (int j = 0; j < 8; ++j) out[j] += weight * __uint_as_float(x[i].word[j]);
      }
    }
    const float2 result = finish_row(peak, sum, sink);
    const i64 index = (i64)(span.z + row / GROUP) * heads + head;
    Pack<ELEMENT, 8> pack;
#pragma unroll
    for (int j = 0; j < 4; ++j) set_pair(pack, j, out[2 * j] * result.x, out[2 * j + 1] * result.x);
    reinterpret_cast<Pack<ELEMENT, 8>*>(output)[index * 16 + piece] = pack;
    if (piece == 0) lse[index] = result.y;
  }
  fill_unowned(output, lse, sinks, begin, last.z + last.w, tokens, heads,
               (blockIdx.y * gridDim.x + blockIdx.x) * 256 + threadIdx.x, gridDim.x * gridDim.y * 256);
}
