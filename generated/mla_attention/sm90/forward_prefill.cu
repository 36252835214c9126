// Causal attention of many queries.
//
// If FEW, `attend_few` does it all, and few_rows.cuh gives its warps' roles and its barriers.
// Otherwise `prepare` checks the inputs, sorts the work and gathers the keys. three_groups.cuh gives the warps' roles
// and the barriers of `attend_rows`, in which warp 0 first lists the block's items.
#include "mla_attention/sm90/latent_common.cuh"

struct Sequence {
  int start, count, length;
  bool bad;

  DEVICE Sequence(const int* cu_seq_q, const int* seq_lens, int index, int capacity) {
    start = __ldg(cu_seq_q + index), count = __ldg(cu_seq_q + index + 1) - start, length = __ldg(seq_lens + index);
    bad = count > 0 && u32(length) > u32(capacity);
    if (bad || count <= 0) length = 0;
  }
};

// Fills the rows that belong to no sequence. Each block lends WARPS warps, of which this is `warp`.
template <int WARPS>
DEVICE void clear_rows(ELEMENT* output, float* lse, int first_token, int last_token, int tokens, int warp) {
  const i64 before = i64(first_token) * HEADS, between = i64(last_token - first_token) * HEADS;
  const i64 block = blockIdx.y * gridDim.x + blockIdx.x, step = i64(WARPS) * gridDim.x * gridDim.y;
#pragma unroll 1
  for (i64 i = block * WARPS + warp; i < i64(tokens) * HEADS - between; i += step) {
    const i64 row = i < before ? i : i + between;
    uint4* to = reinterpret_cast<uint4*>(output + row * 512) + threadIdx.x % 32;
    to[0] = to[32] = make_uint4(0, 0, 0, 0);
    if (threadIdx.x % 32 == 0) lse[row] = MINUS_INFINITY;
  }
}

#if FEW
#include "mla_attention/sm90/few_rows.cuh"

template <int M>
DEVICE void attend_and_store(const Strided& q_nope, const Strided& q_rope, ELEMENT* output, float* lse,
                             const Rows& rows, float scale) {
  Attention<M> a;
  a.copy_queries(q_nope, q_rope, rows.first, rows.count);
  a.run(rows, 0, scale);
#pragma unroll
  for (int m = 0; m < M; ++m) {
    const int row = threadIdx.x / 16 + 16 * m;
    if (threadIdx.x % 16 == 0) few().inverse[row] = inverse_of(a.total[m]);
    if (threadIdx.x % 16 == 0 && row < rows.count) {
      lse[rows.first + row] = (a.peak[m] + __log2f(a.total[m])) * (1.0f / LOG2E);
    }
  }
  join_compute_warps();
#pragma unroll
  for (int i = 0; i < 2 * M; ++i) {
    const int row = threadIdx.x % 32 / 4 + 8 * i;
    ELEMENT* to = output + i64(rows.first + row) * 512 + threadIdx.x / 32 * 64;
    store_row(to, row < rows.count ? 64 : 0, a.o[i / 2], i % 2, few().inverse[row]);
  }
}

// Into L2, where the previous kernel's stores arrive too. So it need not wait for that kernel.
DEVICE void prefetch_line(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Blocks take a sequence's rows from its end, where they see the most keys: the first `singles` 16, and the others 32.
extern "C" __global__ void __launch_bounds__(384, 1)
    attend_few(STRIDED(q_nope), STRIDED(q_rope), STRIDED(latent), STRIDED(rope), const int* table, const int* seq_lens,
               const int* cu_seq_q, ELEMENT* output, float* lse, int tokens, int max_pages, int pages, int capacity,
               int singles, float scale) {
  static_assert(sizeof(FewShared) <= SHARED_BYTES);
  table += i64(blockIdx.y) * max_pages;
  if (threadIdx.x < RING && threadIdx.x * 32 < max_pages) prefetch_line(table + threadIdx.x * 32);
  if (threadIdx.x == 0) prefetch_line(seq_lens + blockIdx.y);
  wait_for_previous_kernel();
  Copier copier(table, threadIdx.x < 256 ? 0 : max_pages, 0);
  const Sequence sequence(cu_seq_q, seq_lens, blockIdx.y, capacity);
  const int first_token = __ldg(cu_seq_q), last_token = __ldg(cu_seq_q + gridDim.y);
  set_up_ring();
  const int block = blockIdx.x, stop = sequence.count * HEADS - 16 * (block + max(block - singles, 0));
  const int count = min(stop, block < singles ? 16 : 32), seen_by_first = sequence.length - sequence.count + 1;
  const int end = count > 0 ? max(seen_by_first + (stop - 1) / HEADS, 0) : 0;
  const Rows rows{sequence.start * HEADS + stop - count, count, end, seen_by_first - sequence.start};
  if (uniform(threadIdx.x / 256)) {
    give_up_registers<72>();
    const bool bad_page = copier.run(STRIDED_OF(latent), STRIDED_OF(rope), pages, end);
    clear_rows<4>(output, lse, first_token, last_token, tokens, threadIdx.x / 32 - 8);
    if (bad_page || (sequence.bad && threadIdx.x == 256)) fail_assertion(bad_page ? PAGE_RULE : LENGTH_RULE);
  } else {
    take_registers<216>();
    if (count > 16) attend_and_store<2>(STRIDED_OF(q_nope), STRIDED_OF(q_rope), output, lse, rows, scale);
    else if (count > 0) attend_and_store<1>(STRIDED_OF(q_nope), STRIDED_OF(q_rope), output, lse, rows, scale);
  }
}

#else
#include "mla_attention/sm90/three_groups.cuh"

// A span is the rows of one cluster. A sequence's span j costs about as much as level_of() + j spans' worth of keys.
constexpr int SPAN = 64 * CLUSTER;
DEVICE int spans_of(const Sequence& s) { return (s.count * HEADS + SPAN - 1) / SPAN; }
DEVICE int level_of(const Sequence& s) { return min(i64(max(s.length - s.count, 0)) * HEADS / SPAN, 1LL << 30); }

struct Tally {
  int spans;
  int started;     // counts the clusters, and has CLOSED once one has ended
  int on_time;     // one more than those that had started by then
  int tickets[1];  // what each cluster found in `started`
};
constexpr int CLOSED = 1 << 30;

#if PREPARE
// Writes one sequence's spans to their places in the order of falling cost. The first block sets up the tally too.
DEVICE void sort_spans(const int* cu_seq_q, const int* seq_lens, int2* order, Tally* tally, int batch, int capacity) {
  __shared__ int2 known[256];
  const Sequence mine(cu_seq_q, seq_lens, blockIdx.x, capacity);
  for (int first = 0; first < max(spans_of(mine), int(blockIdx.x == 0)); first += 256) {
    const int span = first + threadIdx.x, level = level_of(mine) + span;
    int rank = 0, all = 0;
    for (int base = 0; base < batch; base += 256) {
      __syncthreads();
      if (base + threadIdx.x < batch) {
        const Sequence other(cu_seq_q, seq_lens, base + threadIdx.x, capacity);
        known[threadIdx.x] = make_int2(level_of(other), spans_of(other));
      }
      __syncthreads();
      for (int i = 0; i < min(batch - base, 256); ++i) {
        const int2 other = known[i];
        rank += min(max(other.x + other.y - level - (base + i >= blockIdx.x), 0), other.y), all += other.y;
      }
    }
    if (span < spans_of(mine)) order[rank] = make_int2(blockIdx.x, span);
    if (span == 0 && blockIdx.x == 0) tally->spans = all, tally->started = tally->on_time = 0;
  }
}

// The first `batch` blocks sort. Then `chunks` blocks for each sequence check its length and its pages and, unless
// `gathered` is null, copy its keys to [batch, padded, 576].
extern "C" __global__ void __launch_bounds__(256)
    prepare(const ELEMENT* latent, i64 latent_page, i64 latent_row, const ELEMENT* rope, i64 rope_page, i64 rope_row,
            const int* table, const int* seq_lens, const int* cu_seq_q, ELEMENT* gathered, int2* order, Tally* tally,
            int batch, int max_pages, int pages, int capacity, int padded, int chunks) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (blockIdx.x < batch) return sort_spans(cu_seq_q, seq_lens, order, tally, batch, capacity);
  const int index = (blockIdx.x - batch) % batch, chunk = (blockIdx.x - batch) / batch, part = threadIdx.x % 8;
  const Sequence sequence(cu_seq_q, seq_lens, index, capacity);
  const int length = sequence.length;
  if (sequence.bad && chunk == 0 && threadIdx.x == 0) fail_assertion(LENGTH_RULE);
  if (!gathered) {
    for (int entry = chunk * 256 + threadIdx.x; i64(entry) * CACHE_PAGE < length; entry += 256 * chunks) {
      if (u32(__ldg(table + i64(index) * max_pages + entry)) >= u32(pages)) fail_assertion(PAGE_RULE);
    }
    return;
  }
  for (int key = chunk * 32 + threadIdx.x / 8; key < length; key += 32 * chunks) {
    const int page = __ldg(table + i64(index) * max_pages + key / CACHE_PAGE), offset = key % CACHE_PAGE;
    if (u32(page) >= u32(pages)) return fail_assertion(PAGE_RULE);
    const uint4* wide = reinterpret_cast<const uint4*>(latent + page * latent_page + offset * latent_row) + part;
    const uint4* narrow = reinterpret_cast<const uint4*>(rope + page * rope_page + offset * rope_row) + part;
    uint4* to = reinterpret_cast<uint4*>(gathered + (i64(index) * padded + key) * 576) + part;
    uint4 values[9];
#pragma unroll
    for (int i = 0; i < 9; ++i) values[i] = __ldcs(i < 8 ? wide + 8 * i : narrow);
#pragma unroll
    for (int i = 0; i < 9; ++i) to[8 * i] = values[i];
  }
}

#else
// This block's rows of a span.
DEVICE Item item_of(const Sequence& sequence, int index, int span) {
  const int first = span * SPAN, mine = first + blockIdx.x % CLUSTER * 64;
  const int rows = sequence.count * HEADS, seen_by_first = sequence.length - sequence.count + 1;
  Item item;
  item.begin = 0, item.end = max(seen_by_first + (min(first + SPAN, rows) - 1) / HEADS, 0);
  item.sequence = index, item.row = sequence.start * HEADS + mine, item.rows = min(rows - mine, 64);
  item.open = min(seen_by_first + mine / HEADS, item.end), item.diagonal = seen_by_first - sequence.start;
  item.partial = -1;
  return item;
}

// Deals to `count` takers in turns, forwards and backwards. Returns the place of what this one gets in this turn.
DEVICE int dealt(int turn, int taker, int count) { return turn * count + (turn % 2 ? count - 1 - taker : taker); }

// A cluster's part of some of the lists.
struct Share {
  int first_list, lists, part, parts;
};

// A list goes to each cluster that starts before any has ended. Where another kernel holds some SMs, lists are left
// over, and later clusters divide those up, as many at a time as have been seen to fit. The whole cluster calls this.
DEVICE Share share_of(Tally* tally, int lists) {
  const int cluster = blockIdx.x / CLUSTER;
  if (lists * CLUSTER == gridDim.x) return {cluster, 1, 0, 1};
  if (blockIdx.x % CLUSTER == 0 && threadIdx.x == 0) tally->tickets[cluster] = atomicAdd(&tally->started, 1);
  if (CLUSTER == 2) cluster_barrier();
  else __syncthreads();
  const int ticket = __ldcg(tally->tickets + cluster);
  if (ticket < CLOSED) return {ticket, 1, 0, ticket < lists};
  wait_until_reached(&tally->on_time, 1);
  const int on_time = __ldcg(&tally->on_time) - 1, left = max(lists - on_time, 0);
  return {on_time, left, ticket - CLOSED - on_time, (left + on_time - 1) / on_time * on_time};
}

DEVICE void close_tally(Tally* tally) {
  if (const int started = atomicOr(&tally->started, CLOSED); started < CLOSED) raise_flag(&tally->on_time, started + 1);
}

// The sorted spans are dealt to `lists` lists. The grid has a cluster for each, or twice that.
ATTENTION_KERNEL attend_rows(SOURCE(q_nope), SOURCE(q_rope), SOURCE(latent), SOURCE(rope), const int* table,
                             const int* seq_lens, const int* cu_seq_q, ELEMENT* output, float* lse, const int2* order,
                             Tally* tally, Item* items, int lists, int batch, int tokens, int max_pages, int pages,
                             int capacity, float scale) {
  const Source &a = SOURCE_OF(q_nope), &b = SOURCE_OF(q_rope), &c = SOURCE_OF(latent), &d = SOURCE_OF(rope);
  const Problem p{a, b, c, d, table, max_pages, pages, scale, output, nullptr, lse, nullptr, items};
  set_up(p);
  wait_for_previous_kernel();
  const int spans = __ldcg(&tally->spans);
  const Share share = share_of(tally, lists);
  if (threadIdx.x < 32) {
    int count = 0;
#pragma unroll
    for (int first = 0; first < MAX_ITEMS && share.part < share.parts; first += 32) {
      const int turn = first + threadIdx.x, entry = dealt(turn, share.part, share.parts);
      const int rank = dealt(entry / share.lists, share.first_list + entry % share.lists, lists);
      const u32 taken = __ballot_sync(~0u, turn < MAX_ITEMS && rank < spans);
      if (taken >> threadIdx.x & 1) {
        const int2 span = __ldcg(order + rank);
        const Sequence sequence(cu_seq_q, seq_lens, span.x, capacity);
        item_at(p, count + __popc(taken & ((1u << threadIdx.x) - 1))) = item_of(sequence, span.x, span.y);
      }
      count += __popc(taken);
    }
    if (threadIdx.x == 0) shared().count = count;
  } else if (threadIdx.x >= 128) {
    clear_rows<8>(output, lse, __ldg(cu_seq_q), __ldg(cu_seq_q + batch), tokens, threadIdx.x / 32 - 4);
  }
  attend(p);
  if (lists * CLUSTER < gridDim.x && blockIdx.x % CLUSTER == 0 && threadIdx.x == 0) close_tally(tally);
}
#endif
#endif
