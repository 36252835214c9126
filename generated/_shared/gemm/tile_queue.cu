// Clears the counters of tile_queue.cuh. The GEMM that follows sets itself up meanwhile.
#include "prelude.cuh"

extern "C" __global__ void clear_tile_counters(u32* counters) {
  let_next_kernel_start(), wait_for_previous_kernel();
  counters[threadIdx.x] = 0;
}
