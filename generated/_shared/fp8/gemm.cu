// A persistent, warp-specialised GEMM in e4m3, with a scale for every 128 terms. gemm.py describes its operands.
//
// A block computes tiles of BLOCK_M x BLOCK_N, in k-blocks of 128. The tensor cores keep only about 14 bits, so each
// k-block starts from zero, and is then scaled and added to a float32 accumulator. While one warpgroup does that,
// another has the tensor cores.
//
//   Warp 0          producer    Feeds tile_queue.cuh, loads by TMA, and tells the consumers where a tile starts.
//   Warps 1-3       storers     Each takes 64 rows of results from shared to global memory. If GATED they share all.
//   Warpgroups 1-3  consumers   Each runs wgmma on its chunks. It stages a tile behind the first wgmma of the next.
//
//   operands.full[stage]          The consumers wait. Completed by TMA's bytes.
//   operands.empty[stage]         The producer waits. Both blocks' consumer warps arrive once wgmma has read the stage.
//   scaling.full[stage]           The consumers wait. Completed by the producer's arrival and TMA's bytes.
//   scaling.empty[stage]          The producer waits. Each consumer thread of this block arrives, after its own loads.
//   staging[down].full[across]    The chunk's storers wait. Each thread of its consumer arrives.
//   staging[down].empty[across]   The chunk's consumer waits. Each thread of its storers arrives.
//
//   K_GROUPED        B has a scale for each column, as in a weight's gradient. Otherwise 128 columns share one.
//   RAGGED           The groups divide the rows, so that many tiles are short.
//   GATED            A tile's halves have the same columns of two matrices; see gating_storer.cuh.
//   ELEMENT, RESULT  the type to which a sum is rounded, and that in which it is stored
//   BIASED           whether any matrix has a bias
//
// A GEMM that `follows` another, and needs nothing of it, starts on the SMs that the other has left. One of its blocks
// waits at the end instead, so that whatever waits for this kernel has waited for both.
//
// One binary holds every shape of tile, so that a new number of tokens compiles nothing.
#include "_shared/fp8/consumer.cuh"
#include "_shared/fp8/producer.cuh"
#if GATED
#include "_shared/fp8/gating_storer.cuh"
#else
#include "_shared/fp8/storer.cuh"
#endif

// No block may leave while the other can still arrive on its barriers. This orders no memory, which saves a fence.
DEVICE void leave_cluster() { asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory"); }

// `gate` is for the storers of a GATED GEMM.
template <int BLOCK_M, int BLOCK_N, typename... Gate>
DEVICE void gemm(const Problem& problem, Scheduler<BLOCK_M> scheduler, u32* counter, bool follows, Gate... gate) {
  auto& shared = *reinterpret_cast<Shared<BLOCK_M, BLOCK_N>*>(shared_bytes);
  constexpr int CONSUMERS = BLOCK_M / 64, STORERS = Shared<BLOCK_M, BLOCK_N>::STORERS;
  static_assert(sizeof(shared) <= SHARED_BYTES);
  if (threadIdx.x == 0) {
    shared.operands.init(8 * CONSUMERS), shared.scaling.init(128 * CONSUMERS), shared.tiles.init(1 + STORERS);
    for (auto& ring : shared.staging)
      for (int i = 0; i < shared.CHUNKS; ++i) ring.full[i].init(128), ring.empty[i].init(GATED ? 32 * STORERS : 32);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  __syncwarp();
  cluster_barrier();
  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    give_up_registers<GATED ? 56 : CONSUMERS == 2 ? 40 : 32>();
    if (warp == 0) {
      run_producer(shared, problem, scheduler, counter, follows);
    } else {
      if (!follows) wait_for_previous_kernel();
      let_next_kernel_start();
      if (warp <= STORERS) run_storer(shared, problem, scheduler, warp - 1, gate...);
    }
    leave_cluster();
    if (follows && blockIdx.x == gridDim.x - 1) wait_for_previous_kernel();
  } else {
    take_registers<GATED ? 224 : CONSUMERS == 2 ? 232 : 160>();
    run_consumer(shared);
    leave_cluster();
  }
}

#define SEGMENT_PARAMETERS(i) \
  const __grid_constant__ TensorMap b##i, const __grid_constant__ TensorMap out_map##i, const float *scale##i, \
      int group_stride##i, int column_stride##i, int k_stride##i, RESULT *out##i, const ELEMENT *bias##i, int size##i, \
      int first##i
#define SEGMENT(i) \
  {&b##i, &out_map##i, scale##i, group_stride##i, column_stride##i, k_stride##i, out##i, bias##i, size##i, first##i}

#define GEMM_PARAMETERS \
  const __grid_constant__ TensorMap a, const float *a_scale, int a_stride, SEGMENT_PARAMETERS(0), \
      SEGMENT_PARAMETERS(1), SEGMENT_PARAMETERS(2), GROUPS_PARAMETERS, int height, int width, int wide, int k_blocks, \
      int chained, int tail, u32 *counter, int follows
#define GEMM_ARGUMENTS \
  {a, a_scale, a_stride, width, chained, {SEGMENT(0), SEGMENT(1), SEGMENT(2)}}, \
      {GROUPS, height, wide, k_blocks, tail}, counter, follows

#if GATED
extern "C" __global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(384, 1)
    fp8_gated_gemm(GEMM_PARAMETERS, float alpha, float limit, int stride, BLOCKED_PARAMETERS(hidden),
                   BLOCKED_PARAMETERS(saved), const int* pairs, int* places) {
  const GateArguments gate = {{alpha, limit}, stride, BLOCKED(hidden), BLOCKED(saved), pairs, places};
  gemm<128, 256>(GEMM_ARGUMENTS, gate);
}
#else
#define GEMM_KERNEL(BLOCK_M, BLOCK_N) \
  extern "C" __global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(128 + 2 * BLOCK_M, 1) \
      fp8_gemm_##BLOCK_M##x##BLOCK_N(GEMM_PARAMETERS) { \
    gemm<BLOCK_M, BLOCK_N>(GEMM_ARGUMENTS); \
  }

GEMM_KERNEL(128, 256)
GEMM_KERNEL(128, 192)
GEMM_KERNEL(128, 128)
#if K_GROUPED
GEMM_KERNEL(192, 128)
#else
GEMM_KERNEL(128, 64)
#endif
#endif
