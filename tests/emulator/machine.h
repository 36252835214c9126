// A GPU's threads on one CPU thread: each is a fiber, and warps run in a random order and at random speeds.
#pragma once
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include <utility>

typedef unsigned int u32;
typedef long long i64;
typedef unsigned long long u64;

// Work that ends in the background.
struct Job {
  void (*run)(const Job&);
  u64 arg[12];
  int group;
};

struct Jobs {
  Job* items;
  int count, room, group;

  void add(Job job) {
    if (count == room) items = (Job*)realloc(items, (room = 2 * room + 8) * sizeof(Job));
    job.group = group, items[count++] = job;
  }

  // Ends all but those of the latest groups, in order.
  void drain(int pending) {
    int done = 0;
    for (; done < count && items[done].group < group - pending; ++done) items[done].run(items[done]);
    if (done) memmove(items, items + done, (count -= done) * sizeof(Job));
  }
};

struct Meeting {
  u32 arrived, phase;
};

struct Block {
  char* shared;
  Block* cluster;  // its first block
  u32 index;
  Meeting named[16], of_cluster;
};

struct Warp {
  Meeting meeting;
  u32 values[2][32], speed;
};

struct Thread {
  jmp_buf place;
  char* stack;
  Block* block;
  Warp* warp;
  u32 index, cluster_phase;
  bool started, ended;
  Jobs products, copies, stores;
};

struct Launch {
  u32 blocks, resident, threads, shared, cluster, ranges;
  const u64* bounds;  // the start and end of each buffer
  void** params;
};

inline Launch launch;
inline Thread* self;
inline Jobs loads;  // by TMA, which end in any order
inline jmp_buf scheduler;
inline const char* failure;
inline u64 progress, randomness = 1;

inline u32 roll(u32 sides) { return u32((randomness = randomness * 6364136223846793005ULL + 1) >> 33) % sides; }

inline void fail(const char* why) { failure = why, _longjmp(scheduler, 1); }

inline void pause_thread() {
  if (!_setjmp(self->place)) _longjmp(scheduler, 1);
}

template <typename Condition>
void wait_until(Condition holds) {
  while (!holds()) pause_thread();
  ++progress;
}

inline u32 arrive_at(Meeting& meeting, u32 count) {
  const u32 phase = meeting.phase;
  if (++progress, ++meeting.arrived == count) meeting = {0, phase + 1};
  return phase;
}

inline void meet(Meeting& meeting, u32 count) {
  const u32 phase = arrive_at(meeting, count);
  wait_until([&] { return meeting.phase != phase; });
}

// Every lane's value.
inline const u32* share(u32 value) {
  u32* values = self->warp->values[self->warp->meeting.phase % 2];
  values[self->index % 32] = value;
  meet(self->warp->meeting, 32);
  return values;
}

// Bits from 24 on name a block of the cluster, counting from one.
inline Block* owner(u32 address) { return address >> 24 ? self->block->cluster + (address >> 24) - 1 : self->block; }

inline char* in_shared(u32 address, u32 bytes = 4, Block* block = nullptr) {
  if (address % (1 << 24) + bytes > launch.shared) fail("an access leaves shared memory");
  return (block ? block : owner(address))->shared + address % (1 << 24);
}

inline char* in_global(u64 address, u32 bytes) {
  if (address % (bytes < 16 ? bytes : 16)) fail("a global access is misaligned");
  for (u32 i = 0; i < launch.ranges; ++i)
    if (launch.bounds[2 * i] <= address && address + bytes <= launch.bounds[2 * i + 1]) return (char*)address;
  return fail("a global access is outside every buffer"), nullptr;
}

inline void (*kernel)();

// Runs a thread until it waits. This is a function apart, so that the jump back spoils no variable.
__attribute__((noinline)) inline void resume(Thread* thread) {
  if (thread->ended || failure || _setjmp(scheduler)) return;
  self = thread;
  if (thread->started) _longjmp(thread->place, 1);
  constexpr u32 STACK = 1 << 16;
  ucontext_t context;
  getcontext(&context);
  thread->started = true, context.uc_stack = {thread->stack = (char*)malloc(STACK), 0, STACK};
  makecontext(&context, [] { kernel(), self->ended = true, ++progress, _longjmp(scheduler, 1); }, 0);
  setcontext(&context);
}

__attribute__((noinline)) inline void end_a_load() {
  if (_setjmp(scheduler)) return;
  Job& slot = loads.items[roll(loads.count)];
  const Job job = slot;
  slot = loads.items[--loads.count], ++progress, job.run(job);
}

// A cluster starts once fewer than `launch.resident` are running. Returns why the grid failed, if it did.
inline const char* run_grid() {
  const u32 each = (launch.threads + 31) / 32 * 32, count = launch.blocks * each, lateness = 1 << roll(8);
  Block* blocks = (Block*)calloc(launch.blocks, sizeof(Block));
  Warp* warps = (Warp*)calloc(count / 32, sizeof(Warp));
  Thread* threads = (Thread*)calloc(count, sizeof(Thread));
  for (u32 i = 0; i < launch.blocks; ++i) {
    char* shared = (char*)memset(aligned_alloc(1024, launch.shared / 1024 * 1024 + 1024), 0xff, launch.shared);
    blocks[i] = {shared, blocks + i / launch.cluster * launch.cluster, i};
  }
  for (u32 i = 0; i < count; ++i) {
    threads[i].block = blocks + i / each, threads[i].index = i % each, threads[i].ended = i % each >= launch.threads;
    threads[i].warp = warps + i / 32, warps[i / 32].speed = 1 + 7 * roll(2);
  }
  failure = nullptr, loads.count = 0;
  for (u32 idle = 0, left = count; left && !failure;) {
    const u64 before = progress;
    left = 0;
    for (u32 first = 0, running = 0, left_before = 0; first < count; first += 32) {
      if (first % (launch.cluster * each) == 0) {
        running += left > left_before, left_before = left;
        if (running == launch.resident) break;
      }
      u64 seen = progress - 1;
      for (u32 turns = idle ? 1 : roll(2 * warps[first / 32].speed); turns && seen != progress; --turns) {
        seen = progress;
        for (u32 lane = 0; lane < 32; ++lane) resume(threads + first + lane);
      }
      for (u32 lane = 0; lane < 32; ++lane) left += !threads[first + lane].ended;
      if (loads.count && (idle || !roll(lateness))) end_a_load();
    }
    if ((idle = progress == before ? idle + 1 : 0) > 2) failure = "it hangs: every thread waits";
  }
  if (!failure && loads.count) failure = "it ends with loads in flight";
  for (u32 i = 0; i < count; ++i) {
    free(threads[i].stack), free(threads[i].products.items), free(threads[i].copies.items),
        free(threads[i].stores.items);
    if (i < launch.blocks) free(blocks[i].shared);
  }
  free(threads), free(warps), free(blocks);
  return failure;
}

template <typename... Params>
void call_with_params(void (*function)(Params...)) {
  [&]<size_t... I>(std::index_sequence<I...>) {
    function(*(Params*)launch.params[I]...);
  }(std::index_sequence_for<Params...>());
}
