// The FP8 GEMM's consumer warpgroups. They know nothing of tiles but the flags in each stage.
#pragma once
#include "cluster.cuh"
#include "_shared/fp8/stages.cuh"
#include "_shared/fp8/wgmma.cuh"

// Both tries are under way at once.
DEVICE void wait_for_both(Barrier& first, Barrier& second, u32 parity) {
  asm volatile(
      "{.reg .pred p, q; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %2;"
      " mbarrier.try_wait.parity.shared::cta.b64 q, [%1], %2; and.pred p, p, q; @!p bra AGAIN;}" ::"r"(
          shared_address(&first)),
      "r"(shared_address(&second)), "r"(parity)
      : "memory");
}

// Hands part of the accumulator to the storer, and clears it.
template <int WIDTH>
DEVICE void stage_results(Tile<64, WIDTH>& tile, Barrier& empty, Barrier& full, u32 parity, float (&acc)[WIDTH / 2]) {
  empty.wait(parity ^ 1);
#pragma unroll
  for (int panel = 0; panel < WIDTH / 64; ++panel) {
    u32 pairs[16];
    round_pairs<ELEMENT>(pairs, reinterpret_cast<const float (&)[32]>(acc[32 * panel]));
    store_tile(reinterpret_cast<Tile<64, 64>&>(tile.panel[panel]), 0, pairs);
  }
  clear(acc);
  fence_shared_for_async(), full.arrive();
}

// A chunk is the result of one wgmma, 64 rows high. The warpgroups share out a tile's rows, or its columns if each has
// two chunks. Those then have the same column scales, and a short tile leaves out half of every warpgroup's work.
template <int BLOCK_M, int BLOCK_N>
DEVICE void run_consumer(Shared<BLOCK_M, BLOCK_N>& shared) {
  using Layout = Shared<BLOCK_M, BLOCK_N>;
  constexpr int WIDTH = Layout::WIDTH, CHUNKS = Layout::CHUNKS;
  constexpr bool TAKES_TURNS = K_GROUPED && BLOCK_N != 256;  // each of these two gains 2% to 8% where it is set
  constexpr bool WAITS_AHEAD = BLOCK_N == 256;
  const int group = uniform(threadIdx.x / 128) - 1, down = CHUNKS == 2 ? 0 : group, across = CHUNKS == 2 ? group : 0;
  const Turns<TAKES_TURNS ? Layout::CONSUMERS : 0> turns(group);
  Cursor<Layout::STAGES> at;
  float acc[CHUNKS][WIDTH / 2] = {}, partial[WIDTH / 2] = {};
  u32 flags = 0, staged = 0, my_row = 64 * down + fragment_row(), my_column = WIDTH * across + fragment_column();
  asm volatile("" : "+r"(my_row), "+r"(my_column));  // or the compiler works them out again for each k-block
  auto wait_for_stage = [&] { wait_for_both(shared.operands.full[at.slot], shared.scaling.full[at.slot], at.parity); };
  auto stage_if_new = [&](int chunk) {
    if (!(flags & NEW_TILE)) return;
    auto& ring = shared.staging[down + chunk];
    stage_results(shared.results[down + chunk][across], ring.empty[across], ring.full[across], staged, acc[chunk]);
    staged ^= chunk == CHUNKS - 1;
  };
  if (WAITS_AHEAD) wait_for_stage();
#pragma unroll 1
  while (!(flags & LAST)) {
    if (!WAITS_AHEAD) wait_for_stage();
    const int slot = at.slot;
    const auto& scales = shared.scales[slot];
    const Operand a(shared.a[slot].panel[0], 64 * down);
    const Operand b(shared.b[slot].panel[0], WIDTH * across);
    const Header header = scales.header;
    float row_scale[CHUNKS][2];
#if K_GROUPED
    const float2* columns = reinterpret_cast<const float2*>(scales.column_scale + my_column);
    constexpr int HELD = CHUNKS == 2 ? 10 : 8;  // the pairs of those that the registers hold beside a wgmma
    float2 held[HELD];
#endif
    at.advance();
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      if (RAGGED && chunk == 1 && flags & SHORT_TILE) {
        arrive_in_both(shared.operands.empty[slot]);
        stage_if_new(chunk), wait_for_stage();
        break;
      }
      turns.take();
      pin(partial), begin_product();
#pragma unroll
      for (int k = 0; k < 64; k += 16) {
        wgmma_e4m3(partial, a.at(64 * chunk, k), b.at(0, k), k > 0);
        if (k != 16) continue;
        // The warp waits here anyway, for room among the tensor cores' instructions.
        if (chunk == 0) flags = uniform(header.flags);
        const float* mine = scales.row_scale + (K_GROUPED ? 0 : flags % 4) + my_row;
#pragma unroll
        for (int i = 0; i < CHUNKS; ++i)
          if (chunk == (K_GROUPED ? i : 0)) row_scale[i][0] = mine[64 * i], row_scale[i][1] = mine[64 * i + 8];
#if K_GROUPED
#pragma unroll
        for (int j = 0; j < HELD && chunk == 0; ++j) held[j] = columns[4 * j];
#endif
        asm volatile("" ::: "memory");
      }
      end_product();
      turns.pass();
      if (!K_GROUPED && chunk == 0) shared.scaling.empty[slot].arrive();
      stage_if_new(chunk);
      if (WAITS_AHEAD && chunk == CHUNKS - 1 && !(flags & LAST)) wait_for_stage();
      wait_for_products<0>(partial);
      if (chunk == CHUNKS - 1) arrive_in_both(shared.operands.empty[slot]);
#if K_GROUPED
#pragma unroll
      for (int j = 0; j < WIDTH / 8; ++j) {
        const float2 pair = j < HELD ? held[j % HELD] : columns[4 * j];
#pragma unroll
        for (int i = 0; i < 4; ++i)
          acc[chunk][4 * j + i] += partial[4 * j + i] * (row_scale[chunk][i / 2] * (i % 2 ? pair.y : pair.x));
      }
      if (chunk == CHUNKS - 1) shared.scaling.empty[slot].arrive();
#else
#pragma unroll
      for (int i = 0; i < WIDTH / 2; ++i) {
        const float block_scale = across ? header.block_scale[1] : header.block_scale[2 * i / Layout::GRANULE];
        acc[chunk][i] += partial[i] * (row_scale[chunk][i / 2 % 2] * block_scale);
      }
#endif
      pin(acc[chunk]);
    }
  }
}
