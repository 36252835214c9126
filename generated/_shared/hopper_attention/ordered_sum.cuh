// Adds results from many blocks in a fixed order, so that the sum has the same bits on every run.
//
// At each step two warpgroups each hand over a [64, 64] part, through a buffer in shared memory. Three writer warps
// take the steps in turn. A writer waits until the sum's flag shows the contributor before it, has TMA add the parts in
// global memory, and raises the flag. The first contributor stores, so the sums need no clearing. The last one fetches
// the sum instead, and has the total in its registers. Only the flags must start at zero.
#pragma once
#include "tma.cuh"

constexpr int WRITERS = 3, PART = 64 * 64;

// Where a contributor stands in the order of one sum.
struct Place {
  bool follows, ends;
};

struct OrderedSum {
  float4 buffer[2][PART / 4];   // in the order of the registers
  Barrier staged[WRITERS][2];   // a warpgroup has done its share of this writer's step
  Barrier drained[WRITERS][2];  // the step before this writer's is done with the warpgroup's buffer
  Barrier fetched[2];           // the buffer holds the sum so far

  DEVICE void init() {
    for (int group = 0; group < 2; ++group) {
      for (int writer = 0; writer < WRITERS; ++writer) staged[writer][group].init(128), drained[writer][group].init(1);
      fetched[group].init(1), drained[0][group].arrive();
    }
  }

  // For the warp whose turn it is. Contributors have rising numbers from 1 on: this is `mine`, after `earlier`.
  DEVICE void write(Cursor<WRITERS> turn, Place place, float* sum, int* flag, int earlier, int mine) {
    if (place.follows) wait_until_reached(flag, earlier);
    fence_global_for_async();
#pragma unroll
    for (int group = 0; group < 2 * (place.follows && place.ends); ++group) {
      drained[turn.slot][group].wait(turn.parity);
      if (elected()) {
        fetched[group].arrive_expecting(4 * PART);
        load_run(buffer[group], sum + group * PART, 4 * PART, fetched[group]);
      }
    }
#pragma unroll
    for (int group = 0; group < 2; ++group) {
      staged[turn.slot][group].wait(turn.parity);
      fence_shared_for_async();  // here, since in the warpgroups it takes a tenth of their time
      if (elected()) {
        if (!place.ends && place.follows) add_run(sum + group * PART, buffer[group], 4 * PART);
        if (!place.ends && !place.follows) store_run(sum + group * PART, buffer[group], 4 * PART);
        wait_for_store_reads();
        drained[(turn.slot + 1) % WRITERS][group].arrive();
      }
    }
    if (elected()) {
      wait_for_stores();
      fence_global_for_async();
      raise_flag(flag, mine);
    }
  }
};

// A warpgroup's side.
struct Contributor {
  OrderedSum& sum;
  const int group;
  Cursor<WRITERS> turn;
  u32 fetches = 0;  // their parity

  // If the place ends the sum, `part` becomes the total.
  DEVICE void hand_over(float (&part)[32], Place place) {
    float4* mine = sum.buffer[group] + threadIdx.x % 128;
    sum.drained[turn.slot][group].wait(turn.parity);
    if (!place.ends) {
#pragma unroll
      for (int i = 0; i < 8; ++i) mine[128 * i] = {part[4 * i], part[4 * i + 1], part[4 * i + 2], part[4 * i + 3]};
    } else if (place.follows) {
      sum.fetched[group].wait(fetches), fetches ^= 1;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float4 earlier = mine[128 * i];
        part[4 * i] += earlier.x, part[4 * i + 1] += earlier.y;
        part[4 * i + 2] += earlier.z, part[4 * i + 3] += earlier.w;
      }
    }
    sum.staged[turn.slot][group].arrive();
    turn.advance();
  }
};
