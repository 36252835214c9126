// Clusters of two blocks (sm_90).
#pragma once
#include "barrier.cuh"

DEVICE void cluster_barrier() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// One arrival for the warp, in each block of the cluster.
DEVICE void arrive_in_both(Barrier& barrier) {
  asm volatile(
      "{.reg .pred p; .reg .b32 there; setp.lt.u32 p, %1, 2; @p mapa.shared::cluster.u32 there, %0, %1;"
      " @p mbarrier.arrive.shared::cluster.b64 _, [there];}" ::"r"(shared_address(&barrier)),
      "r"(threadIdx.x % 32)
      : "memory");
  __syncwarp();
}
