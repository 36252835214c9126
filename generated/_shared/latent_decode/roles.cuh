// Latent attention of 16 heads by one block, and three ways to finish it: alone, with the other blocks of a cluster,
// or through global memory and a second kernel.
//
// The warps have three roles, and pass the slots of a ring from one to the next. A Loader fills a slot with 32 keys, a
// Scorer turns them into weights, and a Summer adds up the values. The queries take a slot before the first keys.
// Scoring a tile is one long chain of latencies, so two warpgroups take turns at it.
//
// Macros: ELEMENT (a type), STAGES (slots), CLUSTER (blocks that merge their results), and SLICES (blocks that compute
// the same scores, and divide the output's columns).
#pragma once
#include "fragment.cuh"
#include "reduce.cuh"
#include "_shared/paged/primitives.cuh"

constexpr int LOADERS = 128, SCORERS = 256, SUMMERS = 256, THREADS = LOADERS + SCORERS + SUMMERS;  // in this order
constexpr int HEADS = 16, TILE = 32, LATENT = 512, ROPE = 64;
constexpr int ROW_BYTES = 2 * (LATENT + ROPE);

// Each summing warp has SPANS runs of 16 columns. A piece is eight heads of such a span: four values in each lane.
constexpr int SPANS = 4 / SLICES, ALL_SPANS = 8 * SPANS, PIECES = 2 * ALL_SPANS;

// Rows of latent and rope elements: two strides for each.
struct Rows {
  const ELEMENT *latent, *rope;
  i64 latent_strides[2], rope_strides[2];
};

struct Place {
  u32 outer, inner;  // a page and a slot, or a token and a head
  bool present;
};

// The tiles that start at first, first + step, and so on, before `end`.
struct Walk {
  u32 first, step, end;
};

struct alignas(128) Slot {
  char rows[TILE * ROW_BYTES];
  ELEMENT weights[HEADS][TILE + 8];
  float4 states[HEADS];  // the peak, the total, and the decay of the earlier sums
  unsigned char present[TILE];
};

struct Shared {
  Slot slots[STAGES];
  float scores[2][4][HEADS][TILE + 8];  // of each warpgroup, over each quarter of the columns
  Barrier loaded[STAGES], weighed[STAGES], emptied[STAGES], arrived;
  float2 stats[CLUSTER][HEADS];
  uint4 inbox[CLUSTER > 1 ? (ALL_SPANS + CLUSTER - 1) / CLUSTER : 1][CLUSTER][32];
};

DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(shared_bytes); }

// Span s is finished by the block s % CLUSTER.
DEVICE int spans_of(int rank) { return (ALL_SPANS - rank + CLUSTER - 1) / CLUSTER; }

// The whole block must call this first, and leave_cluster() last.
DEVICE void set_up(int rank) {
  Shared& s = shared();
  if (threadIdx.x == LOADERS) {
    for (int i = 0; i < STAGES; ++i)
      s.loaded[i].init(2 * LOADERS), s.weighed[i].init(SCORERS), s.emptied[i].init(SUMMERS);
    open_mailbox(s.arrived);
    if (CLUSTER > 1) s.arrived.arrive_expecting(CLUSTER * (spans_of(rank) * 32 * sizeof(uint4) + sizeof(s.stats[0])));
  }
  __syncthreads();
  if (CLUSTER > 1) cluster_arrive();
}

// `finisher` is true in the warps that have called finish_in_cluster().
DEVICE void leave_cluster(bool finisher) {
  if (CLUSTER == 1) return;
  if (!finisher) cluster_wait(), cluster_arrive();
  cluster_wait();
}

DEVICE u32 chunk_offset(int row, int chunk) { return row * ROW_BYTES + (chunk ^ row % 8) * 16; }

// A warp loads eight rows of each tile. A `source` has `fetch(key)`, which loads a key's table entry and takes any key,
// and `place(key, entry)`.
struct Loader {
  Cursor<STAGES> at;

  DEVICE static int row() { return threadIdx.x / 32 * 8 + threadIdx.x % 8; }

  // The entries of four tiles at once.
  template <typename Source>
  DEVICE static u32 fetch(const Source& source, u32 first, u32 step) {
    return source.fetch(first + threadIdx.x % 32 / 8 * step + row());
  }

  // Absent keys become zeros. Absent queries are left as they are.
  template <bool KEYS>
  DEVICE void fill(const Rows& rows, Place place) {
    Shared& s = shared();
    Slot& slot = s.slots[at.slot];
    const int lane = threadIdx.x % 32, first_row = threadIdx.x / 32 * 8;
    const ELEMENT* latent = rows.latent + place.outer * rows.latent_strides[0] + place.inner * rows.latent_strides[1];
    const ELEMENT* rope = rows.rope + place.outer * rows.rope_strides[0] + place.inner * rows.rope_strides[1];
    s.emptied[at.slot].wait(at.parity ^ 1);
    if (KEYS && lane < 8) slot.present[row()] = place.present;
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const int from = 4 * j + lane / 8;
      const char* l =
          reinterpret_cast<const char*>(__shfl_sync(~0u, reinterpret_cast<i64>(latent), from)) + lane % 8 * 16;
      const char* r =
          reinterpret_cast<const char*>(__shfl_sync(~0u, reinterpret_cast<i64>(rope), from)) + lane % 8 * 16;
      const bool present = __shfl_sync(~0u, place.present, from);
      const u32 to = (shared_address(slot.rows) + (first_row + from) * ROW_BYTES + lane % 8 * 16) ^ from * 16;
      if (KEYS || first_row < HEADS) {
#pragma unroll
        for (int i = 0; i < 9; ++i) {
          if (KEYS) copy_once_or_clear(to + 128 * i, i < 8 ? l + 128 * i : r, present);
          else copy_or_clear(to + 128 * i, i < 8 ? l + 128 * i : r, present);
        }
      }
    }
    arrive_after_copies(s.loaded[at.slot]);
    s.loaded[at.slot].arrive();
    at.advance();
  }

  // Heads past the last one repeat it.
  DEVICE void load_queries(const Rows& queries, int token, int first_head, int heads) {
    fill<false>(queries, {u32(token), u32(min(first_head + row(), heads - 1)), row() < HEADS});
  }

  // `entries` is fetch(source, walk.first, walk.step).
  template <typename Source>
  DEVICE void load_keys(const Rows& cache, Source& source, Walk walk, u32 entries) {
#pragma unroll 1
    for (u32 key = walk.first; key < walk.end;) {
      u32 entry = __shfl_sync(~0u, entries, threadIdx.x % 8);
      const u32 later = key + 4 * walk.step < walk.end ? fetch(source, key + 4 * walk.step, walk.step) : 0;
#pragma unroll 1
      for (int i = 1; i <= 4 && key < walk.end; ++i, key += walk.step) {
        fill<true>(cache, source.place(key + row(), entry));
        entry = __shfl_sync(~0u, entries, 8 * i + threadIdx.x % 8);
      }
      entries = later;
    }
  }
};

// A warp multiplies a quarter of the columns. Then a thread takes four scores of a head through the online softmax,
// whose state it reads from the previous slot. Both warpgroups arrive for every slot, and only once the previous one is
// weighed. So that state is not overwritten early, and neither are a warpgroup's scores.
struct Scorer {
  Cursor<STAGES> at;
  u32 turn = 0;  // the warpgroup that takes the next tile

  DEVICE u32 previous() const { return at.slot ? at.slot - 1 : STAGES - 1; }
  DEVICE void wait_for_previous() const { shared().weighed[previous()].wait(at.parity ^ !at.slot); }
  DEVICE void pass_slot() { wait_for_previous(), shared().weighed[at.slot].arrive(), at.advance(); }

  // `scale` is for base 2.
  DEVICE void run(Walk walk, float scale) {
    Shared& s = shared();
    const int group = uniform(threadIdx.x / 128) - 1, thread = threadIdx.x % 128;
    const int lane = thread % 32, quarter = thread / 32, head = thread / 8, column = thread % 8 * 4;
    u32 q[9][4];
    s.loaded[at.slot].wait(at.parity);
    const u32 queries = shared_address(s.slots[at.slot].rows) + chunk_offset(lane % 16, 2 * quarter + lane / 16);
#pragma unroll
    for (int i = 0; i < 9; ++i) load_matrices(q[i], queries + 128 * i);
    pass_slot();

    const u32 key_offset = chunk_offset(lane / 16 * 8 + lane % 8, 2 * quarter + lane / 8 % 2);
#pragma unroll 1
    for (u32 key = walk.first; key < walk.end; key += walk.step, turn ^= 1) {
      Slot& slot = s.slots[at.slot];
      s.loaded[at.slot].wait(at.parity);
      if (turn != group) {
        pass_slot();
        continue;
      }
      float products[4][4] = {};
#pragma unroll
      for (int i = 0; i < 18; ++i) {
        const u32(&a)[4] = q[i / 2];
        u32 k[4];
        load_matrices(k, shared_address(slot.rows) + key_offset + i % 2 * 16 * ROW_BYTES + i / 2 * 128);
        mma<ELEMENT>(products[i % 2 * 2], a[0], a[1], a[2], a[3], k[0], k[1]);
        mma<ELEMENT>(products[i % 2 * 2 + 1], a[0], a[1], a[2], a[3], k[2], k[3]);
      }
      const u32 present = *reinterpret_cast<const u32*>(slot.present + column);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float* to = &s.scores[turn][quarter][i % 2 * 8 + lane / 4][i / 2 * 8 + lane % 4 * 2];
        *reinterpret_cast<float2*>(to) = make_float2(products[i / 2][i % 2 * 2], products[i / 2][i % 2 * 2 + 1]);
      }
      asm volatile("bar.sync %0, 128;" ::"r"(1 + group) : "memory");

      float scores[4] = {}, top = LOWEST;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float4 part = *reinterpret_cast<const float4*>(&s.scores[turn][i][head][column]);
        scores[0] += part.x, scores[1] += part.y, scores[2] += part.z, scores[3] += part.w;
      }
#pragma unroll
      for (int i = 0; i < 4; ++i)
        scores[i] = present >> 8 * i & 1 ? scores[i] * scale : MINUS_INFINITY, top = fmaxf(top, scores[i]);
#pragma unroll
      for (int mask = 1; mask < 8; mask *= 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, mask));
      wait_for_previous();
      const float4 earlier =
          key == walk.first ? make_float4(LOWEST, 0.0f, 0.0f, 0.0f) : s.slots[previous()].states[head];
      top = fmaxf(top, earlier.x);
      const float decay = fast_exp2(earlier.x - top);
      float total = 0.0f;
#pragma unroll
      for (int i = 0; i < 4; ++i) scores[i] = fast_exp2(scores[i] - top), total += scores[i];
      *reinterpret_cast<uint2*>(&slot.weights[head][column]) =
          make_uint2(rounded<ELEMENT>(scores[0], scores[1]), rounded<ELEMENT>(scores[2], scores[3]));
      total = earlier.y * decay + lane_sum<8>(total);
      if (column == 0) slot.states[head] = make_float4(top, total, decay, 0.0f);
      s.weighed[at.slot].arrive(), at.advance();
    }
  }
};

// A lane's part of a piece, over some of the keys. The peak is in base-2 logarithms, and the total is relative to it.
struct Piece {
  float2 stats = {LOWEST, 0.0f};  // the peak and the total
  uint2 mean = {0, 0};            // four elements
};

DEVICE float inverse_or_zero(float total) { return total == 0.0f ? 0.0f : __fdividef(1.0f, total); }

// The same over more keys, before it is normalised.
struct Merger {
  float peak = LOWEST, total = 0.0f;
  float4 sum = {0.0f, 0.0f, 0.0f, 0.0f};

  DEVICE void raise_peak(float top) {
    const float decay = fast_exp2(peak - top);
    peak = top, total *= decay, sum.x *= decay, sum.y *= decay, sum.z *= decay, sum.w *= decay;
  }

  DEVICE void add(float weight, float4 more) {
    sum.x += weight * more.x, sum.y += weight * more.y, sum.z += weight * more.z, sum.w += weight * more.w;
  }

  template <int COUNT>
  DEVICE void absorb(const Piece (&pieces)[COUNT]) {
    float top = peak;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) top = fmaxf(top, pieces[i].stats.x);
    raise_peak(top);
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const float weight = fast_exp2(pieces[i].stats.x - top) * pieces[i].stats.y;
      const Pack<ELEMENT, 4> mean{{pieces[i].mean.x, pieces[i].mean.y}};
      const float2 low = get_pair(mean, 0), high = get_pair(mean, 1);
      total += weight, add(weight, make_float4(low.x, low.y, high.x, high.y));
    }
  }

  DEVICE Piece result() const {
    const float factor = inverse_or_zero(total);
    return {{peak, total},
            {rounded<ELEMENT>(sum.x * factor, sum.y * factor), rounded<ELEMENT>(sum.z * factor, sum.w * factor)}};
  }
};

// The rows of the outputs that belong to a block.
struct Destination {
  ELEMENT* output;
  float* lse;
  int heads;

  DEVICE Destination(ELEMENT* output, float* lse, int all_heads, int token, int first_head)
      : output(output + (i64(token) * all_heads + first_head) * LATENT),
        lse(lse + i64(token) * all_heads + first_head),
        heads(all_heads - first_head) {}

  DEVICE static int head_of(int number) { return number % 2 * 8 + threadIdx.x % 32 / 4; }

  // The whole warp must call this.
  DEVICE void store(u32 number, int slice, Piece piece) const {
    const int head = head_of(number), pair = threadIdx.x % 4, span = number / 2;
    const int column = span / SPANS * 64 + (slice * SPANS + span % SPANS) * 16 + pair % 2 * 8 + pair / 2 * 4;
    swap_across(piece.mean.x, piece.mean.y, 1);
    if (head < heads) __stcg(reinterpret_cast<uint2*>(output + head * LATENT + column), piece.mean);
    if (head < heads && column == 0) lse[head] = (piece.stats.x + __log2f(piece.stats.y)) * LN2;
  }
};

// What a block leaves for the second kernel.
struct Record {
  uint2 means[PIECES][32];
  float2 stats[HEADS];
};

// Merges one piece of `count` records, `stride` apart, and stores it. Teams of adjacent warps, in a block of eight,
// share that work. The whole block must call this.
template <int BATCH>
DEVICE void merge_records(const Record* records, int count, int stride, int number, int team, const Destination& to) {
  __shared__ float2 stats[256];
  __shared__ float4 sums[256];
  const int member = threadIdx.x / 32 & (team - 1);
  Merger merger;
  int index = member;
#pragma unroll 1
  do {
    Piece pieces[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i, index += team) {
      const Record& record = records[index * stride];
      if (index < count)
        pieces[i] = {__ldcg(&record.stats[Destination::head_of(number)]), __ldcg(&record.means[number][threadIdx.x % 32])};
    }
    merger.absorb(pieces);
  } while (index < count);
  if (team > 1) {
    stats[threadIdx.x] = make_float2(merger.peak, merger.total), sums[threadIdx.x] = merger.sum;
    __syncthreads();
    if (member > 0) return;
#pragma unroll 1
    for (int from = threadIdx.x + 32; from < threadIdx.x + 32 * team; from += 32) {
      merger.raise_peak(fmaxf(merger.peak, stats[from].x));
      const float weight = fast_exp2(stats[from].x - merger.peak);
      merger.total += weight * stats[from].y, merger.add(weight, sums[from]);
    }
  }
  to.store(number, 0, merger.result());
}

// A warp adds up 64 columns of the values, or a slice of them.
struct Summer {
  Cursor<STAGES> at;
  float2 stats[2];  // of the heads lane / 4 and lane / 4 + 8
  uint2 means[SPANS][2];

  DEVICE static int warp() { return (threadIdx.x - LOADERS - SCORERS) / 32; }

  DEVICE void run(Walk walk, int slice) {
    Shared& s = shared();
    const int lane = threadIdx.x % 32;
    s.weighed[at.slot].wait(at.parity);  // the queries
    s.emptied[at.slot].arrive(), at.advance();

    float sums[2 * SPANS][4] = {};
    stats[0] = stats[1] = make_float2(LOWEST, 0.0f);
#pragma unroll 1
    for (u32 key = walk.first; key < walk.end; key += walk.step) {
      Slot& slot = s.slots[at.slot];
      u32 v[2][SPANS][4], p[2][4];
      s.loaded[at.slot].wait(at.parity);
#pragma unroll
      for (int i = 0; i < 2 * SPANS; ++i) {
        const u32 offset = chunk_offset(i / SPANS * 16 + lane % 16, 2 * (slice * SPANS + i % SPANS) + lane / 16);
        load_transposed(v[i / SPANS][i % SPANS], shared_address(slot.rows) + 128 * warp() + offset);
      }
      s.weighed[at.slot].wait(at.parity);
      float decays[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float4 state = slot.states[lane / 4 + 8 * i];
        stats[i] = make_float2(state.x, state.y), decays[i] = state.z;
        load_matrices(p[i], shared_address(&slot.weights[lane % 16][16 * i + lane / 16 * 8]));
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
#pragma unroll
        for (int j = 0; j < 2 * SPANS; ++j) {
          const u32* b = v[i][j / 2] + j % 2 * 2;
          if (i == 0) scale_rows(sums[j], decays);
          mma<ELEMENT>(sums[j], p[i][0], p[i][1], p[i][2], p[i][3], b[0], b[1]);
        }
      }
      s.emptied[at.slot].arrive(), at.advance();
    }

#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float factor = inverse_or_zero(stats[h].y);
      auto pair = [&](int j) { return rounded<ELEMENT>(sums[j][2 * h] * factor, sums[j][2 * h + 1] * factor); };
#pragma unroll
      for (int i = 0; i < SPANS; ++i) means[i][h] = make_uint2(pair(2 * i), pair(2 * i + 1));
    }
  }

  DEVICE void finish_alone(const Destination& to) const {
#pragma unroll
    for (int i = 0; i < 2 * SPANS; ++i) to.store(warp() * 2 * SPANS + i, 0, {stats[i % 2], means[i / 2][i % 2]});
  }

  DEVICE void save(Record& record) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 2 * SPANS; ++i) record.means[warp() * 2 * SPANS + i][lane] = means[i / 2][i % 2];
    if (warp() == 0 && lane % 4 == 0) record.stats[lane / 4] = stats[0], record.stats[lane / 4 + 8] = stats[1];
  }

  DEVICE void finish_in_cluster(const Destination& to, int rank, int slice) const {
    Shared& s = shared();
    const int lane = threadIdx.x % 32;
    cluster_wait();
#pragma unroll
    for (int i = 0; i < SPANS; ++i) {
      const u32 span = warp() * SPANS + i;
      const uint4 both = {means[i][0].x, means[i][0].y, means[i][1].x, means[i][1].y};
      send(&s.inbox[span / CLUSTER][rank][lane], span % CLUSTER, s.arrived, both);
    }
    if (warp() < CLUSTER && lane % 4 < 2)
      send(&s.stats[rank][lane / 4 + lane % 2 * 8], warp(), s.arrived, lane % 2 ? stats[1] : stats[0]);
    s.arrived.wait(0);
    __syncwarp();
    cluster_arrive();
#pragma unroll 1
    for (int item = warp(); item < 2 * spans_of(rank); item += SUMMERS / 32) {
      Piece pieces[CLUSTER];
#pragma unroll
      for (int from = 0; from < CLUSTER; ++from) {
        const uint2* both = reinterpret_cast<const uint2*>(&s.inbox[item / 2][from][lane]);
        pieces[from] = {s.stats[from][Destination::head_of(item)], both[item % 2]};
      }
      Merger merger;
      merger.absorb(pieces);
      to.store((item / 2 * CLUSTER + rank) * 2 + item % 2, slice, merger.result());
    }
  }
};

enum Role { LOADER, SCORER, SUMMER };

DEVICE Role my_role() { return Role((uniform(threadIdx.x / 128) + 1) / 2); }

#define ROWS_PARAMETERS(name) \
  const ELEMENT *name##_latent, const ELEMENT *name##_rope, i64 name##_l0, i64 name##_l1, i64 name##_r0, i64 name##_r1
#define ROWS_OF(name) Rows{name##_latent, name##_rope, {name##_l0, name##_l1}, {name##_r0, name##_r1}}

#if CLUSTER > 1
#define CLUSTER_DIMS __cluster_dims__(CLUSTER, 1, 1)
#else
#define CLUSTER_DIMS
#endif
