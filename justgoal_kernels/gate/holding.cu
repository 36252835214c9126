// Each block takes all of an SM's shared memory, so that no other fits there, and sleeps. holding.py launches it.
//
// The flags lie in the host's memory. The host raises the first to end the kernel, and each block raises one of the
// others once it runs. Whatever the host does, the kernel ends after its time. It looks seldom, since those reads slow
// the other SMs: by 5% to 8% at one every 50 us.
#include "prelude.cuh"

// Single blocks might also leave single SMs, of no use to a kernel that runs in clusters.
#if __CUDA_ARCH__ >= 900
#define IN_CLUSTERS __cluster_dims__(2, 1, 1)
#else
#define IN_CLUSTERS
#endif

DEVICE i64 now() {
  i64 nanoseconds;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
  return nanoseconds;
}

extern "C" __global__ void IN_CLUSTERS hold_sms(volatile int* flags, i64 nanoseconds) {
  const i64 start = now();
  flags[1 + blockIdx.x] = 1;
  __threadfence_system();
  for (i64 passed = 0; !flags[0] && passed >= 0 && passed < nanoseconds; passed = now() - start)
    __nanosleep(500000);
}
