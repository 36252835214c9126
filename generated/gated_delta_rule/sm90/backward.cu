// The headers give each kernel's roles and barriers.
#include "gated_delta_rule/sm90/gradients.cuh"
#include "gated_delta_rule/sm90/prepare.cuh"
#if !CHANNELS
#include "gated_delta_rule/sm90/walk.cuh"

// The first half of the grid carries the state forward, and the second carries its gradient back.
extern "C" __global__ void __launch_bounds__(512, 1)
    walk(MAP q, MAP k, MAP v, MAP grad_output, const GATE* g, const BETA* beta, const STATE* initial,
         const float* grad_final, T* states, T* errors, T* grad_states, Factors* factors, T* grad_v,
         STATE* grad_initial, int fed, SIZES) {
  const Layer layer = {{offsets, count, length}, g, beta, heads, group, dim, value_dim, bool(normalise), scale};
  const int past = blockIdx.x - gridDim.x / 2;
  auto forth = [&](WalkShared& shared) { return Walk<STATES>(shared, layer, blockIdx.x); };
  auto back = [&](WalkShared& shared) { return Walk<GRADIENTS>(shared, layer, past); };
  take_roles(
      [&](WalkShared& shared) {
        if (past < 0) forth(shared).carry(initial, static_cast<float*>(nullptr));
        else back(shared).carry(grad_final, grad_initial);
      },
      [&](WalkShared& shared, int first) {
        if (past < 0) forth(shared).solve(first);
        else back(shared).solve(first);
      },
      [&](WalkShared& shared) {
        if (past < 0) forth(shared).move(q, k, v, true, errors, states, nullptr);
        else back(shared).move(q, k, grad_output, fed, grad_v, grad_states, factors);
      });
}
#endif
