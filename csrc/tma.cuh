// The tensor memory accelerator: tiles and flat runs between global and shared memory, each issued by one thread.
#pragma once
#include "barrier.cuh"

// What `tiles()` becomes. Declare the parameter `const __grid_constant__`. Coordinates go innermost first; elements
// outside the tensor read as zero and still count as bytes.
struct alignas(64) TensorMap {
  unsigned long long opaque[16];
};

DEVICE void load_box(void* to, const TensorMap& map, Barrier& done, int x, int y) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];" ::"r"(
          shared_address(to)),
      "l"(&map), "r"(shared_address(&done)), "r"(x), "r"(y)
      : "memory");
}

DEVICE void load_box(void* to, const TensorMap& map, Barrier& done, int x, int y, int z, int w) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5, %6}], [%2];"
      ::"r"(shared_address(to)), "l"(&map), "r"(shared_address(&done)), "r"(x), "r"(y), "r"(z), "r"(w)
      : "memory");
}

// Into L2.
DEVICE void prefetch_box(const TensorMap& map, int x, int y, int z, int w) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map), "r"(x), "r"(y), "r"(z),
               "r"(w));
}

// Flat runs: addresses and sizes are multiples of 16 bytes.
DEVICE void load_run(void* to, const void* from, u32 bytes, Barrier& done) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   shared_address(to)),
               "l"(from), "r"(bytes), "r"(shared_address(&done))
               : "memory");
}

DEVICE void store_run(void* to, const void* from, u32 bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to), "r"(shared_address(from)),
               "r"(bytes)
               : "memory");
}

DEVICE void add_run(float* to, const void* from, u32 bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to),
               "r"(shared_address(from)), "r"(bytes)
               : "memory");
}

// Both wait for this thread's stores: until their source may be overwritten, or until they have arrived.
DEVICE void wait_for_store_reads() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}
DEVICE void wait_for_stores() { asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" ::: "memory"); }

// Order this thread's ordinary accesses against those of TMA and the tensor cores, which a barrier alone does not.
DEVICE void fence_shared_for_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
DEVICE void fence_global_for_async() { asm volatile("fence.proxy.async.global;" ::: "memory"); }
