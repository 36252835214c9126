// One or two grouped products of half-precision operands, in one persistent kernel.
//
// `plan` lists jobs: blocks of up to 256 x 256 results. In `multiply`, clusters of two blocks draw jobs from a counter.
// A block takes 128 columns, 64 for each of two warpgroups, and both blocks share the left operand by multicast.
// The tensor cores compute the transposed result, so that a job's height is wgmma's N, any multiple of 16: ragged
// groups need next to no padding. A finished result waits in registers, rounded, and is stored during the next job.
//
// Macros: ELEMENT, INDEX_BITS (of offs), FORM_0, FORM_1, HAS_BIAS, LEFT_BOX, BAND_MIB, STORE_EVERY, STREAM_OUTPUT.
#pragma once
#include "arithmetic.cuh"
#include "cluster.cuh"
#include "fragment.cuh"
#include "tma.cuh"

// ROWS_*: [R, K] x [G, K, N], named for the right operand's contiguous axis. SUMS: [R, M]^T x [R, N].
enum Form { ABSENT, ROWS_K, ROWS_N, SUMS };

constexpr int SIDE = 256;   // of a job
constexpr int UNIT = 16;    // the grain of a job's height, and the depth of one wgmma
constexpr int PANEL = 64;   // a panel is square; this is also the depth of a step
constexpr int PANEL_BYTES = PANEL * PANEL * 2;
constexpr int STAGES = 4;
constexpr int LEAD = 5;     // the next job is drawn when this many steps are left to load
constexpr int MIN_BAND = 10;
constexpr int PLAN_THREADS = 128, CONSUMERS = 256, THREADS = CONSUMERS + 128;
constexpr int STOP = -1;
constexpr i64 EVICT_FIRST = 0x12F0000000000000, EVICT_NORMAL = 0x1000000000000000;

#if INDEX_BITS == 64
typedef i64 Index;
#else
typedef int Index;
#endif

struct alignas(16) Job {
  int product;  // 0, 1 or STOP
  int group;
  int row, height, column;
  int start, depth;  // of the sum
  int output_row;
};

struct Queue {
  int next, count, padding[6];
  Job jobs[1];
};

DEVICE int divide_up(int a, int b) { return (a + b - 1) / b; }

// Where part i starts, if `total` is cut into `parts` nearly equal ones.
DEVICE int cut(int total, int parts, int i) { return total / parts * i + min(i, total % parts); }

// The shape of a product. `fixed` is K for ROWS_*, and M for SUMS. The group `groups` is what lies past the last end.
template <int FORM>
struct Shape {
  int fixed, width, groups;

  DEVICE int height(int group, int length) const {
    return FORM == ABSENT ? 0 : FORM != SUMS ? length : group < groups ? fixed : 0;
  }

  DEVICE int jobs(int group, int length) const {
    return divide_up(height(group, length), SIDE) * divide_up(width, SIDE);
  }

  // Cuts the shorter side of the group's result into bands whose operand fits in L2, and walks along each.
  DEVICE void list(Job* to, int product, int group, int start, int length) const {
    const int rows = height(group, length), down = divide_up(rows, SIDE), across = divide_up(width, SIDE);
    if (rows == 0) return;
    const int depth = FORM == SUMS ? length : group < groups ? fixed : 0;
    const int shorter = min(down, across), longer = max(down, across), units = divide_up(rows, UNIT);
    const int widest = max(MIN_BAND, (BAND_MIB << 20) / (2 * SIDE) / max(depth, 1));
    const int band = divide_up(shorter, divide_up(shorter, widest));
    for (int index = threadIdx.x; index < down * across; index += PLAN_THREADS) {
      const int first = index / (band * longer) * band, within = index - first * longer;
      const int breadth = min(band, shorter - first), minor = first + within % breadth, major = within / breadth;
      const int i = down <= across ? minor : major, j = down <= across ? major : minor;
      if (FORM == SUMS) {
        const int row = i * SIDE;
        to[index] = {product, group, row, min(SIDE, rows - row), j * SIDE, start, depth, group * fixed + row};
      } else {
        const int row = EVEN_CUT ? cut(units, down, i) * UNIT : i * SIDE;
        const int end = min(EVEN_CUT ? cut(units, down, i + 1) * UNIT : row + SIDE, rows);
        to[index] = {product, group, start + row, end - row, j * SIDE, 0, depth, start + row};
      }
    }
  }
};

// One block for each group, and one for the rest of the ragged axis.
extern "C" __global__ void __launch_bounds__(PLAN_THREADS)
    plan(Queue* queue, const Index* offs, int groups, int ragged, int fixed_0, int width_0, int fixed_1, int width_1,
         int interleave) {
  let_next_kernel_start();
  const Shape<FORM_0> first{fixed_0, width_0, groups};
  const Shape<FORM_1> second{fixed_1, width_1, groups};
  const auto end_of = [&](int g) { return g < 0 ? 0 : g < groups ? max(0, min(int(offs[g]), ragged)) : ragged; };
  const auto length_of = [&](int g) { return max(0, end_of(g) - end_of(g - 1)); };
  const int group = blockIdx.x, start = end_of(group - 1), length = length_of(group);

  int before_0 = 0, before_1 = 0, total_0 = 0;
#pragma unroll 4
  for (int g = threadIdx.x % 32; g <= groups; g += 32) {
    const int size = length_of(g), jobs = first.jobs(g, size);
    total_0 += jobs;
    if (g < group) before_0 += jobs, before_1 += second.jobs(g, size);
  }
  before_0 = __reduce_add_sync(~0u, before_0);
  before_1 = __reduce_add_sync(~0u, before_1);
  total_0 = __reduce_add_sync(~0u, total_0);

  const int at_0 = interleave ? before_0 + before_1 : before_0;
  const int at_1 = interleave ? at_0 + first.jobs(group, length) : total_0 + before_1;
  first.list(queue->jobs + at_0, 0, group, start, length);
  second.list(queue->jobs + at_1, 1, group, start, length);
  if (group == groups && threadIdx.x == 0) {
    const int count = at_1 + second.jobs(group, length);
    queue->next = 0;
    queue->count = count;
    queue->jobs[count] = {STOP};
  }
}

typedef char Panel[PANEL_BYTES];

struct Shared {
  struct {
    Panel left[4], right[2];
  } stage[STAGES];
  Panel staging[2][2];  // two for each warpgroup
  Job job;
  Ring<STAGES> ring;
  Barrier job_full, job_empty;
};

DEVICE Shared& shared() { return *reinterpret_cast<Shared*>(shared_bytes); }
DEVICE int cluster_rank() { return blockIdx.x % 2; }

// One arrival for the warp in each block. Unlike in arrive_in_both(), no register lives from one call to the next.
DEVICE void release(u32 slot) {
  asm volatile(
      "{.reg .pred p; .reg .b32 there; setp.lt.u32 p, %1, 2; mapa.shared::cluster.u32 there, %0, %2;"
      " @p mbarrier.arrive.shared::cluster.b64 _, [there];}" ::"r"(shared_address(&shared().ring.empty[slot])),
      "r"(threadIdx.x % 32), "r"(threadIdx.x % 2)
      : "memory");
  __syncwarp();
}

DEVICE void load_3d(void* to, const TensorMap& map, Barrier& done, int x, int y, int z) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5}], [%2];"
      ::"r"(shared_address(to)), "l"(&map), "r"(shared_address(&done)), "r"(x), "r"(y), "r"(z)
      : "memory");
}

DEVICE void multicast_3d(void* to, const TensorMap& map, Barrier& done, int x, int y, int z) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%3, %4, %5}], [%2], %6;"
      ::"r"(shared_address(to)), "l"(&map), "r"(shared_address(&done)), "r"(x), "r"(y), "r"(z), "h"((unsigned short)3)
      : "memory");
}

DEVICE void multicast_2d(void* to, const TensorMap& map, Barrier& done, int x, int y) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%3, %4}], [%2], %5;"
      ::"r"(shared_address(to)), "l"(&map), "r"(shared_address(&done)), "r"(x), "r"(y), "h"((unsigned short)3)
      : "memory");
}

// One thread of each block. The first block's waits until both have read the current job, and sends both the next.
DEVICE void draw_jobs(Queue* queue) {
  Shared& s = shared();
  const int count = queue->count;
  for (u32 parity = 0;; parity ^= 1) {
    if (cluster_rank() == 0) {
      s.job_empty.wait(parity);
      const Job* job = queue->jobs + min(atomicAdd(&queue->next, 1), count);
      s.job_full.arrive_expecting(sizeof(Job));
      asm volatile(
          "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
          " [%0], [%1], %2, [%3], %4;"
          ::"r"(shared_address(&s.job)), "l"(job), "n"(sizeof(Job)), "r"(shared_address(&s.job_full)),
          "h"((unsigned short)3)
          : "memory");
    } else {
      s.job_empty.wait(parity);
      s.job_full.arrive_expecting(sizeof(Job));
      asm volatile("{.reg .b32 there; mapa.shared::cluster.u32 there, %0, 0;"
                   " mbarrier.arrive.shared::cluster.b64 _, [there];}" ::"r"(shared_address(&s.job_empty))
                   : "memory");
    }
    s.job_full.wait(parity);
    if (s.job.product == STOP) return;
  }
}

// The first step of SUMS is the short one. Its operands are maps of sliding windows, [window, row in it, column], and
// that step reads across the edge of a window, which puts zeros in place of other rows. The zeros come last, unless
// the step ends within the first window.
DEVICE int first_depth(const Job& job) { return (job.depth - 1) % PANEL + 1; }
DEVICE bool zeros_come_first(const Job& job) { return job.start + first_depth(job) < PANEL; }

template <int FORM>
DEVICE void load_job(const Job& job, const TensorMap& left, const TensorMap& right, Cursor<STAGES>& at) {
  Shared& s = shared();
  const int rank = cluster_rank(), column = job.column + rank * 2 * PANEL, steps = divide_up(job.depth, PANEL);
  const int boxes = divide_up(job.height, LEFT_BOX), draw_at = max(steps - LEAD, 0);
  if (steps == 0) s.job_empty.arrive();
  for (int step = 0; step < steps; ++step, at.advance()) {
    if (step == draw_at) s.job_empty.arrive();
    const int k = step * PANEL;
    auto& stage = s.stage[at.slot];
    if constexpr (FORM == SUMS) {
      const int missing = PANEL - first_depth(job);
      const int shift = step > 0 ? 0 : zeros_come_first(job) ? -missing : missing;
      const int window = shift < 0 ? job.start : job.start + k - missing;
      Barrier& full = s.ring.acquire(at);
      full.arrive_expecting(sizeof(stage));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        multicast_3d(stage.left[2 * rank + i], left, full, job.row + (2 * rank + i) * PANEL, shift, window);
        load_3d(stage.right[i], right, full, column + i * PANEL, shift, window);
      }
    } else {
      Barrier& full = s.ring.acquire(at);
      full.arrive_expecting(sizeof(stage.right) + boxes * LEFT_BOX * PANEL * 2);
      if constexpr (FORM == ROWS_K) {
        load_3d(stage.right, right, full, k, column, job.group);
      } else {
        load_3d(stage.right[0], right, full, column, k, job.group);
        load_3d(stage.right[1], right, full, column + PANEL, k, job.group);
      }
#pragma unroll
      for (int i = 0; i < SIDE / LEFT_BOX; i += 2) {
        const int row = (i + rank) * LEFT_BOX;
        if (row < job.height) multicast_2d(&stage.left[0][0] + row * PANEL * 2, left, full, k, job.row + row);
      }
    }
  }
}

struct Output {
  const TensorMap* map;
  ELEMENT* data;
  int width;
};

// A warpgroup's rounded result, on its way out panel by panel.
struct Pending {
  const Output (&outputs)[2];
  const int warpgroup;
  u32 pairs[SIDE / 4] = {};
  int product = 0, row = 0, column = 0, height = 0, done = 0, buffer = 0;

  DEVICE bool any() const { return done < height; }

  template <int INDEX_OF_PANEL>
  DEVICE void transpose_to(u32 address) const {
#pragma unroll
    for (int i = 0; i < PANEL / UNIT; ++i) {
      const u32* four = pairs + 16 * INDEX_OF_PANEL + 4 * i;
      asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address + i * 2048),
                   "r"(four[0]), "r"(four[1]), "r"(four[2]), "r"(four[3])
                   : "memory");
    }
  }

  // Whole panels leave by TMA, and a last, short one by ordinary stores.
  DEVICE void store_panel() {
    const u32 thread = threadIdx.x % 128, lane = thread % 32;
    const char* panel = shared().staging[warpgroup][buffer];
    const u32 address = shared_address(panel) + (lane / 16 * 8 + lane % 8) * 128 +
                        ((thread / 32 * 2 + lane / 8 % 2) ^ lane % 8) * 16;
    if (done == 0) transpose_to<0>(address);
    else if (done == PANEL) transpose_to<1>(address);
    else if (done == 2 * PANEL) transpose_to<2>(address);
    else transpose_to<3>(address);
    fence_shared_for_async();
    asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");  // frees the other buffer
    asm volatile("bar.sync %0, 128;" ::"r"(1 + warpgroup) : "memory");

    const Output output = FORM_1 != ABSENT && product ? Output(outputs[1]) : Output(outputs[0]);
    if (height - done >= PANEL) {
      if (thread == 0) {
        asm volatile(
            "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%2, %3}], [%1], %4;"
            " cp.async.bulk.commit_group;" ::"l"(output.map),
            "r"(shared_address(panel)), "r"(column), "r"(row + done), "l"(STREAM_OUTPUT ? EVICT_FIRST : EVICT_NORMAL)
            : "memory");
      }
    } else if (column + thread % 8 * 8 < output.width) {
#pragma unroll 1
      for (int i = thread / 8; i < height - done; i += 16) {
        *reinterpret_cast<uint4*>(output.data + i64(row + done + i) * output.width + column + thread % 8 * 8) =
            *reinterpret_cast<const uint4*>(panel + i * 128 + (thread % 8 ^ i % 8) * 16);
      }
    }
    __syncwarp();
    done += PANEL, buffer ^= 1;
  }
};

// Leaves the job's result in pending.pairs, after storing what was there. `bias` is for this thread's two columns.
template <int FORM, int HEIGHT>
DEVICE void multiply_job(const Job& job, float2 bias, Pending& pending, Cursor<STAGES>& at) {
  constexpr bool FLIP_LEFT = FORM == SUMS, FLIP_RIGHT = FORM != ROWS_K;
  Shared& s = shared();
  const int steps = divide_up(job.depth, PANEL);
  const int store_mask = steps > SIDE / PANEL * STORE_EVERY ? STORE_EVERY - 1 : 0;
  float sums[HEIGHT / 2];
  u32 previous;

  const auto issue = [&](const Operand<PANEL_BYTES>& left, const Operand<PANEL_BYTES>& right, int k, int add) {
    wgmma<ELEMENT, FLIP_RIGHT, FLIP_LEFT>(sums, FLIP_RIGHT ? right.at(k, 0) : right.at(0, k),
                                    FLIP_LEFT ? left.at(k, 0) : left.at(0, k), add);
  };

  {
    const Operand left(s.stage[at.slot].left[0]), right(s.stage[at.slot].right[pending.warpgroup]);
    s.ring.wait(at);
    begin_product();
    issue(left, right, 0, 0);
    if constexpr (FORM == SUMS) {
      const int depth = zeros_come_first(job) ? PANEL : first_depth(job);
      end_product();
#pragma unroll 1
      for (int k = UNIT; k < depth; k += UNIT) begin_product(), issue(left, right, k, 1), end_product();
    } else {
#pragma unroll
      for (int k = UNIT; k < PANEL; k += UNIT) issue(left, right, k, 1);
      end_product();
    }
    previous = at.slot, at.advance();
  }
#pragma unroll 1
  for (int step = 1; step < steps; ++step) {
    const Operand left(s.stage[at.slot].left[0]), right(s.stage[at.slot].right[pending.warpgroup]);
    s.ring.wait(at);
    begin_product();
#pragma unroll
    for (int k = 0; k < PANEL; k += UNIT) issue(left, right, k, 1);
    end_product();
    wait_for_products<1>();
    release(previous);
    previous = at.slot, at.advance();
    if (pending.any() && (step & store_mask) == 0) pending.store_panel();
  }
  wait_for_products<0>(sums);
  release(previous);

#pragma unroll
  for (int i = 0; i < HEIGHT / 4; ++i) {
    const float add = i % 2 ? bias.y : bias.x;
    pending.pairs[i] = HAS_BIAS ? rounded<ELEMENT>(sums[2 * i] + add, sums[2 * i + 1] + add)
                                : rounded<ELEMENT>(sums[2 * i], sums[2 * i + 1]);
  }
}

// Finds the least height in (LOW, HIGH] that holds the job.
template <int FORM, int LOW = 0, int HIGH = SIDE>
DEVICE void dispatch(const Job& job, float2 bias, Pending& pending, Cursor<STAGES>& at) {
  constexpr int MIDDLE = (LOW + HIGH) / 2;
  if constexpr (FORM == SUMS || HIGH - LOW == UNIT) multiply_job<FORM, HIGH>(job, bias, pending, at);
  else if (job.height > MIDDLE) dispatch<FORM, MIDDLE, HIGH>(job, bias, pending, at);
  else dispatch<FORM, LOW, MIDDLE>(job, bias, pending, at);
}

DEVICE void consume(const Output (&outputs)[2], const ELEMENT* bias, i64 bias_stride_0, i64 bias_stride_1) {
  Shared& s = shared();
  Pending pending{outputs, uniform(threadIdx.x / 128)};
  Cursor<STAGES> at;
  s.job_empty.arrive();
  for (u32 parity = 0;; parity ^= 1) {
    s.job_full.wait(parity);
    Job job = s.job;
    job.product = uniform(job.product), job.height = uniform(job.height);
    job.start = uniform(job.start), job.depth = uniform(job.depth);
    const int column = uniform(job.column) + (cluster_rank() * 2 + pending.warpgroup) * PANEL;
    const int row = uniform(job.output_row);
    s.job_empty.arrive();

    // All steps but the first can take a panel along. What they cannot take goes first.
    while (pending.any() && pending.height - pending.done > job.depth / PANEL * PANEL - PANEL) pending.store_panel();
    if (job.product == STOP) break;

    float2 add = {0.0f, 0.0f};
    if (HAS_BIAS && job.depth > 0) {
      const auto bias_at = [&](int n) {
        return n < outputs[0].width ? widened(bias[job.group * bias_stride_0 + n * bias_stride_1]) : 0.0f;
      };
      add = {bias_at(column + fragment_row()), bias_at(column + fragment_row() + 8)};
    }
    if (job.depth == 0) {
#pragma unroll
      for (u32& pair : pending.pairs) asm volatile("mov.b32 %0, 0;" : "=r"(pair));  // or it is hoisted, and spills
    } else if (FORM_1 == ABSENT || FORM_1 == FORM_0 || job.product == 0) {
      dispatch<FORM_0>(job, add, pending, at);
    } else {
      dispatch<FORM_1>(job, add, pending, at);
    }
    pending.product = job.product, pending.row = row, pending.column = column;
    pending.height = job.height, pending.done = 0;
  }
  wait_for_stores();
}

extern "C" __global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(THREADS, 1)
    multiply(Queue* queue, const __grid_constant__ TensorMap left_0, const __grid_constant__ TensorMap right_0,
             const __grid_constant__ TensorMap map_0, ELEMENT* output_0, int width_0,
             const __grid_constant__ TensorMap left_1, const __grid_constant__ TensorMap right_1,
             const __grid_constant__ TensorMap map_1, ELEMENT* output_1, int width_1, const ELEMENT* bias,
             i64 bias_stride_0, i64 bias_stride_1) {
  Shared& s = shared();
  if (threadIdx.x == 0) {
    s.ring.init(2 * CONSUMERS / 32);
    s.job_full.init(1);
    s.job_empty.init(CONSUMERS + 1 + (cluster_rank() == 0));  // the loader too, and the other block
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  __syncthreads();
  cluster_barrier();
  wait_for_previous_kernel();

  const int warp = uniform(threadIdx.x / 32);
  if (warp < CONSUMERS / 32) {
    take_registers<232>();
    const Output outputs[2] = {{&map_0, output_0, width_0}, {&map_1, output_1, width_1}};
    consume(outputs, bias, bias_stride_0, bias_stride_1);
  } else {
    give_up_registers<40>();
    if (warp == CONSUMERS / 32 && elected()) {
      Cursor<STAGES> at;
      s.job_empty.arrive();
      for (u32 parity = 0;; parity ^= 1) {
        s.job_full.wait(parity);
        const Job job = s.job;
        if (job.product == STOP) break;
        if (FORM_1 == ABSENT || job.product == 0) load_job<FORM_0>(job, left_0, right_0, at);
        else load_job<FORM_1>(job, left_1, right_1, at);
      }
    } else if (warp == CONSUMERS / 32 + 1 && elected()) {
      draw_jobs(queue);
    }
    __syncwarp();
  }
  cluster_barrier();
}
