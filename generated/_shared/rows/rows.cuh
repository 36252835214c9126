// Rows of a matrix, each spread over a group of threads as packs of 16 bytes.
// Macros: the type INPUT; WIDTH; GROUP threads per row; ROWS per block.
#pragma once
#include "reduce.cuh"

constexpr int N = 16 / sizeof(INPUT);
constexpr int ROW_PACKS = WIDTH / N;
constexpr int PACKS = (ROW_PACKS + GROUP - 1) / GROUP;  // per thread
constexpr int THREADS = GROUP * ROWS;
using Data = Pack<INPUT, N>;

// Loops over this thread's packs p, and over the pairs i of a pack.
#define EACH_PACK _Pragma("unroll") for (int p = 0; p < PACKS; ++p)
#define EACH_PAIR _Pragma("unroll") for (int i = 0; i < N / 2; ++i)

// Where this thread's pack p lies in its row, and whether the row has one there.
DEVICE int place(int p) { return p * GROUP + threadIdx.x % GROUP; }
DEVICE bool mine(int p) { return ROW_PACKS % GROUP == 0 || place(p) < ROW_PACKS; }

// A float for each of this thread's columns.
struct Columns {
  float2 at[PACKS][N / 2];
};

// offset + weight, or ones if there is no weight.
template <typename W>
DEVICE Columns load_scale(const Pack<W, N>* weight, float offset) {
  Columns scale;
  const float shift = weight ? offset : 1.0f;
  EACH_PACK {
    Pack<W, N> w = {};
    if (weight && mine(p)) w = weight[place(p)];
    EACH_PAIR scale.at[p][i] = make_float2(get_pair(w, i).x + shift, get_pair(w, i).y + shift);
  }
  return scale;
}
