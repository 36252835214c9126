// The products of a gated MLP, or of many, with the gate in their epilogues. The inner width is a multiple of 8.
//
// GATE_FORWARD or GATE_BACKWARD chooses the kernel. ACTIVATION is SiLU (0), GELU's tanh form (1), GELU (2) or gpt-oss's
// clamped gate (3). The gate and the up values are rows of `stride` elements, which `pairs`, if given, names for each
// row of the product. If INTERLEAVED they alternate in the first of the two. Other outputs are in the product's order.
#pragma once
#include "arithmetic.cuh"
#include "grouped.cuh"
#include "reduce.cuh"

#if GATE_FORWARD || GATE_BACKWARD
using Chunk = Pack<ELEMENT, 8>;
constexpr int CHUNKS = TILE_WIDTH / 32;  // in a thread's row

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

struct GateLine {
  int row, pair;  // the row is -1 past the end, and the pair is always valid

  DEVICE static GateLine at(Place place, int row, const int* pairs) {
    const int inside = min(row, place.rows - 1);
    return {row < place.rows ? row : -1, pairs ? __ldg(pairs + inside) : inside};
  }
};
#endif

#if GATE_FORWARD
struct ApplyGate {
  ELEMENT *gates, *ups, *hidden;
  const BIAS* bias;
  const int* pairs;
  int stride, inner;
  Gate gate;
  using Line = GateLine;

  DEVICE Line line(Place place, int row) const { return Line::at(place, row, pairs); }

  DEVICE void finish(Place place, const Line (&lines)[2], Total& total) const {
    constexpr int HALF = TILE_WIDTH / 2, GAP = INTERLEAVED ? HALF : 0;  // columns between the halves
    const int width = INTERLEAVED ? 2 * inner : inner;
#ifndef NO_BIAS
    const BIAS* vector = bias + i64(place.matrix) * 2 * inner;
    add_vector<0, HALF / 2>(total, vector, place.column, width);
    add_vector<HALF / 2, HALF / 2>(total, INTERLEAVED ? vector : vector + inner, place.column + GAP, width);
#endif
#pragma unroll
    for (int i = 0; i < CHUNKS; ++i) {
      const int h = i / (CHUNKS / 2), g = i % (CHUNKS / 2), column = place.column + 32 * g + chunk_column();
      const Chunk values[2] = {chunk_of<ELEMENT>(total, h, g), chunk_of<ELEMENT>(total, h, g + CHUNKS / 2)};
      const bool first = lines[h].row >= 0 && column < width, second = first && column + GAP < width;
      const i64 saved = i64(lines[h].pair) * stride + column;
      store_if(first, gates + saved, values[0]);
      store_if(second, (INTERLEAVED ? gates + GAP : ups) + saved, values[1]);
      Chunk out;
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        Gated results[2];
        gate.on_pair(values, pair, results);
        set_pair(out, pair, results[0].value, results[1].value);
      }
      ELEMENT* row = hidden + i64(lines[h].row) * inner;
      if (INTERLEAVED) {
        store_if(first, row + column / 2, Pack<ELEMENT, 4>{out.word[0], out.word[1]});
        store_if(second, row + (column + GAP) / 2, Pack<ELEMENT, 4>{out.word[2], out.word[3]});
      } else {
        store_if(first, row + column, out);
      }
    }
  }
};

// Both projections, and hidden = activation(gate) * up. It is PAIRED unless INTERLEAVED.
PRODUCT_KERNEL gate_forward(LEFT_PARAMETERS, const __grid_constant__ TensorMap gate_weight,
                            const __grid_constant__ TensorMap up_weight, ELEMENT* gates, ELEMENT* ups, ELEMENT* hidden,
                            const BIAS* bias, const int* pairs, const int* ends, int groups, int rows, int depth,
                            int inner, int stride, float alpha, float limit) {
  const RaggedRows<int, false> tiles = {{ends, groups, rows}, depth, INTERLEAVED ? 2 * inner : inner};
  const ApplyGate work = {gates, ups, hidden, bias, pairs, stride, inner, {alpha, limit}};
  multiply_tiles(LEFT, gate_weight, up_weight, tiles, work);
}
#endif

#if GATE_BACKWARD
#ifdef WEIGHTED
constexpr bool HAS_WEIGHTS = true;
#else
constexpr bool HAS_WEIGHTS = false;
#endif

struct ThroughGate {
  const ELEMENT *gates, *ups;
  ELEMENT *for_gates, *for_ups, *hidden;
  const WEIGHT* weights;
  float* shares;
  const int* pairs;
  int stride, inner, rows;
  Gate gate;

  struct Line : GateLine {
    float weight;
  };

  static constexpr int SPAN = INTERLEAVED ? 64 : 32;  // from one of a thread's chunks to the next

  // Where a row's two chunks for these channels start.
  template <typename Pointer>
  DEVICE Pointer chunk_at(Pointer first, Pointer second, int row, int channel, int which) const {
    return i64(row) * stride + (INTERLEAVED ? first + 2 * channel + 8 * which : (which ? second : first) + channel);
  }

  DEVICE Line line(Place place, int row) const {
    const GateLine line = GateLine::at(place, row, pairs);
    return {line, weights ? widened(weights[line.pair]) : 1.0f};
  }

  // A row's loads are all in flight at once. The loop over the two stays a loop, or ptxas keeps the floats and spills.
  DEVICE void finish(Place place, const Line (&lines)[2], Total& total) const {
    const int first = place.column + chunk_column();
    Chunk grads[2][CHUNKS], saved[CHUNKS][2] = {};
    auto fetch = [&](int g, int pair, int end) {
      for (int j = 0; j < 2; ++j) load_if(32 * g < end, chunk_at(gates, ups, pair, first, j) + g * SPAN, saved[g][j]);
    };
#pragma unroll
    for (int g = 0; g < CHUNKS; ++g) {
      for (int h = 0; h < 2; ++h) grads[h][g] = chunk_of<ELEMENT>(total, h, g);
      fetch(g, lines[0].pair, inner - first);
    }
#pragma unroll 1
    for (int h = 0; h < 2; ++h) {
      const Line line = h ? lines[1] : lines[0];
      const int end = line.row < 0 ? 0 : inner - first;
      float share = 0.0f;
#pragma unroll
      for (int g = 0; g < CHUNKS; ++g) {
        Chunk weighted, slopes[2];
        const float sum = on_chunk(grads[0][g], saved[g], HAS_WEIGHTS ? line.weight : 1.0f, weighted, slopes);
        share += sum, grads[0][g] = grads[1][g];
        fetch(g, lines[1].pair, h ? 0 : inner - first);
        store_if(32 * g < end && hidden, hidden + i64(line.row) * inner + first + 32 * g, weighted);
        for (int j = 0; j < 2; ++j)
          store_if(32 * g < end && for_gates, chunk_at(for_gates, for_ups, line.row, first, j) + g * SPAN, slopes[j]);
      }
      if (HAS_WEIGHTS) {
        share = lane_sum<4>(share);
        if (shares && line.row >= 0 && threadIdx.x % 4 == 0)
          shares[i64(place.column / TILE_WIDTH) * rows + line.pair] = share;
        __syncwarp();
      }
    }
  }

  // Returns the product of hidden with its gradient.
  DEVICE float on_chunk(const Chunk& grads, const Chunk (&saved)[2], float weight, Chunk& weighted,
                        Chunk (&slopes)[2]) const {
    float sum = 0.0f;
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      Gated g[2];
      gate.on_pair(saved, pair, g);
      const float2 grad = get_pair(grads, pair);
      const float x = grad.x * weight, y = grad.y * weight;
      sum += grad.x * g[0].value + grad.y * g[1].value;
      set_pair(weighted, pair, g[0].value * weight, g[1].value * weight);
      if (INTERLEAVED) {
        set_pair(slopes[pair / 2], pair % 2 * 2, x * g[0].for_gate, x * g[0].for_up);
        set_pair(slopes[pair / 2], pair % 2 * 2 + 1, y * g[1].for_gate, y * g[1].for_up);
      } else {
        set_pair(slopes[0], pair, x * g[0].for_gate, y * g[1].for_gate);
        set_pair(slopes[1], pair, x * g[0].for_up, y * g[1].for_up);
      }
    }
    return sum;
  }
};

// The product gives the gradient of hidden, which is made again. Outputs may be null. With WEIGHTED, each row has a
// weight, by which all three are multiplied, and each tile of columns leaves its share of that weight's gradient.
PRODUCT_KERNEL gate_backward(LEFT_PARAMETERS, const __grid_constant__ TensorMap down_weight, const ELEMENT* gates,
                             const ELEMENT* ups, ELEMENT* for_gates, ELEMENT* for_ups, ELEMENT* hidden,
                             const WEIGHT* weights, float* shares, const int* pairs, const int* ends, int groups,
                             int rows, int depth, int inner, int stride, float alpha, float limit) {
  const RaggedRows<int, false> tiles = {{ends, groups, rows}, depth, inner};
  const ThroughGate work = {gates, ups, for_gates, for_ups, hidden, weights, shares, pairs, stride, inner, rows,
                            {alpha, limit}};
  multiply_tiles(LEFT, down_weight, down_weight, tiles, work);
}
#endif
