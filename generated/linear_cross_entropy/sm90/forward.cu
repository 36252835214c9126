// The pass over finished logits. All warps do the same, and two cluster barriers enclose the exchange of their sums.
//
// Macros: CAPPED; GRADIENT; the logits' half type LOGIT; BLOCK threads, CLUSTER blocks per token and PACKS per thread.
#include "reduce.cuh"
#include "_shared/losses/softcap.cuh"

using Data = Pack<LOGIT, 8>;
constexpr int WARPS = CLUSTER * BLOCK / 32;

DEVICE float exponential(float x) { return fast_exp2(x * LOG2E); }

// Or the compiler would keep an earlier pass's floats, in twice the registers.
DEVICE float2 unpack_again(const Data& pack, int pair) {
  Pack<LOGIT, 2> word;
  asm volatile("prmt.b32 %0, %1, %2, 0x3210;" : "=r"(word.word[0]) : "r"(pack.word[pair]), "r"(threadIdx.x));
  return get_pair(word, 0);
}

// Merges the warp's (peak, sum of exponentials below the peak), in all its lanes.
DEVICE float2 merge(float peak, float sum) {
  float highest = peak;
#pragma unroll
  for (int step = 16; step > 0; step /= 2) highest = fmaxf(highest, __shfl_xor_sync(0xffffffffu, highest, step));
  return make_float2(highest, lane_sum<32>(sum * exponential(peak - highest)));
}

#if CLUSTER > 1
#define IN_CLUSTERS __cluster_dims__(CLUSTER, 1, 1)
#else
#define IN_CLUSTERS
#endif

extern "C" __global__ void IN_CLUSTERS __launch_bounds__(BLOCK, (PACKS > 10 ? 512 : 1024) / BLOCK)
    linear_cross_entropy_cluster(
    LOGIT* logits, const i64* target, float* losses, float* statistics, i64 stride, int classes, i64 ignore_index,
    float softcap, float z_loss, float loss_scale) {
  __shared__ float2 partials[WARPS];
  const int token = blockIdx.x / CLUSTER, rank = blockIdx.x % CLUSTER, lane = threadIdx.x % 32;
  Data* row = reinterpret_cast<Data*>(logits + token * stride);
  auto place = [&](int p) { return (rank * PACKS + p) * BLOCK + int(threadIdx.x); };
  // A block may write to another's shared memory only once that has started.
  if (CLUSTER > 1) asm volatile("barrier.cluster.arrive.relaxed;");

  Data x[PACKS] = {};
#pragma unroll
  for (int p = 0; p < PACKS; ++p)
    if (8 * place(p) < classes) x[p] = row[place(p)];
  // The kernel that reduces the losses asserts on a label that is no class.
  const i64 given = target[token];
  const bool counts = given != ignore_index;
  const int label = given >= 0 && given < classes ? int(given) : 0;
  const float2 both = get_pair(reinterpret_cast<const Pack<LOGIT, 2>*>(row)[label / 2], 0);
  const float picked = cap(label % 2 ? both.y : both.x, softcap);

  // The label's term stays out of the sum until the end, which keeps the digits of a confident token's loss.
  float peak = LOWEST, sum = 0.0f;
#pragma unroll
  for (int p = 0; p < PACKS; ++p) {
    const bool special = place(p) == label / 8 || 8 * place(p) + 8 > classes;
    if (special) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 v = get_pair(x[p], i);
        auto kept = [&](int column, float z) { return column == label || column >= classes ? MINUS_INFINITY : z; };
        set_pair(x[p], i, kept(8 * place(p) + 2 * i, v.x), kept(8 * place(p) + 2 * i + 1, v.y));
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) peak = fmaxf(peak, fmaxf(get_pair(x[p], i).x, get_pair(x[p], i).y));
  }
  peak = cap(peak, softcap);
#pragma unroll
  for (int p = 0; p < PACKS; ++p)
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 v = unpack_again(x[p], i);
      sum += exponential(cap(v.x, softcap) - peak) + exponential(cap(v.y, softcap) - peak);
    }

  // Each warp writes its result to every block of the cluster. After the second barrier no block touches another.
  float2 merged = merge(fmaxf(peak, picked), sum * exponential(peak - fmaxf(peak, picked)));
  float2* slot = &partials[(rank * BLOCK + threadIdx.x) / 32];
  if (CLUSTER > 1) {
    asm volatile("barrier.cluster.wait;" ::: "memory");
    asm volatile("mapa.u64 %0, %0, %1;" : "+l"(slot) : "r"(lane % CLUSTER));
  }
  if (lane < CLUSTER) *slot = merged;
  if (CLUSTER > 1) asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  else __syncthreads();
  peak = LOWEST, sum = 0.0f;
#pragma unroll
  for (int first = 0; first < WARPS; first += 32) {
    const float2 next = first + lane < WARPS ? partials[first + lane] : make_float2(LOWEST, 0.0f);
    const float higher = fmaxf(peak, next.x);
    sum = sum * exponential(peak - higher) + next.y * exponential(next.x - higher), peak = higher;
  }
  merged = merge(peak, sum);
  peak = merged.x;
  const float log_sum = picked == peak ? log1pf(merged.y) : logf(merged.y + exponential(picked - peak));
  const float penalty = z_loss * (peak + log_sum), gain = 1.0f + 2.0f * penalty;
  if (rank == 0 && threadIdx.x == 0) {
    losses[token] = counts ? log_sum + (peak - picked) + penalty * (peak + log_sum) : 0.0f;
    statistics[3 * token] = counts ? peak : 0.0f;
    statistics[3 * token + 1] = counts ? log_sum : 0.0f;
    statistics[3 * token + 2] = counts ? gain : 0.0f;
  }
  if (!GRADIENT) return;

  auto gradient = [&](float z, float pull) {
    return (fast_exp2((z - peak) * LOG2E - log_sum * LOG2E) * (gain * loss_scale) - pull) * cap_derivative(z, softcap);
  };
#pragma unroll
  for (int p = 0; p < PACKS; ++p) {
    Data result = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 v = unpack_again(x[p], i);
      if (counts) set_pair(result, i, gradient(cap(v.x, softcap), 0.0f), gradient(cap(v.y, softcap), 0.0f));
    }
    if (counts && place(p) == label / 8) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 v = get_pair(result, i);
        const float own = gradient(picked, loss_scale);
        set_pair(result, i, label % 8 == 2 * i ? own : v.x, label % 8 == 2 * i + 1 ? own : v.y);
      }
    }
    if (8 * place(p) < classes) row[place(p)] = result;
  }
}
