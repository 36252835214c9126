// The products of a gated MLP, or of many, with the gate in their epilogues. The inner width is a multiple of 8.
//
// GATE_FORWARD or GATE_BACKWARD chooses the kernel. ACTIVATION is SiLU (0), GELU's tanh form (1), GELU (2) or gpt-oss's
// clamped gate (3). The gate and the up values are rows of `stride` elements, which if SORTED `pairs` names for each
// row of the product. If INTERLEAVED they alternate in the first of the two. Other outputs are in the product's order.
#pragma once
#include "arithmetic.cuh"
#include "grouped.cuh"
#include "reduce.cuh"

#if GATE_FORWARD || GATE_BACKWARD
DEVICE float sigmoid(float x) {
  float inverse = 1.0f + fast_exp2(x * -LOG2E);
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(inverse));
  return inverse;
}

struct Gated {
  float value, for_gate, for_up;  // and its two slopes
};

struct Gate {
  float alpha, limit;

  // A NaN stays one.
  DEVICE Gated operator()(float gate, float up) const {
    const bool clamps = ACTIVATION == 3, high = clamps && gate > limit, outside = clamps && fabsf(up) > limit;
    const float x = high ? limit : gate, y = (outside ? copysignf(limit, up) : up) + (clamps ? 1.0f : -0.0f);
    float share, rise;  // the activation is x * share
    if (ACTIVATION == 2) {
      share = 0.5f + 0.5f * erff(x * 0.7071067811865476f);
      rise = fast_exp2(x * x * (-0.5f * LOG2E)) * 0.3989422804014327f;
    } else if (ACTIVATION == 1) {
      share = sigmoid(x * (x * x * 0.0713548162726f + 1.5957691216057308f));
      rise = share * (1.0f - share) * (x * x * (3 * 0.0713548162726f) + 1.5957691216057308f);
    } else {
      share = sigmoid(clamps ? alpha * x : x);
      rise = share * (1.0f - share) * (clamps ? alpha : 1.0f);
    }
    return {x * share * y, high ? 0.0f : (share + x * rise) * y, outside ? 0.0f : x * share};
  }

  // For a pair of the channels of two chunks: the gate's and the up values', or two adjacent ones if INTERLEAVED.
  DEVICE void on_pair(const Chunk (&values)[2], int pair, Gated (&results)[2]) const {
    const float2 a = INTERLEAVED ? get_pair(values[pair / 2], pair % 2 * 2) : get_pair(values[0], pair);
    const float2 b = INTERLEAVED ? get_pair(values[pair / 2], pair % 2 * 2 + 1) : get_pair(values[1], pair);
    results[0] = (*this)(a.x, INTERLEAVED ? a.y : b.x), results[1] = (*this)(INTERLEAVED ? b.x : a.y, b.y);
  }
};

// Where a row's two chunks for these channels start.
template <typename Pointer>
DEVICE Pointer chunk_at(Pointer gates, Pointer ups, int row, int stride, int channel, int which) {
  return in_row(INTERLEAVED ? gates + 2 * channel + 8 * which : (which ? ups : gates) + channel, row, stride);
}
#endif

#if GATE_FORWARD
struct ApplyGate {
  static constexpr int CHUNKS = 2, HALF = TILE_WIDTH / 2;
  static constexpr bool MOVES = SORTED;
  ELEMENT *gates, *ups, *hidden;
  const BIAS* bias;
  const int* places;
  int stride, inner;
  Gate gate;
  struct Fetched {};

  DEVICE int chunk(int lane, int which) const { return INTERLEAVED ? 2 * lane + which : lane + HALF / 8 * which; }
  DEVICE void fetch(Place, Row, Fetched&) const {}

  DEVICE void adjust(Place place, Total& total) const {
#ifndef NO_BIAS
    const int width = INTERLEAVED ? 2 * inner : inner;
    const BIAS* vector = bias + i64(place.matrix) * 2 * inner;
    add_vector<0, HALF / 2>(total, vector, place.column, width);
    add_vector<HALF / 2, HALF / 2>(total, vector + !INTERLEAVED * inner, place.column + INTERLEAVED * HALF, width);
#endif
  }

  DEVICE void finish(Place place, Row row, const Chunk (&values)[2], Fetched) const {
    const int channel = place.column / (INTERLEAVED ? 2 : 1) + 8 * row.lane;
    const bool inside = row.exists && channel < inner;
    for (int j = 0; j < 2; ++j) store_if(inside, chunk_at(gates, ups, row.place, stride, channel, j), values[j]);
    Chunk out;
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      Gated results[2];
      gate.on_pair(values, pair, results);
      set_pair(out, pair, results[0].value, results[1].value);
    }
    store_if(inside, in_row(hidden + channel, row.index, inner), out);
  }
};

// Both projections, and hidden = activation(gate) * up. It is PAIRED unless INTERLEAVED.
PRODUCT_KERNEL gate_forward(LEFT_PARAMETERS, const __grid_constant__ TensorMap gate_weight,
                            const __grid_constant__ TensorMap up_weight, ELEMENT* gates, ELEMENT* ups, ELEMENT* hidden,
                            const BIAS* bias, const int* pairs, const int* ends, int groups, int rows, int depth,
                            int inner, int stride, float alpha, float limit) {
  const RaggedRows<int, false> tiles = {{ends, groups, rows}, depth, INTERLEAVED ? 2 * inner : inner};
  const ApplyGate work = {gates, ups, hidden, bias, pairs, stride, inner, {alpha, limit}};
  multiply_and_finish(LEFT, gate_weight, up_weight, tiles, work);
}
#endif

#if GATE_BACKWARD
struct ThroughGate {
  static constexpr int CHUNKS = 1;
  static constexpr bool MOVES = SORTED;
  const ELEMENT *gates, *ups;
  ELEMENT *for_gates, *for_ups, *hidden;
  const WEIGHT* weights;
  float* shares;
  const int* places;
  int stride, inner, rows;
  Gate gate;

  struct Fetched {
    Chunk saved[2];
    u32 weight;  // its bits, since to convert them would be to wait for them
  };

  DEVICE int chunk(int lane, int) const { return lane; }
  DEVICE void adjust(Place, Total&) const {}

  DEVICE void fetch(Place place, Row row, Fetched& found) const {
    const int channel = place.column + 8 * row.lane;
    const bool inside = row.exists && channel < inner;
    for (int j = 0; j < 2; ++j) load_if(inside, chunk_at(gates, ups, row.place, stride, channel, j), found.saved[j]);
    if (SORTED && sizeof(WEIGHT) == 4) found.weight = reinterpret_cast<const u32*>(weights)[row.place];
    else if (SORTED) found.weight = reinterpret_cast<const unsigned short*>(weights)[row.place];
  }

  DEVICE void finish(Place place, Row row, const Chunk (&grads)[1], const Fetched& fetched) const {
    const int channel = place.column + 8 * row.lane;
    const bool inside = row.exists && channel < inner;
    const float weight = SORTED ? get_pair(Pack<WEIGHT, 2>{fetched.weight}, 0).x : 1.0f;
    Chunk weighted, slopes[2];
    float share = 0.0f;
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      Gated g[2];
      gate.on_pair(fetched.saved, pair, g);
      const float2 grad = get_pair(grads[0], pair);
      const float x = grad.x * weight, y = grad.y * weight;
      share += grad.x * g[0].value + grad.y * g[1].value;
      set_pair(weighted, pair, g[0].value * weight, g[1].value * weight);
      if (INTERLEAVED) {
        set_pair(slopes[pair / 2], pair % 2 * 2, x * g[0].for_gate, x * g[0].for_up);
        set_pair(slopes[pair / 2], pair % 2 * 2 + 1, y * g[1].for_gate, y * g[1].for_up);
      } else {
        set_pair(slopes[0], pair, x * g[0].for_gate, y * g[1].for_gate);
        set_pair(slopes[1], pair, x * g[0].for_up, y * g[1].for_up);
      }
    }
    store_if(inside && hidden, in_row(hidden + channel, row.index, inner), weighted);
    for (int j = 0; j < 2; ++j)
      store_if(inside && for_gates, chunk_at(for_gates, for_ups, row.index, stride, channel, j), slopes[j]);
    if (SORTED) {
      float* to = in_row(shares + i64(place.column / TILE_WIDTH) * rows, row.place, 1);
      store_if(shares && row.exists && row.lane == 0, to, lane_sum<32>(inside ? share : 0.0f));
    }
  }
};

// The product gives the gradient of hidden, which is made again. Outputs may be null. If SORTED, each row has a
// weight, by which all three are multiplied, and each tile of columns leaves its share of that weight's gradient.
PRODUCT_KERNEL gate_backward(LEFT_PARAMETERS, const __grid_constant__ TensorMap down_weight, const ELEMENT* gates,
                             const ELEMENT* ups, ELEMENT* for_gates, ELEMENT* for_ups, ELEMENT* hidden,
                             const WEIGHT* weights, float* shares, const int* pairs, const int* ends, int groups,
                             int rows, int depth, int inner, int stride, float alpha, float limit) {
  const RaggedRows<int, false> tiles = {{ends, groups, rows}, depth, inner};
  const ThroughGate work = {gates, ups, for_gates, for_ups, hidden, weights, shares, pairs, stride, inner, rows,
                            {alpha, limit}};
  multiply_and_finish(LEFT, down_weight, down_weight, tiles, work);
}
#endif
