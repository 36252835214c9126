// The storer warps of a GATED GEMM, whose tiles hold 128 columns of the gate beside those of the up values.
//
// That is one block of the next GEMM's operand, so they gate and quantise it while the consumers compute the next tile.
// Beside wgmma each access to shared memory takes long. So a warp has several rows under way, and no branches.
#pragma once
#include "_shared/common/gating.cuh"
#include "_shared/fp8/activations_next.cuh"
#include "_shared/fp8/stages_next.cuh"

// The gate and the up values themselves go to their segments' results, where there are any.
struct GateArguments {
  Gating gating;
  int stride;             // of those results
  Blocked hidden, saved;  // for the gated and, if SAVES_UP, the up values
  const int* pairs;       // of each row, or null
  int* places;            // gets the row of each pair
};

// Eight lanes share a row of 128 values. Each has a chunk in both of its panels.
using RowPart = Pack<ELEMENT, 8>[2];

constexpr int STEP_ROWS = 8;  // a warp's: two for each lane, four apart

DEVICE u32 largest_pair(const RowPart& values) {
  u32 pair = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) pair = larger_magnitudes<ELEMENT>(pair, values[i / 4].word[i % 4]);
  return pair;
}

// The largest magnitudes of two rows, which share the shuffles.
DEVICE float2 largest_in_rows(const RowPart (&rows)[2]) {
  const u32 upper = largest_pair(rows[0]), lower = largest_pair(rows[1]);
  u32 both = larger_magnitudes<ELEMENT>(__byte_perm(upper, lower, 0x5410), __byte_perm(upper, lower, 0x7632));
#pragma unroll
  for (int distance = 1; distance < 8; distance *= 2)
    both = larger_magnitudes<ELEMENT>(both, __shfl_xor_sync(~0u, both, distance));
  return get_pair(Pack<ELEMENT, 2>{both}, 0);
}

// __frcp_rn without its branch for extreme exponents, which no finite scale has. fminf keeps infinity's inverse zero.
DEVICE float inverse_of(float scale) {
  float guess;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(guess) : "f"(scale));
  return fmaf(guess, fminf(fmaf(-scale, guess, 1.0f), 1.0f), guess);
}

DEVICE void store_if(bool wanted, e4m3* to, const Pack<e4m3, 8>& chunk) {
  asm volatile("{.reg .pred p; setp.ne.s32 p, %3, 0; @p st.global.v2.b32 [%0], {%1, %2};}" ::"l"(to),
               "r"(chunk.word[0]), "r"(chunk.word[1]), "r"(int(wanted)));
}

// This lane's two rows of a tile, from `row` on.
DEVICE void store_quantised(Blocked to, TileCoord coord, int row, const RowPart (&rows)[2], float2 largest) {
  const i64 line = to.index(coord.across, row);
  e4m3* data = to.data + 128 * line + threadIdx.x % 8 * 8;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const bool inside = row + 4 * r < coord.rows;
    const float scale = scale_for(__float_as_uint(r ? largest.y : largest.x)), factor = inverse_of(scale);
    store_if(inside && threadIdx.x % 8 == 0, to.scale + line + 4 * r, scale);
#pragma unroll
    for (int panel = 0; panel < 2; ++panel)
      store_if(inside, data + 512 * r + 64 * panel, to_e4m3(factor, [&](int c) { return element(rows[r][panel], c); }));
  }
}

DEVICE void store_wide(ELEMENT* out, int stride, int width, TileCoord coord, int row, const RowPart (&rows)[2]) {
  const int column = 128 * coord.across + threadIdx.x % 8 * 8;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int r = i / 2, panel = i % 2;
    const bool wanted = out && row + 4 * r < coord.rows && column + 64 * panel < width;
    store_if(wanted, in_row(out + column, row + 4 * r, stride) + 64 * panel, rows[r][panel]);
  }
}

DEVICE void load_staged(RowPart (&rows)[2], const Tile<64, 128>& tile, u32 row) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const u32 mine = row + i / 2 * 4, offset = mine * 128 + (threadIdx.x ^ mine) % 8 * 16;
    rows[i / 2][i % 2] = *reinterpret_cast<const Pack<ELEMENT, 8>*>(tile.panel[i % 2] + offset);
  }
}

// In place of the gate.
DEVICE void apply_gate(Gating gating, RowPart (&gates)[2], const RowPart (&ups)[2]) {
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    auto& chunk = gates[i / 8][i / 4 % 2];
    const float2 x = get_pair(chunk, i % 4), y = get_pair(ups[i / 8][i / 4 % 2], i % 4);
    set_pair(chunk, i % 4, gating(x.x, y.x).value, gating(x.y, y.y).value);
  }
}

// The warps take a tile's rows in turn. A tile with no k-loop is zeros, whatever has been staged for it.
DEVICE void run_storer(Shared<128, 256>& shared, const Problem& problem, Scheduler<128> scheduler, int storer,
                       const GateArguments& gate) {
  constexpr int STORERS = Shared<128, 256>::STORERS;
  const u32 lane = threadIdx.x % 32;
  u32 parity = 0;
  Queue queue(shared.tiles);
  for (TileCoord coord; scheduler.next(queue, coord); parity ^= 1) {
    const int rows = min(coord.rows - coord.row, 128);
    auto store_side = [&](int side, int row, const RowPart(&values)[2]) {
      store_wide(problem.segments[side].out, gate.stride, problem.width, coord, row, values);
    };
    if (gate.pairs && coord.k_blocks > 0 && coord.across == 0) {
#pragma unroll 1
      for (int row = coord.row + 32 * storer + lane; row < coord.row + rows; row += 32 * STORERS)
        gate.places[gate.pairs[row]] = row;
    }
    for (auto& ring : shared.staging) ring.full[0].wait(parity), ring.full[1].wait(parity);
#pragma unroll 1
    for (int top = STEP_ROWS * storer; top < rows; top += STEP_ROWS * STORERS) {
      const int row = coord.row + top + lane / 8;
      if (coord.k_blocks == 0) {
        const RowPart zeros[2] = {};
        store_side(0, row, zeros), store_side(1, row, zeros);
        continue;
      }
      RowPart values[2], ups[2];
      load_staged(values, shared.results[top / 64][0], top % 64 + lane / 8);
      load_staged(ups, shared.results[top / 64][1], top % 64 + lane / 8);
      __syncwarp();  // or ptxas moves each load down to its use
      store_side(0, row, values);
      if (!SAVES_UP) store_side(1, row, ups);
      const float2 largest_up = SAVES_UP ? largest_in_rows(ups) : float2{};
      apply_gate(gate.gating, values, ups);
      const float2 largest = largest_in_rows(values);
      if (SAVES_UP) store_quantised(gate.saved, coord, row, ups, largest_up);
      store_quantised(gate.hidden, coord, row, values, largest);
    }
    for (auto& ring : shared.staging) ring.empty[0].arrive(), ring.empty[1].arrive();
  }
}
