// What the warps of the FP8 GEMM share: its shared memory, and the problem. gemm.cu has their roles.
#pragma once
#include "fragment.cuh"
#include "tma.cuh"
#include "_shared/fp8/scheduler.cuh"

// A stage's flags. The lowest two bits are the place of its first row among `row_scale`.
constexpr int NEW_TILE = 4, LAST = 8;  // LAST ends the kernel
constexpr int SHORT_TILE = 16;         // it has at most 64 rows

struct alignas(16) Header {
  float block_scale[3];
  int flags;
};

template <int BLOCK_M, int BLOCK_N>
struct Shared {
  static constexpr int CONSUMERS = BLOCK_M / 64, STORERS = GATED ? 3 : CONSUMERS;
  static constexpr int WIDTH = BLOCK_N == 256 ? 128 : BLOCK_N;  // of one wgmma, which must fit beside the accumulator
  static constexpr int CHUNKS = BLOCK_N / WIDTH;
  static constexpr int GRANULE = BLOCK_N % 128 ? 64 : 128;  // the columns of a tile that are sure to share a scale

  struct Scales {
    Header header;
    float row_scale[BLOCK_M + 4];  // from a 16-byte boundary on
#if K_GROUPED
    float column_scale[BLOCK_N];
#endif
  };

  static constexpr int FITTING =
      (SHARED_BYTES - 2 * BLOCK_M * BLOCK_N - 512) / (128 * (BLOCK_M + BLOCK_N) + sizeof(Scales));
  static constexpr int STAGES = FITTING < 8 ? FITTING : 8;

  Tile<BLOCK_M, 64> a[STAGES];
  Tile<BLOCK_N, 64> b[STAGES];
  Tile<64, WIDTH> results[CONSUMERS][CHUNKS];  // by rows and columns
  Scales scales[STAGES];
  Ring<STAGES> operands, scaling;
  Ring<CHUNKS> staging[CONSUMERS];
  TileSlots<2> tiles;
};

// One of up to three matrices, which follow one another along the columns, the k-loop (`chained`) or, if K_GROUPED,
// the rows. It starts at the tile, the k-block or the row `first`, and `size` is its result's extent along that axis.
// The second of a GATED GEMM lies beside the first in every tile.
struct Segment {
  const TensorMap *b, *out_map;
  const float* scale;
  int group_stride, column_stride, k_stride;  // of the scales
  RESULT* out;
  const ELEMENT* bias;
  int size, first;
};

struct Problem {
  const TensorMap& a;
  const float* a_scale;
  int a_stride, width, chained;
  Segment segments[3];

  DEVICE Segment segment_at(int index) const {
    if (index >= segments[2].first) return segments[2];
    if (index >= segments[1].first) return segments[1];
    return segments[0];
  }
};
