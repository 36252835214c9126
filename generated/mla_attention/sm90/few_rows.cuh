// Latent attention of 16 or 32 query rows by one block, for calls so small that latency is all that counts. It uses
// mma.sync, because a kernel with an assertion in it runs its wgmmas one at a time.
//
// Warps 0-7 (compute) take tiles of 64 keys in three steps, with the named barrier 1 between them: each multiplies a
// quarter of the columns for half of the keys; 16 threads sum the quarters of a row and do its online softmax; each
// warp adds weights times latents to its 64 output columns.
// Warps 8-11 (copy) fill a ring of slots of 32 keys. Each latent takes one bulk copy, since cp.async keeps too few
// bytes in flight. Rotary parts, and the zeros of absent keys, go by cp.async. Each slot has the barriers
//   full   the copies have arrived
//   empty  the compute warps have read it
//
// Macros: ELEMENT, HEADS, PAGE, SPLITS (the block takes every SPLITS-th tile), RING (slots), MOST_ROWS.
#pragma once
#include "mla_attention/sm90/latent_common.cuh"
#include "reduce.cuh"
#include "tma.cuh"

constexpr int PITCH = 1168;  // bytes of a row of 576, padded so that ldmatrix has no bank conflicts

struct FewShared {
  char slot[RING][32][PITCH];
  union {
    char query[MOST_ROWS][PITCH];
    float score[4][MOST_ROWS][72];
  };
  ELEMENT weight[MOST_ROWS][72];
  float factor[MOST_ROWS], inverse[MOST_ROWS];
  Barrier full[RING], empty[RING];
};

// Rows count tokens times heads.
struct Rows {
  int first, count;
  int end;       // of the keys that any row sees
  int diagonal;  // token t sees the keys before diagonal + t
};

DEVICE FewShared& few() { return *reinterpret_cast<FewShared*>(shared_bytes); }
DEVICE void join_compute_warps() { asm volatile("bar.sync 1, 256;" ::: "memory"); }

DEVICE void set_up_ring() {
  if (threadIdx.x < RING) few().full[threadIdx.x].init(128), few().empty[threadIdx.x].init(256);
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  __syncthreads();
}

// It adds its bytes to the barrier without arriving.
DEVICE void load_latent(void* to, const ELEMENT* from, Barrier& done) {
  constexpr u32 BYTES = 512 * sizeof(ELEMENT);
  asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&done)), "n"(BYTES) : "memory");
  load_run(to, from, BYTES, done);
}

// Eight threads copy a key, and each thread has two keys of a slot. The first pages are looked up before the length
// is known, and later ones a turn of the ring ahead.
struct Copier {
  const int* table;
  const int max_pages, split;
  int page[RING][2];

  DEVICE u32 first_key(int entry) const { return (entry / 2 * SPLITS + split) * 64 + entry % 2 * 32; }

  DEVICE void look_up(int (&to)[2], int entry) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const u32 index = (first_key(entry) + threadIdx.x % 128 / 8 + 16 * i) / PAGE;
      to[i] = entry_or_zero(table + index, index < max_pages);
    }
  }

  DEVICE Copier(const int* table, int max_pages, int split) : table(table), max_pages(max_pages), split(split) {
#pragma unroll
    for (int slot = 0; slot < RING; ++slot) look_up(page[slot], slot);
  }

  // Returns whether the table named a page that does not exist.
  DEVICE bool run(const Strided& latent, const Strided& rope, int pages, u32 end) {
    const u32 row = threadIdx.x % 128 / 8, part = threadIdx.x % 8;
    bool bad = false;
#pragma unroll 1
    for (int turn = 0; first_key(turn * RING) < end; ++turn) {
#pragma unroll
      for (int slot = 0; slot < RING; ++slot) {
        const int entry = turn * RING + slot;
        if (first_key(entry) >= end) break;
        if (turn) few().empty[slot].wait(turn % 2 ^ 1);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const u32 key = first_key(entry) + row + 16 * i, to = shared_address(few().slot[slot][row + 16 * i]);
          const bool exists = u32(page[slot][i]) < u32(pages), copy = key < end && exists;
          bad |= key < end && !exists;
          const u32 outer = copy ? page[slot][i] : 0;
          const ELEMENT* from = latent.row(outer, key % PAGE);
          if (!copy) {
#pragma unroll
            for (int j = 0; j < 8; ++j) copy_or_clear(to + part * 16 + 128 * j, from, false);
          } else if (part == 0) {
            load_latent(few().slot[slot][row + 16 * i], from, few().full[slot]);
          }
          copy_or_clear(to + part * 16 + 1024, rope.row(outer, key % PAGE) + part * 8, copy);
        }
        arrive_after_copies(few().full[slot]);
        if (first_key(entry + RING) < end) look_up(page[slot], entry + RING);
      }
    }
    commit_copies();
    wait_for_copies<0>();
    return bad;
  }
};

// The compute warps' state, for M times 16 rows. `o` is the warp's unnormalised columns, in the layout of wgmma.cuh.
// `peak`, in powers of two, and `total` belong to the rows threadIdx.x / 16 + 16 m.
template <int M>
struct Attention {
  float o[M][32], peak[M], total[M];

  static DEVICE void copy_queries(const Strided& q_nope, const Strided& q_rope, int first, int count) {
#pragma unroll
    for (int m = 0; m < M; ++m) {
      const int row = threadIdx.x / 16 + 16 * m, part = threadIdx.x % 16;
      const u32 flat = first + (row < count ? row : 0), to = shared_address(few().query[row]) + part * 16;
      const ELEMENT* from = q_nope.row(flat / HEADS, flat % HEADS) + part * 8;
#pragma unroll
      for (int j = 0; j < 4; ++j) copy_or_clear(to + 256 * j, from + 128 * j, row < count);
      if (part < 8) copy_or_clear(to + 1024, q_rope.row(flat / HEADS, flat % HEADS) + part * 8, row < count);
    }
    commit_copies();
  }

  static DEVICE void multiply_keys(const u32 (&q)[M][36], int slot) {
    const int lane = threadIdx.x % 32, quarter = threadIdx.x / 32 % 4, half = threadIdx.x / 128;
    const u32 from = shared_address(few().slot[slot][lane / 16 * 8 + lane % 8]) + quarter * 288 + lane / 8 % 2 * 16;
    float s[M][16] = {};
#pragma unroll
    for (int k = 0; k < 9; ++k) {
#pragma unroll
      for (int group = 0; group < 2; ++group) {
        u32 b[4];
        load_matrices(b, from + group * 16 * PITCH + k * 32);
#pragma unroll
        for (int i = 0; i < 2 * M; ++i) mma<ELEMENT>(s[i / 2] + 8 * group + i % 2 * 4, q[i / 2] + 4 * k, b + i % 2 * 2);
      }
    }
#pragma unroll
    for (int m = 0; m < M; ++m) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float* to = &few().score[quarter][16 * m + lane / 4 + i % 2 * 8][32 * half + i / 2 * 8 + lane % 4 * 2];
        *reinterpret_cast<float2*>(to) = make_float2(s[m][2 * i], s[m][2 * i + 1]);
      }
    }
  }

  DEVICE void softmax(const int (&limit)[M], int key, float scale) {
    const int column = threadIdx.x % 16 * 4;
    float s[M][4] = {}, most[M];
#pragma unroll
    for (int m = 0; m < M; ++m) {
#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter) {
        const float4 part = *reinterpret_cast<const float4*>(&few().score[quarter][threadIdx.x / 16 + 16 * m][column]);
        s[m][0] += part.x, s[m][1] += part.y, s[m][2] += part.z, s[m][3] += part.w;
      }
      most[m] = peak[m];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        s[m][i] = column + i < limit[m] - key ? s[m][i] * scale : MINUS_INFINITY;
        most[m] = fmaxf(most[m], s[m][i]);
      }
    }
#pragma unroll
    for (int step = 8; step > 0; step /= 2) {
#pragma unroll
      for (int m = 0; m < M; ++m) most[m] = fmaxf(most[m], __shfl_xor_sync(~0u, most[m], step));
    }
#pragma unroll
    for (int m = 0; m < M; ++m) {
      const int row = threadIdx.x / 16 + 16 * m;
      const float base = finite_peak(most[m]), factor = fast_exp2(peak[m] - base);
#pragma unroll
      for (int i = 0; i < 4; ++i) s[m][i] = fast_exp2(s[m][i] - base);
      peak[m] = most[m], total[m] = total[m] * factor + ((s[m][0] + s[m][1]) + (s[m][2] + s[m][3]));
      *reinterpret_cast<uint2*>(&few().weight[row][column]) =
          make_uint2(rounded<ELEMENT>(s[m][0], s[m][1]), rounded<ELEMENT>(s[m][2], s[m][3]));
      if (column == 0) few().factor[row] = factor;
    }
  }

  DEVICE void multiply_values(int slot, int half) {
    const int lane = threadIdx.x % 32;
    const u32 from = shared_address(few().slot[slot][lane % 16]) + threadIdx.x / 32 * 128 + lane / 16 * 16;
#pragma unroll
    for (int group = 0; group < 2; ++group) {
      u32 a[M][4];
#pragma unroll
      for (int m = 0; m < M; ++m) {
        load_matrices(a[m], shared_address(&few().weight[16 * m + lane % 16][32 * half + 16 * group + lane / 16 * 8]));
      }
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        u32 b[4];
        load_transposed(b, from + group * 16 * PITCH + j * 32);
#pragma unroll
        for (int m = 0; m < M; ++m) mma<ELEMENT>(o[m] + 8 * j, a[m], b), mma<ELEMENT>(o[m] + 8 * j + 4, a[m], b + 2);
      }
    }
  }

  // Follows copy_queries().
  DEVICE void run(const Rows& rows, int split, float scale) {
    const int lane = threadIdx.x % 32, half = uniform(threadIdx.x / 128);
    u32 q[M][36];
    int limit[M];
    wait_for_copies<0>();
    join_compute_warps();
#pragma unroll
    for (int m = 0; m < M; ++m) {
      const u32 from = shared_address(few().query[16 * m + lane % 16]) + threadIdx.x / 32 % 4 * 288 + lane / 16 * 16;
#pragma unroll
      for (int k = 0; k < 9; ++k) load_matrices(q[m] + 4 * k, from + k * 32);
      limit[m] = min(rows.end, rows.diagonal + int((rows.first + threadIdx.x / 16 + 16 * m) / HEADS));
      clear(o[m]), peak[m] = MINUS_INFINITY, total[m] = 0.0f;
    }
    join_compute_warps();  // scores take the place of the queries

    Cursor<RING> at;
#pragma unroll 1
    for (u32 key = 64 * split; key < rows.end; key += 64 * SPLITS) {
      const int halves = rows.end - key > 32 ? 2 : 1;
      if (half < halves) {
        Cursor<RING> mine = at;
        if (half) mine.advance();
        few().full[mine.slot].wait(mine.parity);
        multiply_keys(q, mine.slot);
      }
      join_compute_warps();
      softmax(limit, key, scale);
      join_compute_warps();
#pragma unroll
      for (int m = 0; m < M; ++m) {
        scale_rows(o[m], {few().factor[16 * m + lane / 4], few().factor[16 * m + lane / 4 + 8]});
      }
#pragma unroll 1
      for (int i = 0; i < halves; ++i) {
        few().full[at.slot].wait(at.parity);  // so far only half of the warps have
        multiply_values(at.slot, i);
        few().empty[at.slot].arrive();
        at.advance();
      }
    }
#pragma unroll
    for (int m = 0; m < M; ++m) total[m] = lane_sum<16>(total[m]);
  }
};
