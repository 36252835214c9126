// An epilogue of mainloop.cuh that writes through shared memory and TMA, with full-width stores in either layout.
//
// It takes 32 KiB more, and the named barriers 1 and 2. Call `wait_for_store_reads` before the kernel ends.
#pragma once
#include "_shared/gemm/mainloop_before.cuh"

// As `store_tile`, but each panel is transposed.
DEVICE void store_panels_transposed(Tile<64, 128>& tile, const u32 (&pairs)[32]) {
  const u32 lane = threadIdx.x % 32, chunk = threadIdx.x % 128 / 32 * 2 + lane / 8 % 2;
  const u32 start = shared_address(&tile) + (lane / 16 * 8 + lane % 8) * 128 + (chunk ^ lane % 8) * 16;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(start + 2048 * i),
                 "r"(pairs[4 * i]), "r"(pairs[4 * i + 1]), "r"(pairs[4 * i + 2]), "r"(pairs[4 * i + 3])
                 : "memory");
  }
}

// Writes the warpgroup's rows of the tile, or if TRANSPOSE writes them as columns. The map's blocks are 1 x 64 x 64.
template <bool TRANSPOSE>
DEVICE void store_with_tma(const TensorMap& out, TileCoord coord, const Accumulator& acc) {
  const int warp = uniform(threadIdx.x / 32), group = warp / 4 - 1, row = coord.row + 64 * group;
  Tile<64, 128>& tile = reinterpret_cast<Tile<64, 128>*>(shared_bytes + sizeof(GemmShared))[group];
  auto meet = [&] { asm volatile("bar.sync %0, 128;" ::"r"(1 + group) : "memory"); };
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    u32 pairs[32];
#pragma unroll
    for (int i = 0; i < 32; ++i) pairs[i] = rounded<ELEMENT>(acc[64 * half + 2 * i], acc[64 * half + 2 * i + 1]);
    wait_for_store_reads(), meet();
    if (TRANSPOSE) store_panels_transposed(tile, pairs);
    else store_tile(tile, 0, pairs);
    fence_shared_for_async(), meet();
    if (warp % 4 == 0 && elected()) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int column = coord.column + 128 * half + 64 * i;
        asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%2, %3, %4}], [%1];" ::"l"(&out),
                     "r"(shared_address(tile.panel[i])), "r"(TRANSPOSE ? row : column), "r"(TRANSPOSE ? column : row),
                     "r"(coord.matrix)
                     : "memory");
      }
    }
    __syncwarp();
  }
}
