// The FP8 GEMM's storer warps. TMA takes what it can. With the lanes' own loads a K of 768 was bound by them.
#pragma once
#include "_shared/fp8/stages.cuh"
#include "_shared/gemm/chunks.cuh"

using Chunk = Pack<ELEMENT, 8>;

DEVICE void store_box(const TensorMap& map, const void* from, int x, int y, int z) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%2, %3, %4}], [%1];" ::"l"(&map),
               "r"(shared_address(from)), "r"(x), "r"(y), "r"(z)
               : "memory");
}

DEVICE void store_chunk(bool wanted, ELEMENT* to, const Chunk& chunk) { store_if(wanted, to, chunk); }

DEVICE void store_chunk(bool wanted, float* to, const Chunk& chunk) {
  Pack<float, 8> wide;
#pragma unroll
  for (int i = 0; i < 4; ++i) set_pair(wide, i, get_pair(chunk, i).x, get_pair(chunk, i).y);
  if (wanted) *reinterpret_cast<Pack<float, 8>*>(to) = wide;
}

// The first `rows` of a panel, or zeros if there is none. Each lane takes 8 columns of every fourth row.
DEVICE void copy_panel(const char* panel, RESULT* out, const ELEMENT* bias, int rows, int first, int width) {
  const int lane = threadIdx.x % 32, column = first + lane % 8 * 8;
  Chunk terms = {};
  if (BIASED) load_if(bias && panel && column < width, bias + column, terms);
#pragma unroll 1
  for (int top = lane / 8; top - lane / 8 < rows; top += 16) {
    Chunk chunks[4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = top + 4 * i;
      if (panel) chunks[i] = *reinterpret_cast<const Chunk*>(panel + row * 128 + (lane % 8 ^ row % 8) * 16);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int j = 0; j < 4 * BIASED; ++j) {
        const float2 sum = get_pair(chunks[i], j), term = get_pair(terms, j);
        set_pair(chunks[i], j, sum.x + term.x, sum.y + term.y);
      }
      store_chunk(top + 4 * i < rows && column < width, in_row(out + column, top + 4 * i, width), chunks[i]);
    }
  }
}

// A tile with no k-loop is zeros, whatever has been staged for it.
template <int BLOCK_M, int BLOCK_N>
DEVICE void run_storer(Shared<BLOCK_M, BLOCK_N>& shared, const Problem& problem, Scheduler<BLOCK_M> scheduler,
                       int group) {
  constexpr int WIDTH = Shared<BLOCK_M, BLOCK_N>::WIDTH, CHUNKS = Shared<BLOCK_M, BLOCK_N>::CHUNKS;
  Cursor<CHUNKS> at;
  Queue queue(shared.tiles);
  for (TileCoord coord; scheduler.next(queue, coord);) {
    const bool along_n = !K_GROUPED && !problem.chained, has_sums = coord.k_blocks > 0;
    const int row = coord.row + 64 * group;
    const Segment part = problem.segment_at(K_GROUPED ? row : along_n ? coord.across : 0);
    const int width = along_n ? part.size : problem.width, top = K_GROUPED ? row - part.first : row;
    const int rows = min(K_GROUPED ? min(coord.rows - row, part.size - top) : coord.rows - row, 64);
    const int matrix = K_GROUPED ? coord.group : 0;
    const bool clipped = K_GROUPED || rows == 64 || coord.rows == scheduler.groups.rows;  // or it holds another group's
    int column = (coord.across - (along_n ? part.first : 0)) * BLOCK_N;
#pragma unroll 1
    for (int chunk = 0; chunk < CHUNKS; ++chunk, column += WIDTH) {
      const auto& panels = shared.results[group][chunk].panel;
      shared.staging[group].wait(at);
      if (sizeof(RESULT) == 2 && !BIASED && has_sums && clipped) {
        if (elected()) {
          for (int i = 0; i < WIDTH / 64; ++i)
            if (rows > 0 && column + 64 * i < width) store_box(*part.out_map, panels[i], column + 64 * i, top, matrix);
          wait_for_store_reads();
        }
        __syncwarp();
      } else {
        RESULT* out = part.out + (i64(matrix) * part.size + top) * width;
        const ELEMENT* bias = part.bias ? part.bias + i64(coord.group) * width : nullptr;
#pragma unroll 1
        for (int i = 0; i < WIDTH / 64; ++i)
          copy_panel(has_sums ? panels[i] : nullptr, out, bias, rows, column + 64 * i, width);
      }
      shared.staging[group].release(at);
    }
  }
}
