// Attention for many queries per sequence, with one resident block per SM.
//
// Warps:
//   0      plans: it publishes this block's items (3 * TOKENS queries of one key head), dealt out or QUEUED
//   1, 2   load tiles of 128 keys and of 128 values, in alternate slots of one ring
//   3      loads the queries
//   4..15  three warpgroups of 64 rows: scores, softmax and weighted values, one after the other
// Barriers:
//   plan     full: the planner's one lane. empty: every thread of the other warps.
//   ring     full: the loader's 32 lanes and its bytes. empty: the 12 multiplying warps.
//   queries  six pairs over four buffers, so that a pair belongs to one warpgroup. full: the loader and its bytes.
//            empty: the warpgroup's 4 warps.
//   started  the first keys are requested; all queries but the first warpgroup's wait for it.
//   named barriers 1..3 make the warpgroups issue their second products in turn.
#pragma once
#include "paged_attention/sm90/prefill_planner.cuh"

// In a tile of keys or values, the bytes between halves of a row and between groups of 8 rows.
constexpr int HALF_BYTES = KEYS * 128, EIGHT_BYTES = 1024;

DEVICE int offset_in_tile(int row, int column) {
  return column / 64 * HALF_BYTES + row / 8 * EIGHT_BYTES + row % 8 * 128 + column % 64 * 2;
}

// Describes parts of such a tile for a product.
struct CacheOperand {
  u32 start;

  DEVICE CacheOperand(const Tile<KEYS, DIM>& tile) {
    start = shared_address(&tile) % (1 << 18) / 16 + (HALF_BYTES / 16 << 16);
    asm volatile("" : "+r"(start));
  }

  DEVICE i64 at(int row, int column) const {
    return 1LL << 62 | (i64)(EIGHT_BYTES / 16) << 32 | (start + offset_in_tile(row, column) / 16);
  }
};

// Loads keys or values. Runs past an item's last key are zeros. Values in a run that the sequence sees only in part
// go through cp.async, which zeroes the rest. Returns whether a page was out of range.
DEVICE bool load_tiles(Shared& shared, bool values, const TensorMap& map, const ELEMENT* value_cache, i64 page_stride,
                       i64 slot_stride, i64 head_stride, const int* table, int max_pages, int pages, int page_size) {
  const int lane = threadIdx.x % 32;
  Cursor<SLOTS> at;
  if (values) at.advance();
  bool wrong = false, first = !values;
  for (Cursor<ITEMS> step;; shared.plan.release(step)) {
    shared.plan.wait(step);
    const Item& item = shared.item[step.slot];
    int tiles = uniform(item.tiles);
    if (tiles == 0) return wrong;
    const int end = uniform(item.position) + ITEM_TOKENS, head = uniform(item.head);
#pragma unroll 1
    for (int tile_key = uniform(item.first_key); tiles > 0; --tiles, tile_key += KEYS) {
      const int runs = min(max(end - tile_key + STEP - 1, 0) / STEP * STEP, KEYS) / RUN, key = tile_key + lane * RUN;
      const int entry = (u32)key / page_size, slot = key - entry * page_size;
      int page = pages;  // out of bounds, which TMA reads as zeros
      if (lane < runs && key < end) {
        page = table[(i64)item.sequence * max_pages + entry];
        if ((u32)page >= (u32)pages) wrong = true, page = pages;
      }
      const bool cut = values && page < pages && (key < item.lowest || key + RUN > item.length);
      const u32 cut_runs = __ballot_sync(~0u, cut);
      Barrier& full = shared.ring.acquire(at);
      auto& tile = shared.tile[at.slot];
      if (cut_runs) {
#pragma unroll 1
        for (u32 rest = cut_runs; rest; rest &= rest - 1) {
          const int run = __ffs(rest) - 1, piece = lane % 16;
          const ELEMENT* from = value_cache + __shfl_sync(~0u, page, run) * page_stride + head * head_stride +
                                (__shfl_sync(~0u, slot, run) + lane / 16) * slot_stride + piece * 8;
#pragma unroll 1
          for (int row = run * RUN + lane / 16; row < (run + 1) * RUN; row += 2, from += 2 * slot_stride) {
            copy_or_zero<false>(shared_address(&tile) + offset_in_tile(row, (piece ^ row % 8) * 8), from,
                                tile_key + row >= item.lowest && tile_key + row < item.length);
          }
        }
        commit_copies();
        wait_for_copies<0>();
        fence_shared_for_async();
      }
      full.arrive_expecting(lane < runs && !cut ? RUN * DIM * 2 : 0);
#pragma unroll 2
      for (int run = 0; run < runs; ++run) {
        const int run_page = __shfl_sync(~0u, page, run), run_slot = __shfl_sync(~0u, slot, run);
        if (!(cut_runs >> run & 1) && elected()) {
          char* to = reinterpret_cast<char*>(&tile) + run * 2 * EIGHT_BYTES;
          load_box(to, map, full, 0, head, run_slot, run_page);
          load_box(to + HALF_BYTES, map, full, 64, head, run_slot, run_page);
        }
      }
      if (first) shared.started.arrive_warp(), first = false;
      at.advance(), at.advance();
    }
  }
}

DEVICE void load_query_box(void* to, const TensorMap& map, Barrier& done, int column, int head, int token) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%3, %4, %5}], [%2], %6;" ::"r"(shared_address(to)),
      "l"(&map), "r"(shared_address(&done)), "r"(column), "r"(head), "r"(token), "l"(evict_first())
      : "memory");
}

DEVICE void prefetch_query_box(const TensorMap& map, int column, int head, int token) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map), "r"(column), "r"(head),
               "r"(token));
}

DEVICE void load_queries(Shared& shared, const TensorMap& map) {
  Cursor<QUERY_BARRIERS> at, freed;
  u32 loaded = 0;
  for (Cursor<ITEMS> step;; shared.plan.release(step)) {
    shared.plan.wait(step);
    const Item& item = shared.item[step.slot];
    if (uniform(item.tiles) == 0) return;
    const int token = uniform(item.token), head = uniform(item.head) * GROUP;
    // Where a buffer is freed only shortly before its next use, the queries wait in L2.
    if (loaded > 0 && elected()) {
#pragma unroll
      for (int box = 2; box < 2 * WARPGROUPS; ++box) {
        prefetch_query_box(map, box % 2 * 64, head, token + box / 2 * TOKENS);
      }
    }
#pragma unroll 1
    for (int group = 0; group < WARPGROUPS; ++group, ++loaded, at.advance()) {
      if (loaded == 1) shared.started.wait(0);
      if (loaded >= QUERY_SLOTS) shared.queries.empty[freed.slot].wait(freed.parity), freed.advance();
      if (elected()) {
        Barrier& full = shared.queries.full[at.slot];
        auto& tile = shared.query[loaded % QUERY_SLOTS];
        full.arrive_expecting(TOKENS * GROUP * DIM * 2);
        load_query_box(tile.panel[0], map, full, 0, head, token + group * TOKENS);
        load_query_box(tile.panel[1], map, full, 64, head, token + group * TOKENS);
      }
    }
  }
}

// A warpgroup's 64 rows. Row r is the head r % GROUP of the token r / GROUP.
struct Rows {
  Shared& shared;
  const Turns<WARPGROUPS> turns;
  const float factor, cap_factor;
  const int left;
  Cursor<SLOTS> at;
  float out[DIM / 2], peak[2], sum[2];

  // Columns up to `diagonal` are at or before the first token's position.
  template <int WIDTH>
  DEVICE void mask(float (&scores)[WIDTH / 2], int diagonal) const {
#pragma unroll
    for (int first = 0; first < WIDTH; first += 32) {
      if (first + 31 > diagonal || (WINDOW && first < diagonal + TOKENS - 1 - left)) {
#pragma unroll
        for (int h = 0; h < 2; ++h) {
          const int last = diagonal + (fragment_row() + 8 * h) / GROUP - fragment_column();
#pragma unroll
          for (int i = 0; i < 8; ++i) {
            const int column = first + i / 2 * 8 + i % 2;
            float& score = scores[column / 8 * 4 + 2 * h + i % 2];
            if (column > last || (WINDOW && column < last - left)) score = MINUS_INFINITY;
            asm volatile("" : "+f"(score));  // keeps the branch
          }
        }
      }
    }
  }

  // Takes the first WIDTH keys of the next tile. With `release`, it ends the use of a buffer of queries.
  template <int WIDTH>
  DEVICE void attend(const Tile<64, DIM>& query, Barrier& query_empty, bool release, int diagonal) {
    float scores[WIDTH / 2];
    const Operand queries(query.panel[0]);
    const CacheOperand keys(shared.tile[at.slot]);
    shared.ring.wait(at);
    begin_product();
#pragma unroll
    for (int k = 0; k < DIM; k += 16) wgmma<ELEMENT, 0, 0>(scores, queries.at(0, k), keys.at(0, k), k > 0);
    end_product();
    Cursor<SLOTS> next = at;
    next.advance();
    shared.ring.wait(next);  // for the values, here so that no branch divides the softmax
    wait_for_products<0>(scores);
    shared.ring.release_warp(at);
    if (release) query_empty.arrive_warp();

    if (CAPPED) {
#pragma unroll
      for (int i = 0; i < WIDTH / 2; ++i) scores[i] = exact_tanh(scores[i] * cap_factor);
    }
    if (WINDOW || diagonal < WIDTH - 1) mask<WIDTH>(scores, diagonal);
    float base[2], decay[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      float even = scores[2 * h], odd = scores[2 * h + 1];
#pragma unroll
      for (int i = 4 + 2 * h; i < WIDTH / 2; i += 4) even = fmaxf(even, scores[i]), odd = fmaxf(odd, scores[i + 1]);
      const float top = fmaxf(peak[h], row_max(fmaxf(even, odd)) * factor);
      base[h] = finite_peak(top), decay[h] = fast_exp2(peak[h] - base[h]), peak[h] = top;
      sum[h] *= decay[h];
    }
    scale_rows(out, decay);
    u32 weights[WIDTH / 4];
#pragma unroll
    for (int i = 0; i < WIDTH / 4; ++i) {
      const float x = fast_exp2(fmaf(scores[2 * i], factor, -base[i % 2]));
      const float y = fast_exp2(fmaf(scores[2 * i + 1], factor, -base[i % 2]));
      sum[i % 2] += x + y;
      weights[i] = rounded<ELEMENT>(x, y);
    }
    pin(out), pin(weights);

    const CacheOperand values(shared.tile[at.slot]);
    turns.take();
    begin_product();
#pragma unroll
    for (int k = 0; k < WIDTH; k += 16) wgmma<ELEMENT, 1>(out, weights + k / 4, values.at(k, 0), 1);
    end_product();
    turns.pass();
    wait_for_products<0>(out);
    shared.ring.release_warp(at);
  }

  // Passes over a tile of which the rows see nothing.
  DEVICE void skip(Barrier& query_empty, bool release) {
    if (release) query_empty.arrive_warp();
    shared.ring.wait(at), shared.ring.release_warp(at);
    turns.take(), turns.pass();
    shared.ring.wait(at), shared.ring.release_warp(at);
  }
};

DEVICE void attend_items(Shared& shared, int group, ELEMENT* output, float* lse, const SINK* sinks, int heads,
                         float factor, float cap_factor, int left) {
  Rows rows = {shared, {group}, factor, cap_factor, left};
  for (u32 done = 0;; ++done) {
    shared.plan.full[done % ITEMS].wait(done / ITEMS % 2);
    const Item& item = shared.item[done % ITEMS];
    int tiles = uniform(item.tiles);
    if (tiles == 0) break;
    int diagonal = uniform(item.unused >= (group + 1) * TOKENS ? -TOKENS
                                                                : item.position + group * TOKENS - item.first_key);
    clear(rows.out), clear(rows.sum);
    rows.peak[0] = rows.peak[1] = MINUS_INFINITY;
    auto& query = shared.query[(done * WARPGROUPS + group) % QUERY_SLOTS];
    Barrier& query_empty = shared.queries.empty[done % 2 * WARPGROUPS + group];
    shared.queries.full[done % 2 * WARPGROUPS + group].wait(done / 2 % 2);
#pragma unroll 1
    for (; tiles > 0; --tiles, diagonal -= KEYS) {
      const int width = diagonal + TOKENS;
      const bool release = tiles == 1;  // the last tile frees the queries
      if (width > KEYS - STEP) rows.attend<128>(query, query_empty, release, diagonal);
      else if (width > 64) rows.attend<96>(query, query_empty, release, diagonal);
      else if (width > 64 - STEP) rows.attend<64>(query, query_empty, release, diagonal);
      else if (width > 0) rows.attend<32>(query, query_empty, release, diagonal);
      else rows.skip(query_empty, release);
    }
    const int first_token = uniform(item.token) + group * TOKENS, first_head = uniform(item.head) * GROUP;
    const int unused = uniform(item.unused) - group * TOKENS;
    shared.plan.empty[done % ITEMS].arrive();
    float share[2];
    i64 index[2];
    bool real[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int row = fragment_row() + 8 * h, head = first_head + row % GROUP;
      const float2 result = finish_row(rows.peak[h], row_sum(rows.sum[h]), sink_of(sinks, head));
      real[h] = row / GROUP >= unused && row < TOKENS * GROUP;
      share[h] = result.x, index[h] = (i64)(first_token + row / GROUP) * heads + head;
      asm volatile("{.reg .pred p; setp.ne.s32 p, %2, 0; @p st.global.f32 [%0], %1;}" ::"l"(lse + index[h]),
                   "f"(result.y), "r"((int)(real[h] && threadIdx.x % 4 == 0)));
    }
    scale_rows(rows.out, share);
#pragma unroll
    for (int h = 0; h < 2; ++h) store_row(output + index[h] * DIM, real[h] ? DIM : 0, rows.out, h, 1.0f);
  }
}

extern "C" __global__ void __launch_bounds__(512, 1)
    prefill(const __grid_constant__ TensorMap query_map, const __grid_constant__ TensorMap key_map,
            const __grid_constant__ TensorMap value_map, const ELEMENT* value_cache, const int* table,
            const int* seq_lens, const int* offsets, const SINK* sinks, ELEMENT* output, float* lse, int2* faults,
            u32* counter, i64 page_stride, i64 slot_stride, i64 head_stride, int batch, int tokens, int kv_heads,
            int pages, int page_size, int max_pages, int left, float factor, float cap_factor) {
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  const int warp = uniform(threadIdx.x / 32), lane = threadIdx.x % 32;
  if (warp == 0) {
    if (lane < SLOTS) shared.ring.full[lane].init(32), shared.ring.empty[lane].init(4 * WARPGROUPS);
    if (lane < QUERY_BARRIERS) shared.queries.full[lane].init(1), shared.queries.empty[lane].init(4);
    if (lane < ITEMS) shared.plan.full[lane].init(1), shared.plan.empty[lane].init(512 - 32);
    if (lane == 0) shared.started.init(1);
    fence_shared_for_async();
  } else if (warp < 4) {
    const TensorMap* map = warp == 1 ? &key_map : warp == 2 ? &value_map : &query_map;
    if (elected()) asm volatile("prefetch.tensormap [%0];" ::"l"(map));
  } else if (warp == 4) {
    prefetch_table(table, (i64)batch * max_pages, blockIdx.x % 32 * 32 + lane);
    if (lane < 2) asm volatile("prefetch.global.L2 [%0];" ::"l"(lane ? seq_lens : offsets));
  }
  let_next_kernel_start();
  __syncthreads();

  if (warp >= 4) {
    take_registers<160>();
    attend_items(shared, warp / 4 - 1, output, lse, sinks, kv_heads * GROUP, factor, cap_factor, left);
    return;
  }
  give_up_registers<32>();
  if (warp == 0) {
    const int capacity = max_pages * page_size;
    const bool wrong = QUEUED ? take_items(shared, counter, seq_lens, offsets, batch, kv_heads, capacity, left)
                              : plan_items(shared, seq_lens, offsets, batch, kv_heads, capacity, left);
    const bool any = __any_sync(~0u, wrong);
    if (lane == 0) faults[blockIdx.x].x = any;
    fill_unowned(output, lse, sinks, offsets[0], offsets[batch], tokens, kv_heads * GROUP, blockIdx.x * 32 + lane,
                 gridDim.x * 32);
  } else if (warp == 3) {
    load_queries(shared, query_map);
  } else {
    const bool wrong = load_tiles(shared, warp == 2, warp == 2 ? value_map : key_map, value_cache, page_stride,
                                  slot_stride, head_stride, table, max_pages, pages, page_size);
    const bool any = __any_sync(~0u, wrong);
    if (threadIdx.x == 32) faults[blockIdx.x].y = any;
  }
}

// Raises what `prefill` found, with a thread for each of its blocks. An assertion is a function call, and ptxas
// serializes every wgmma of a kernel that has one.
extern "C" __global__ void report(const int2* faults) {
  wait_for_previous_kernel();
  const int2 fault = faults[threadIdx.x];
  if (fault.x) reject_length();
  else if (fault.y) reject_page();
}
