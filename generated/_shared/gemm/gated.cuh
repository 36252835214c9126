// The GEMMs of a gated MLP, or of many, with the gate in their epilogues. The inner width is a multiple of 8.
//
// GATE_FORWARD or GATE_BACKWARD chooses the kernel. ACTIVATION is as in gating.cuh. The gate and the up values are rows
// of `stride` elements, which if SORTED `pairs` names for each row of the GEMM. If INTERLEAVED they alternate in the
// first of the two. Other outputs are in the GEMM's order.
#pragma once
#include "arithmetic.cuh"
#include "_shared/gemm/grouped.cuh"
#include "reduce.cuh"

#if GATE_FORWARD || GATE_BACKWARD
#include "_shared/common/gating.cuh"

// For a pair of the channels of two chunks: the gate's and the up values', or two adjacent ones if INTERLEAVED.
DEVICE void gate_pair(const Gating& gate, const Chunk (&values)[2], int pair, Gated (&results)[2]) {
  const float2 a = INTERLEAVED ? get_pair(values[pair / 2], pair % 2 * 2) : get_pair(values[0], pair);
  const float2 b = INTERLEAVED ? get_pair(values[pair / 2], pair % 2 * 2 + 1) : get_pair(values[1], pair);
  results[0] = gate(a.x, INTERLEAVED ? a.y : b.x), results[1] = gate(INTERLEAVED ? b.x : a.y, b.y);
}

// Where a row's two chunks for these channels start.
template <typename Pointer>
DEVICE Pointer chunk_at(Pointer gates, Pointer ups, int row, int stride, int channel, int which) {
  return in_row(INTERLEAVED ? gates + 2 * channel + 8 * which : (which ? ups : gates) + channel, row, stride);
}
#endif

#if GATE_FORWARD
struct GateForward {
  static constexpr int CHUNKS = 2, HALF = BLOCK_N / 2;
  static constexpr bool MAPS_ROWS = SORTED;
  ELEMENT *gates, *ups, *hidden;
  const BIAS* bias;
  const int* row_map;
  int stride, inner;
  Gating gate;
  struct Fetched {};

  DEVICE int chunk(int lane, int which) const { return INTERLEAVED ? 2 * lane + which : lane + HALF / 8 * which; }
  DEVICE void fetch(TileCoord, Row, Fetched&) const {}

  DEVICE void adjust(TileCoord coord, Accumulator& acc) const {
#ifndef NO_BIAS
    const int width = INTERLEAVED ? 2 * inner : inner;
    const BIAS* vector = bias + i64(coord.matrix) * 2 * inner;
    add_vector<0, HALF / 2>(acc, vector, coord.column, width);
    add_vector<HALF / 2, HALF / 2>(acc, vector + !INTERLEAVED * inner, coord.column + INTERLEAVED * HALF, width);
#endif
  }

  DEVICE void finish(TileCoord coord, Row row, const Chunk (&values)[2], Fetched) const {
    const int channel = coord.column / (INTERLEAVED ? 2 : 1) + 8 * row.lane;
    const bool inside = row.exists && channel < inner;
    for (int j = 0; j < 2; ++j) store_if(inside, chunk_at(gates, ups, row.in_memory, stride, channel, j), values[j]);
    Chunk out;
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      Gated results[2];
      gate_pair(gate, values, pair, results);
      set_pair(out, pair, results[0].value, results[1].value);
    }
    store_if(inside, in_row(hidden + channel, row.index, inner), out);
  }
};

// Both projections, and hidden = activation(gate) * up. It is PAIRED unless INTERLEAVED.
GEMM_KERNEL gate_forward(u32* counter, A_PARAMETERS, const __grid_constant__ TensorMap gate_weight,
                         const __grid_constant__ TensorMap up_weight, ELEMENT* gates, ELEMENT* ups, ELEMENT* hidden,
                         const BIAS* bias, const int* pairs, const int* ends, int groups, int rows, int size_k,
                         int inner, int stride, float alpha, float limit) {
  const MGrouped<int, false> scheduler = {{ends, groups, rows}, size_k, INTERLEAVED ? 2 * inner : inner};
  const GateForward epilogue = {gates, ups, hidden, bias, pairs, stride, inner, {alpha, limit}};
  gemm_with_epilogue_warps(counter, A_OPERAND, gate_weight, up_weight, scheduler, epilogue);
}
#endif

#if GATE_BACKWARD
struct GateBackward {
  static constexpr int CHUNKS = 1;
  static constexpr bool MAPS_ROWS = SORTED;
  const ELEMENT *gates, *ups;
  ELEMENT *dgates, *dups, *hidden;
  const WEIGHT* weights;
  float* shares;
  const int* row_map;
  int stride, inner, rows;
  Gating gate;

  struct Fetched {
    Chunk saved[2];
    u32 weight;  // its bits, since to convert them would be to wait for them
  };

  DEVICE int chunk(int lane, int) const { return lane; }
  DEVICE void adjust(TileCoord, Accumulator&) const {}

  DEVICE void fetch(TileCoord coord, Row row, Fetched& found) const {
    const int channel = coord.column + 8 * row.lane;
    const bool inside = row.exists && channel < inner;
    for (int j = 0; j < 2; ++j)
      load_if(inside, chunk_at(gates, ups, row.in_memory, stride, channel, j), found.saved[j]);
    if (SORTED && sizeof(WEIGHT) == 4) found.weight = reinterpret_cast<const u32*>(weights)[row.in_memory];
    else if (SORTED) found.weight = reinterpret_cast<const unsigned short*>(weights)[row.in_memory];
  }

  DEVICE void finish(TileCoord coord, Row row, const Chunk (&grads)[1], const Fetched& fetched) const {
    const int channel = coord.column + 8 * row.lane;
    const bool inside = row.exists && channel < inner;
    const float weight = SORTED ? get_pair(Pack<WEIGHT, 2>{fetched.weight}, 0).x : 1.0f;
    Chunk weighted, gradients[2];
    float share = 0.0f;
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      Gated g[2];
      gate_pair(gate, fetched.saved, pair, g);
      const float2 grad = get_pair(grads[0], pair);
      const float x = grad.x * weight, y = grad.y * weight;
      share += grad.x * g[0].value + grad.y * g[1].value;
      set_pair(weighted, pair, g[0].value * weight, g[1].value * weight);
      if (INTERLEAVED) {
        set_pair(gradients[pair / 2], pair % 2 * 2, x * g[0].dgate, x * g[0].dup);
        set_pair(gradients[pair / 2], pair % 2 * 2 + 1, y * g[1].dgate, y * g[1].dup);
      } else {
        set_pair(gradients[0], pair, x * g[0].dgate, y * g[1].dgate);
        set_pair(gradients[1], pair, x * g[0].dup, y * g[1].dup);
      }
    }
    store_if(inside && hidden, in_row(hidden + channel, row.index, inner), weighted);
    for (int j = 0; j < 2; ++j)
      store_if(inside && dgates, chunk_at(dgates, dups, row.index, stride, channel, j), gradients[j]);
    if (SORTED) {
      float* to = in_row(shares + i64(coord.column / BLOCK_N) * rows, row.in_memory, 1);
      store_if(shares && row.exists && row.lane == 0, to, lane_sum<32>(inside ? share : 0.0f));
    }
  }
};

// The GEMM gives the gradient of hidden, which is recomputed. Outputs may be null. If SORTED, each row has a
// weight, by which all three are multiplied, and each tile of columns leaves its share of that weight's gradient.
GEMM_KERNEL gate_backward(u32* counter, A_PARAMETERS, const __grid_constant__ TensorMap down_weight,
                          const ELEMENT* gates, const ELEMENT* ups, ELEMENT* dgates, ELEMENT* dups, ELEMENT* hidden,
                          const WEIGHT* weights, float* shares, const int* pairs, const int* ends, int groups, int rows,
                          int size_k, int inner, int stride, float alpha, float limit) {
  const MGrouped<int, false> scheduler = {{ends, groups, rows}, size_k, inner};
  const GateBackward epilogue = {gates,  ups,   dgates, dups,  hidden, weights,
                                 shares, pairs, stride, inner, rows,   {alpha, limit}};
  gemm_with_epilogue_warps(counter, A_OPERAND, down_weight, down_weight, scheduler, epilogue);
}
#endif
