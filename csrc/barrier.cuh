// Barriers between the warps of a block, and rings of buffers that one warp fills and others read (sm_90).
#pragma once
#include "async_copy.cuh"

// True in one lane of the warp, always the same. All lanes must call it. A warp that branches only on this and on
// uniform values keeps its addresses in uniform registers.
DEVICE bool elected() {
  u32 mine;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(mine));
  return mine;
}

// The same value in every lane, in a form that lets the compiler keep it in a uniform register.
DEVICE int uniform(int value) { return __shfl_sync(~0u, value, 0); }

// An mbarrier. A phase ends when `count` arrivals and all expected bytes are in.
struct Barrier {
  unsigned long long state;

  DEVICE void init(int count) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(count) : "memory");
  }

  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // One arrival for the whole warp, after accesses by the tensor cores alone. For its own loads and stores each lane
  // must arrive itself: the compiler drops a __syncwarp() that it does not need, and racecheck then reports a race.
  DEVICE void arrive_warp() {
    asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; @p mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(
                     shared_address(this))
                 : "memory");
  }

  DEVICE void arrive_expecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  // Waits for the end of the latest phase of this parity. On a new barrier, parity 1 passes at once.
  DEVICE void wait(u32 parity) {
    asm volatile(
        "{.reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra AGAIN;}" ::"r"(
            shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

// A thread's place in a ring of N slots.
template <int N>
struct Cursor {
  u32 slot = 0, parity = 0;

  DEVICE void advance() {
    if (++slot == N) slot = 0, parity ^= 1;
  }
};

template <int N>
struct Ring {
  Barrier full[N], empty[N];

  DEVICE void init(int arrivals) {
    for (int slot = 0; slot < N; ++slot) full[slot].init(1), empty[slot].init(arrivals);
  }

  // The writer waits for the slot, and gets the barrier that its copies must complete.
  DEVICE Barrier& acquire(Cursor<N> at) {
    empty[at.slot].wait(at.parity ^ 1);
    return full[at.slot];
  }

  DEVICE void wait(Cursor<N> at) { full[at.slot].wait(at.parity); }

  DEVICE void release(Cursor<N>& at) { empty[at.slot].arrive(), at.advance(); }
  DEVICE void release_warp(Cursor<N>& at) { empty[at.slot].arrive_warp(), at.advance(); }
};

// Lets warpgroups take turns on the tensor cores, so that one's arithmetic runs beside another's products. Left to
// themselves they fall into step. It uses the named barriers from 1 on. With a COUNT of 0 it does nothing.
template <int COUNT>
struct Turns {
  const int group;

  DEVICE Turns(int group) : group(group) {
    if (group == COUNT - 1) pass();
  }

  DEVICE void take() const {
    if (COUNT) asm volatile("bar.sync %0, 256;" ::"r"(1 + group) : "memory");
  }

  DEVICE void pass() const {
    if (COUNT) asm volatile("bar.arrive %0, 256;" ::"r"(group == COUNT - 1 ? 1 : 2 + group) : "memory");
  }
};

// A flag between blocks, which only rises. What was done before it rose is visible to whoever has waited for that.
DEVICE void raise_flag(int* flag, int value) {
  asm volatile("red.release.gpu.global.max.s32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}

// The whole warp must call this.
DEVICE void wait_until_reached(const int* flag, int value) {
  int seen;
  do asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(seen) : "l"(flag) : "memory");
  while (uniform(seen) < value);
}
