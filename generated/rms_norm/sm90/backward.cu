// All warps do the same. Each thread streams its own columns through a cp.async pipeline, which needs no barrier.
// A row's threads meet in its sums, whose slots alternate. Both kernels are launched with PDL.
//
// Macros: those of rows.cuh; the type WEIGHT; STAGES in the ring.
#include "_shared/rows/rms_backward.cuh"
#include "_shared/rows/row_ring.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 1) rms_norm_backward(
    const INPUT* grad_output, const INPUT* input, const Pack<WEIGHT, N>* weight, const float* rstd, Data* grad_input,
    float* shares, i64 count, i64 grad_stride, i64 stride, float offset) {
  __shared__ float slots[2][32];
  __builtin_assume(grad_output && input);
  Ring<2, 1, STAGES> ring{{{grad_output, grad_stride}, {input, stride}}, {rstd}, count};
  wait_for_previous_kernel();
  ring.start();
  let_next_kernel_start();

  const Columns scale = load_scale(weight, offset);
  Columns share = {};
  for (int phase = 0; ring.more(); phase ^= 1) {
    const i64 row = ring.row();
    Data packs[2][PACKS];
    float r[1];
    ring.read(packs, r);
    const float part = rms_reduce_row(packs[0], packs[1], scale, r[0], share);
    ring.advance();
    const float sum = group_sum<GROUP>(part, slots[phase]);
    if (grad_input && row >= 0)
      rms_store_row(grad_input + row * ROW_PACKS, packs[0], packs[1], nullptr, scale, r[0], sum);
  }
  store_share(shares, share, ring.stages());
}

extern "C" __global__ void __launch_bounds__(256)
    rms_norm_add_shares(const float4* shares, Pack<WEIGHT, 4>* sums, int count) {
  add_shares(shares, sums, count);
}
