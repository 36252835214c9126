// All warps do the same. Each thread streams its own columns through a cp.async pipeline, which needs no barrier.
// A row's threads meet in its sums, whose slots alternate. Both kernels are launched with PDL.
//
// Macros: those of rows.cuh; the type WEIGHT; STAGES in the ring.
#include "_shared/rows/rms_backward.cuh"
#include "_shared/rows/row_ring.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 1) add_rms_norm_backward(
    const INPUT* grad_output, const INPUT* grad_total, const INPUT* total, const Pack<WEIGHT, N>* weight,
    const float* rstd, Data* grad_residual, float* shares, i64 count, i64 output_stride, i64 total_stride, i64 stride,
    float offset) {
  __shared__ float slots[2][32];
  Ring<3, 1, STAGES> ring{{{grad_output, output_stride}, {total, stride}, {grad_total, total_stride}}, {rstd}, count};
  wait_for_previous_kernel();
  ring.start();
  let_next_kernel_start();

  const Columns scale = load_scale(weight, offset);
  Columns share = {};
  for (int phase = 0; ring.more(); phase ^= 1) {
    const i64 row = ring.row();
    Data packs[3][PACKS];
    float r[1];
    ring.read(packs, r);
    const float sum = group_sum<GROUP>(rms_reduce_row(packs[0], packs[1], scale, r[0], share), slots[phase]);
    if (grad_residual && row >= 0)
      rms_store_row(grad_residual + row * ROW_PACKS, packs[0], packs[1], packs[2], scale, r[0], sum);
    ring.advance();  // only now has every pack been used, so that the stage is free
  }
  store_share(shares, share, ring.stages());
}

extern "C" __global__ void __launch_bounds__(256)
    add_rms_norm_add_shares(const float4* shares, Pack<WEIGHT, 4>* sums, int count) {
  add_shares(shares, sums, count);
}
