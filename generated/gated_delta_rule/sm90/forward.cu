// The headers give each kernel's roles and barriers.
#include "gated_delta_rule/sm90/prepare.cuh"
#if !CHANNELS
#include "gated_delta_rule/sm90/walk.cuh"

extern "C" __global__ void __launch_bounds__(512, 1)
    walk(MAP q, MAP k, MAP v, const GATE* g, const BETA* beta, const STATE* initial, T* output, float* final, SIZES) {
  const Layer layer = {{offsets, count, length}, g, beta, heads, group, dim, value_dim, bool(normalise), scale};
  auto walk = [&](WalkShared& shared) { return Walk<OUTPUT>(shared, layer, blockIdx.x); };
  take_roles([&](WalkShared& shared) { walk(shared).carry(initial, final); },
             [&](WalkShared& shared, int first) { walk(shared).solve(first); },
             [&](WalkShared& shared) { walk(shared).move(q, k, v, true, output, nullptr, nullptr); });
}
#endif
