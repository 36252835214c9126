// The gradients of RMS norm: persistent blocks stream rows through shared memory; a second kernel sums their shares of
// the weight's gradient.
//
// All warps are consumers, and thread 0 is also the producer. `full[stage]` completes when a row has arrived. The
// barrier of the row's sum then frees the stage.
#include "reduce.cuh"
#include "rms_norm/sm90/row_packs.cuh"
#include "tma.cuh"

constexpr u32 ROW_BYTES = WIDTH * sizeof(ELEMENT);

struct Stage {
  Values grad[ROW_PACKS], input[ROW_PACKS];
};

// Keeps the blocks abreast, so that they end together although some SMs get more bandwidth than others. They count
// their finished rows in one counter; a block that is behind the mean keeps more rows in flight, one that is ahead
// fewer. The counter decides only when a row is requested, never a result, so a late reset does no harm.
// It is read by bulk copy, because the compiler would wait for a load into a register at the next loop head.
struct Pacer {
  static constexpr float MEAN_DEPTH = float(BYTES_IN_FLIGHT) / sizeof(Stage);
  static constexpr int PERIOD = MEAN_DEPTH < 3.0f ? 2 : 3;  // turns between two readings of the counter
  static constexpr int LAST_ROWS = MEAN_DEPTH + 2.0f;       // are requested all at once
  static constexpr float GAIN = GAIN_PERCENT / 100.0f, GOLDEN_RATIO = 0.618034f;

  struct Mailbox {
    uint4 reading[2];
    Barrier arrived;
  };

  u32* counter;
  Mailbox& mailbox;
  u32 readings = 0;
  float depth = MEAN_DEPTH;

  DEVICE void reset() {
    if (GAIN_PERCENT) asm volatile("st.relaxed.gpu.global.v4.u32 [%0], {0, 0, 0, 0};" ::"l"(counter) : "memory");
  }

  DEVICE void update(u32 done) {
    if (!GAIN_PERCENT || (done + blockIdx.x) % PERIOD) return;
    if (readings) {
      finish();
      const float mean_done = __fdividef(mailbox.reading[(readings - 1) % 2].x, gridDim.x) + 0.5f;
      depth = MEAN_DEPTH + GAIN * (mean_done - (done - PERIOD));
    }
    mailbox.arrived.arrive_expecting(sizeof(uint4));
    load_run(&mailbox.reading[readings++ % 2], counter, sizeof(uint4), mailbox.arrived);
    asm volatile("red.relaxed.gpu.global.add.u32 [%0], %1;" ::"l"(counter), "n"(PERIOD) : "memory");
  }

  // Waits for the reading that is under way.
  DEVICE void finish() {
    if (readings) mailbox.arrived.wait((readings - 1) % 2);
  }

  // From 1 to STAGES. Dithering lets the depth be fractional on average.
  DEVICE int rows_in_flight(u32 turn, u32 turns) const {
    if (turns - turn <= LAST_ROWS) return STAGES;
    const float phase = (turn + blockIdx.x) * GOLDEN_RATIO, dither = GAIN_PERCENT ? phase - floorf(phase) : 0.0f;
    return fminf(fmaxf(depth + dither, 1.0f), STAGES);
  }
};

extern "C" __global__ void __maxnreg__(REGISTERS)
    rms_backward(const ELEMENT* __restrict__ grad_output, const ELEMENT* __restrict__ input,
                 const Weights* __restrict__ weight, const float* __restrict__ rstd, ELEMENT* __restrict__ grad_input,
                 float4* __restrict__ partial, u32* progress, i64 rows_per_block, i64 longer_blocks, i64 grad_stride,
                 i64 input_stride, float offset) {
  static_assert(BLOCK > 32, "the ring relies on the barrier in group_sum");
  extern __shared__ __align__(128) Stage stages[];
  __shared__ Barrier full[STAGES];
  __shared__ __align__(16) float slots[2][BLOCK / 32];
  __shared__ Pacer::Mailbox mailbox;
  __shared__ float rstds[BLOCK];
  const i64 step = gridDim.x;
  const u32 turns = rows_per_block + (blockIdx.x < longer_blocks);

  // Thread 0 requests rows, when the block has read `done` of them.
  Pacer pacer{progress, mailbox};
  u32 requested = 0;
  const auto request_rows = [&](u32 done) {
#pragma unroll 1
    for (const u32 end = min(turns, done + pacer.rows_in_flight(done, turns)); requested < end; ++requested) {
      const u32 slot = requested % STAGES;
      const i64 row = blockIdx.x + requested * step;
      full[slot].arrive_expecting(sizeof(Stage));
      load_run(stages[slot].grad, grad_output + row * grad_stride, ROW_BYTES, full[slot]);
      load_run(stages[slot].input, input + row * input_stride, ROW_BYTES, full[slot]);
    }
  };
  // Each thread fetches rstd for one of the BLOCK turns from `first` on.
  const auto fetch_rstds = [&](u32 first) {
    const u32 turn = first + threadIdx.x;
    rstds[threadIdx.x] = turn < turns ? rstd[blockIdx.x + turn * step] : 0.0f;
    __syncthreads();
  };

  if (ALIGNED && threadIdx.x == 0) {
    for (int slot = 0; slot < STAGES; ++slot) full[slot].init(1);
    mailbox.arrived.init(1);
    fence_shared_for_async();
    request_rows(0);
    pacer.reset();
  }
  Weights w[PACKS];
#pragma unroll
  for (int k = 0; k < PACKS; ++k) w[k] = load_weights(weight, k);
  fetch_rstds(0);
  let_next_kernel_start();

  float2 grad_w[PACKS][PAIRS] = {};
  Cursor<STAGES> at;
#pragma unroll 1
  for (u32 turn = 0; turn < turns; ++turn, at.advance()) {
    if (turn && turn % BLOCK == 0) fetch_rstds(turn);
    const float r = rstds[turn % BLOCK];
    const i64 row = blockIdx.x + turn * step;
    Values g[PACKS], x[PACKS];
    if (ALIGNED) full[at.slot].wait(at.parity);
#pragma unroll
    for (int k = 0; k < PACKS; ++k) {
      g[k] = x[k] = Values{};
      if (!inside(k)) continue;
      g[k] = ALIGNED ? stages[at.slot].grad[place(k)] : load_pack(grad_output + row * grad_stride, place(k));
      x[k] = ALIGNED ? stages[at.slot].input[place(k)] : load_pack(input + row * input_stride, place(k));
    }

    float even = 0.0f, odd = 0.0f;
#pragma unroll
    for (int k = 0; k < PACKS; ++k) {
#pragma unroll
      for (int pair = 0; pair < PAIRS; ++pair) {
        const float2 gv = get_pair(g[k], pair), xv = get_pair(x[k], pair), scale = scale_pair(w[k], pair, offset);
        const float2 normed = make_float2(xv.x * r, xv.y * r);
        grad_w[k][pair].x += gv.x * normed.x, grad_w[k][pair].y += gv.y * normed.y;
        even += gv.x * scale.x * normed.x, odd += gv.y * scale.y * normed.y;
      }
    }
    // The sum's barrier also tells that every thread has read the stage.
    const float mean = group_sum<BLOCK>(even + odd, slots[turn % 2]) * (1.0f / WIDTH);
    if (ALIGNED && threadIdx.x == 0) pacer.update(turn + 1), request_rows(turn + 1);

    if (!NEED_INPUT) continue;
#pragma unroll
    for (int k = 0; k < PACKS; ++k) {
      Values dx;
#pragma unroll
      for (int pair = 0; pair < PAIRS; ++pair) {
        const float2 gv = get_pair(g[k], pair), xv = get_pair(x[k], pair), scale = scale_pair(w[k], pair, offset);
        set_pair(dx, pair, (gv.x * scale.x - xv.x * r * mean) * r, (gv.y * scale.y - xv.y * r * mean) * r);
      }
      if (inside(k)) store_pack(grad_input + row * WIDTH, place(k), dx);
    }
  }
  if (ALIGNED && threadIdx.x == 0) pacer.finish();

  if (!NEED_WEIGHT) return;
  // A pack's quads lie a row of packs apart, so that each store of a warp is contiguous.
#pragma unroll
  for (int k = 0; k < PACKS; ++k) {
#pragma unroll
    for (int quad = 0; quad < PACK / 4; ++quad) {
      const float2 low = grad_w[k][2 * quad], high = grad_w[k][2 * quad + 1];
      if (inside(k))
        partial[blockIdx.x * (WIDTH / 4) + quad * ROW_PACKS + place(k)] = make_float4(low.x, low.y, high.x, high.y);
    }
  }
}

DEVICE void add(float4& sum, float4 v) { sum.x += v.x, sum.y += v.y, sum.z += v.z, sum.w += v.w; }

// A block sums SUM_QUADS quads of columns over all `count` partial rows.
extern "C" __global__ void __launch_bounds__(SUM_THREADS, 4)
    sum_partials(const float4* partial, Pack<WEIGHT, 4>* grad_weight, i64 count) {
  constexpr int GROUPS = SUM_THREADS / SUM_QUADS, WARPS = SUM_THREADS / 32, BATCH = (SMS + GROUPS - 1) / GROUPS;
  __shared__ float4 sums[WARPS][SUM_QUADS];
  const int column = blockIdx.x * SUM_QUADS + threadIdx.x % SUM_QUADS;
  const bool wanted = column < WIDTH / 4;
  wait_for_previous_kernel();

  float4 sum = {};
  for (int first = threadIdx.x / SUM_QUADS; wanted && first < count; first += BATCH * GROUPS) {
    float4 v[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const int row = first + i * GROUPS;
      v[i] = row < count ? partial[row * (WIDTH / 4) + column] : float4{};
    }
#pragma unroll
    for (int i = BATCH - 1; i >= 0; --i) add(sum, v[i]);  // last first, so that all loads are issued before any wait
  }
#pragma unroll
  for (int step = SUM_QUADS; step < 32; step *= 2)
    add(sum, make_float4(__shfl_xor_sync(~0u, sum.x, step), __shfl_xor_sync(~0u, sum.y, step),
                         __shfl_xor_sync(~0u, sum.z, step), __shfl_xor_sync(~0u, sum.w, step)));
  if (threadIdx.x % 32 < SUM_QUADS) sums[threadIdx.x / 32][threadIdx.x % 32] = sum;
  __syncthreads();

  if (threadIdx.x >= SUM_QUADS || !wanted) return;
#pragma unroll
  for (int warp = 1; warp < WARPS; ++warp) add(sum, sums[warp][threadIdx.x]);
  Pack<WEIGHT, 4> rounded;
  set_pair(rounded, 0, sum.x, sum.y), set_pair(rounded, 1, sum.z, sum.w);
  grad_weight[column % ROW_PACKS * (PACK / 4) + column / ROW_PACKS] = rounded;
}
