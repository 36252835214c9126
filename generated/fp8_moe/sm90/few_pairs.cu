// The forward for at most 32 (token, choice) pairs, whose pace is that of reading the weights. There is no sort, and
// each pair is a matrix-vector product of its own.
//
// A block takes 16 rows of weights at a time, and its warps share out their k-blocks. A warp asks for several k-blocks'
// weights at once, and quantises their activations while those are under way. mma.sync then multiplies both in float16,
// which holds e4m3 exactly.
#include "_shared/common/gating.cuh"
#include "_shared/fp8/patch.cuh"

constexpr int WARPS = 8;

struct Matrices {
  const e4m3* data;
  const float* scale;
  i64 group_stride, row_stride;
  int scale_strides[3];
};

#define MATRICES_PARAMETERS \
  const e4m3 *data, const float *scale, i64 group_stride, i64 row_stride, int scale_group_stride, \
      int scale_row_stride, int scale_k_stride
#define MATRICES {data, scale, group_stride, row_stride, {scale_group_stride, scale_row_stride, scale_k_stride}}

// One k-block of one pair.
struct Unit {
  int pair, expert, k_block;
  float weight;
};

template <int DEPTH>
struct Shared {
  Pack<f16, 8> activations[WARPS][DEPTH][16];
  float sums[WARPS][16];
};

// Zeros unless they are wanted. These lines are evicted first, which spares what L2 holds from being written back.
DEVICE Pack<e4m3, 16> load_once(bool wanted, const e4m3* from) {
  Pack<e4m3, 16> run = {};
  i64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  asm volatile("{.reg .pred p; setp.ne.s32 p, %5, 0; @p ld.global.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%4], %6;}"
               : "+r"(run.word[0]), "+r"(run.word[1]), "+r"(run.word[2]), "+r"(run.word[3])
               : "l"(from), "r"(int(wanted)), "l"(policy));
  return run;
}

DEVICE u32 widened_pair(u32 word, int half) {
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"((unsigned short)(word >> 16 * half)));
  return halves;
}

// The pairs from `first` on that name an expert, as a mask, and this lane's expert.
DEVICE u32 local_pairs(const INDEX* index, int first, int count, int experts, int& expert) {
  const INDEX given = threadIdx.x % 32 < count ? index[first + threadIdx.x % 32] : -1;
  expert = given;
  return __ballot_sync(~0u, given >= 0 && given < experts);
}

DEVICE int nth_set_bit(u32 mask, int n) {
  const u32 lane = threadIdx.x % 32;
  return __ffs(__ballot_sync(~0u, mask >> lane & 1 && __popc(mask & (1u << lane) - 1) == n)) - 1;
}

// The sum over `count` units for the weights' 16 rows from `row` on, in the first 16 threads. `unit_at(i)` names a
// unit, and `values(unit, k)` gives four of its activations. `meanwhile()` runs once the first weights are asked for.
// The whole block must call this.
template <int DEPTH, typename UnitAt, typename Meanwhile, typename Values>
DEVICE float multiply(Matrices w, int row, int size_k, int count, UnitAt unit_at, Meanwhile meanwhile, Values values) {
  auto& shared = *reinterpret_cast<Shared<DEPTH>*>(shared_bytes);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  float sums[2] = {};
  for (int start = 0; start < count; start += WARPS * DEPTH) {
    Pack<e4m3, 16> weights[DEPTH][2][2];  // by unit, row and half of the k-block
    Pack<ELEMENT, 4> given[DEPTH];
    Unit units[DEPTH];
    float factors[DEPTH];
#pragma unroll
    for (int i = 0; i < DEPTH; ++i) {
      const int at = start + warp * DEPTH + i, *strides = w.scale_strides;
      const Unit unit = units[i] = unit_at(min(at, count - 1));
      const int k = 128 * unit.k_block + lane % 4 * 16;
      const e4m3* from = w.data + unit.expert * w.group_stride + (row + lane / 4) * w.row_stride + k;
      factors[i] = w.scale[unit.expert * strides[0] + row / 128 * strides[1] + unit.k_block * strides[2]];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const e4m3* part = from + j / 2 * 8 * w.row_stride + j % 2 * 64;
        weights[i][j / 2][j % 2] = load_once(at < count && k + j % 2 * 64 < size_k, part);
      }
    }
    if (start == 0) meanwhile();
#pragma unroll
    for (int i = 0; i < DEPTH; ++i) given[i] = values(units[i], min(128 * units[i].k_block + 4 * lane, size_k - 4));
#pragma unroll
    for (int i = 0; i < DEPTH; ++i) {
      const bool inside = 128 * units[i].k_block + 4 * lane < size_k;
      const Pack<ELEMENT, 8> four = {{inside ? given[i].word[0] : 0, inside ? given[i].word[1] : 0}};
      const u32 largest = larger_magnitudes<ELEMENT>(larger_magnitudes<ELEMENT>(0, four.word[0]), four.word[1]);
      const float scale = scale_for(__reduce_max_sync(~0u, largest_in<ELEMENT>(largest)));
      const u32 rounded = to_e4m3(__frcp_rn(scale), [&](int c) { return element(four, c); }).word[0];
      u32* to = shared.activations[warp][i][lane / 2].word + lane % 2 * 2;
      to[0] = widened_pair(rounded, 0), to[1] = widened_pair(rounded, 1);
      factors[i] *= scale * units[i].weight;
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < DEPTH; ++i) {
      float d[4] = {};
#pragma unroll
      for (int step = 0; step < 8; ++step) {  // in any order along K, so long as both operands have the same
        const u32 upper = weights[i][0][step / 4].word[step % 4], lower = weights[i][1][step / 4].word[step % 4];
        const u32* x = shared.activations[warp][i][step / 4 * 8 + lane % 4 * 2 + step / 2 % 2].word + step % 2 * 2;
        asm volatile(
            "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"
            " {%0, %1, %2, %3};"
            : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
            : "r"(widened_pair(upper, 0)), "r"(widened_pair(lower, 0)), "r"(widened_pair(upper, 1)),
              "r"(widened_pair(lower, 1)), "r"(x[0]), "r"(x[1]));
      }
      if (start + warp * DEPTH + i < count) sums[0] += d[0] * factors[i], sums[1] += d[2] * factors[i];
    }
    __syncthreads();
  }
  if (lane % 4 == 0) shared.sums[warp][lane / 4] = sums[0], shared.sums[warp][lane / 4 + 8] = sums[1];
  __syncthreads();
  float total = 0.0f;
#pragma unroll
  for (int each = 0; each < WARPS; ++each) total += shared.sums[each][lane % 16];
  return total;
}

DEVICE ELEMENT narrowed(float value) {
  Pack<ELEMENT, 2> pair;
  set_pair(pair, 0, value, value);
  return {(unsigned short)pair.word[0]};
}

// Fills each pair's row of `projected`.
extern "C" __global__ void __launch_bounds__(32 * WARPS, 2)
    fp8_few_project(const ELEMENT* input, i64 stride, const INDEX* index, MATRICES_PARAMETERS, const ELEMENT* bias,
                    ELEMENT* projected, int count, int top, int experts, int hidden, int width) {
  enter_kernel(false);
  int my_expert;
  const u32 local = local_pairs(index, 0, count, experts, my_expert);
  for (int item = blockIdx.x; item < __popc(local) * (width / 16); item += gridDim.x) {
    const int pair = nth_set_bit(local, item / (width / 16)), row = item % (width / 16) * 16;
    const int expert = __shfl_sync(~0u, my_expert, pair);
    const float sum = multiply<FIRST_DEPTH>(
        MATRICES, row, hidden, tiles_in(hidden, 128), [&](int at) { return Unit{pair, expert, at, 1.0f}; }, [] {},
        [&](Unit, int k) { return *reinterpret_cast<const Pack<ELEMENT, 4>*>(input + pair / top * stride + k); });
    if (threadIdx.x < 16) {
      const int column = row + threadIdx.x;
      const ELEMENT product = narrowed(sum);
      projected[pair * width + column] =
          bias ? narrowed(widened(product) + widened(bias[i64(expert) * width + column])) : product;
    }
  }
}

// Applies the gate, and adds up all of a token's experts in the k-loop.
extern "C" __global__ void __launch_bounds__(32 * WARPS, 4)
    fp8_few_finish(const ELEMENT* projected, const INDEX* index, const WEIGHT* shares, MATRICES_PARAMETERS,
                   ELEMENT* out, int top, int experts, int hidden, int inner, float alpha, float limit) {
  const int token = blockIdx.x / (hidden / 16), row = blockIdx.x % (hidden / 16) * 16, k_blocks = tiles_in(inner, 128);
  int my_expert;  // the kernel before has waited for whatever wrote these, and the weights
  const u32 local = local_pairs(index, token * top, top, experts, my_expert);
  const float my_share = widened(shares[token * top + min(threadIdx.x % 32, top - 1u)]);
  if (!local) enter_kernel(false);
  const float sum = multiply<2>(
      MATRICES, row, inner, __popc(local) * k_blocks,
      [&](int at) {
        const int choice = nth_set_bit(local, at / k_blocks);
        return Unit{token * top + choice, __shfl_sync(~0u, my_expert, choice), at % k_blocks,
                    __shfl_sync(~0u, my_share, choice)};
      },
      [] { enter_kernel(false); },
      [&](Unit unit, int k) {
        using Four = Pack<ELEMENT, 4>;
        const ELEMENT* from = projected + unit.pair * 2 * inner + (INTERLEAVED ? 2 * k : k);
        const Four first = *(const Four*)from, second = *(const Four*)(from + (INTERLEAVED ? 4 : inner));
        Four gated;
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const float2 a = INTERLEAVED ? get_pair(i ? second : first, 0) : get_pair(first, i);
          const float2 b = INTERLEAVED ? get_pair(i ? second : first, 1) : get_pair(second, i);
          const Gating gate = {alpha, limit};
          set_pair(gated, i, gate(a.x, INTERLEAVED ? a.y : b.x).value, gate(INTERLEAVED ? b.x : a.y, b.y).value);
        }
        return gated;
      });
  if (threadIdx.x < 16) out[token * hidden + row + threadIdx.x] = narrowed(sum);
}
