// The headers give each kernel's roles and barriers. Those defined here may be launched with PDL.
#include "gated_delta_rule/sm90/prepare.cuh"

// Writes zeros to the tokens after the last document. Each block lends 256 threads, of which this is `thread`.
DEVICE void clear_tail(T* output, const Sequences& documents, int width, int thread) {
  const i64 pieces = width / 8, first = documents.offset(documents.count) * pieces + 256 * i64(blockIdx.x) + thread;
#pragma unroll 1
  for (i64 at = first; at < documents.length * pieces; at += 256 * i64(gridDim.x))
    reinterpret_cast<Pack<T, 8>*>(output)[at] = {};
}

extern "C" __global__ void __launch_bounds__(256)
    clear_unused(T* output, const OFFSET* offsets, int count, int length, int width) {
  wait_for_previous_kernel();
  clear_tail(output, {offsets, count, length}, width, threadIdx.x);
}

#if !CHANNELS
#include "gated_delta_rule/sm90/walk.cuh"

struct ForwardShared {
  WalkShared walk;
  int document;
};

// Sets the document for this place in the grid, which the block may read after a barrier. Blocks start in order, so of
// every 32 documents, counted from the last, the longest come first, and the short ones fill the gaps that they leave.
// Each of the 16 warps ranks two documents.
DEVICE void choose_longest_first(int& document, const Sequences& documents, int place) {
  const int last = place + (documents.count - 1 - place) % 32, first = max(last - 31, 0), lane = threadIdx.x % 32;
  const OFFSET* own = documents.offsets + first + lane;
  const int size = first + lane <= last ? max(int(own[1] - own[0]), 0) : -1;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int ranked = threadIdx.x / 32 + 16 * i, its_size = __shfl_sync(~0u, size, ranked);
    const int rank = __popc(__ballot_sync(~0u, size > its_size || (size == its_size && lane < ranked)));
    if (first + rank == place && lane == 0) document = first + ranked;
  }
}

DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

extern "C" __global__ void __launch_bounds__(512, 1)
    walk(MAP q, MAP k, MAP v, const GATE* g, const BETA* beta, const STATE* initial, T* output, float* final,
         int longest_first, SIZES) {
  static_assert(sizeof(ForwardShared) <= ALL_BYTES);
  int& document = reinterpret_cast<ForwardShared*>(shared_bytes)->document;
  const Layer layer = {{offsets, count, length}, g, beta, heads, group, dim, value_dim, bool(normalise), scale};
  const u32 each = heads * ((value_dim + 63) / 64), place = blockIdx.x / each;  // a sequence has `each` blocks
  if (threadIdx.x == 0) prefetch_map(q), prefetch_map(k), prefetch_map(v);
  wait_for_previous_kernel();
  if (longest_first) choose_longest_first(document, layer.sequences, place);
  auto walk = [&](WalkShared& shared) {
    return Walk<OUTPUT>(shared, layer, blockIdx.x + (longest_first ? uniform(document - place) * each : 0));
  };
  take_roles([&](WalkShared& shared) { walk(shared).carry(initial, final); },
             [&](WalkShared& shared, int solver) {
               walk(shared).solve(solver);
               if (offsets) clear_tail(output, layer.sequences, heads * value_dim, threadIdx.x - 128);
             },
             [&](WalkShared& shared) { walk(shared).move(q, k, v, true, output, nullptr, nullptr); });
}
#endif
