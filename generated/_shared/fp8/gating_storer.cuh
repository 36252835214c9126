// The storer warps of a GATED GEMM, whose tiles hold 128 columns of the gate beside those of the up values.
//
// That is one block of the next GEMM's operand, so they gate and quantise it while the consumers compute the next tile.
#pragma once
#include "_shared/common/gating.cuh"
#include "_shared/fp8/activations.cuh"
#include "_shared/fp8/stages.cuh"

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

DEVICE u32 largest_pair(const RowPart& values) {
  u32 both = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) both = larger_magnitudes<ELEMENT>(both, values[i / 4].word[i % 4]);
  return both;
}

// The largest magnitude in the row of each, as a pair.
DEVICE float2 largest_in_rows(const RowPart& first, const RowPart& second) {
  const u32 x = largest_pair(first), y = largest_pair(second);
  u32 both = larger_magnitudes<ELEMENT>(__byte_perm(x, y, 0x5410), __byte_perm(x, y, 0x7632));
#pragma unroll
  for (int distance = 1; distance < 8; distance *= 2)
    both = larger_magnitudes<ELEMENT>(both, __shfl_xor_sync(~0u, both, distance));
  return get_pair(Pack<ELEMENT, 2>{both}, 0);
}

DEVICE void store_quantised(bool wanted, Blocked to, int block, int row, const RowPart& values, float largest) {
  const float scale = scale_for(__float_as_uint(largest)), factor = __frcp_rn(scale);
  const i64 line = to.index(block, row);
  store_if(wanted && threadIdx.x % 8 == 0, to.scale + line, scale);
#pragma unroll
  for (int panel = 0; panel < 2; ++panel) {
    const auto chunk = to_e4m3(factor, [&](int c) { return element(values[panel], c); });
    if (wanted) store_chunk(to.data + 128 * line + 64 * panel + threadIdx.x % 8 * 8, chunk);
  }
}

// The warps take a tile's rows in turn, four at a time. A tile with no k-loop is zeros, whatever has been staged.
DEVICE void run_storer(Shared<128, 256>& shared, const Problem& problem, Scheduler<128> scheduler, int storer,
                       const GateArguments& gate) {
  const int lane = threadIdx.x % 32;
  u32 parity = 0;
  Queue queue(shared.tiles);
  for (TileCoord coord; scheduler.next(queue, coord); parity ^= 1) {
    const int first = coord.row, rows = min(coord.rows - first, 128);
    const int column = 128 * coord.across + lane % 8 * 8;
    const bool has_sums = coord.k_blocks > 0;
    if (gate.pairs && has_sums && coord.across == 0) {
#pragma unroll 1
      for (int row = first + 32 * storer + lane; row < first + rows; row += 32 * shared.STORERS)
        gate.places[gate.pairs[row]] = row;
    }
    for (auto& ring : shared.staging) ring.full[0].wait(parity), ring.full[1].wait(parity);
#pragma unroll 1
    for (int top = 4 * storer; top < rows; top += 4 * shared.STORERS) {
      const int row = top + lane / 8;
      RowPart sides[2] = {}, hidden;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int side = i / 2, panel = i % 2;
        const char* from = shared.results[top / 64][side].panel[panel] + row % 64 * 128 + (lane % 8 ^ row % 8) * 16;
        if (has_sums) sides[side][panel] = *reinterpret_cast<const Pack<ELEMENT, 8>*>(from);
      }
#pragma unroll
      for (int i = 0; i < (SAVES_UP ? 2 : 4); ++i) {
        ELEMENT* out = problem.segments[i / 2].out;
        store_if(out && row < rows && column + i % 2 * 64 < problem.width,
                 in_row(out + column, first + row, gate.stride) + i % 2 * 64, sides[i / 2][i % 2]);
      }
      if (!has_sums) continue;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float2 x = get_pair(sides[0][i / 4], i % 4), y = get_pair(sides[1][i / 4], i % 4);
        set_pair(hidden[i / 4], i % 4, gate.gating(x.x, y.x).value, gate.gating(x.y, y.y).value);
      }
      const float2 largest = largest_in_rows(hidden, SAVES_UP ? sides[1] : hidden);
      store_quantised(row < rows, gate.hidden, coord.across, first + row, hidden, largest.x);
      if (SAVES_UP) store_quantised(row < rows, gate.saved, coord.across, first + row, sides[1], largest.y);
    }
    for (auto& ring : shared.staging) ring.empty[0].arrive(), ring.empty[1].arrive();
  }
}
