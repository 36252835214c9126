// All warps do the same. Each thread streams its own columns through a cp.async pipeline, which needs no barrier.
// A row's threads meet in its sums, whose slots alternate. Both kernels are launched with PDL.
//
// Macros: those of rows.cuh; the types WEIGHT and BIAS; STAGES in the ring.
#include "_shared/rows/row_ring.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 1) layer_norm_backward(
    const INPUT* grad_output, const INPUT* input, const Pack<WEIGHT, N>* weight, const float* means, const float* rstd,
    Data* grad_input, float* weight_shares, float* bias_shares, i64 count, i64 grad_stride, i64 stride) {
  __shared__ float2 slots[2][32];
  __builtin_assume(grad_output && input);
  Ring<2, 2, STAGES> ring{{{grad_output, grad_stride}, {input, stride}}, {means, rstd}, count};
  wait_for_previous_kernel();
  ring.start();
  let_next_kernel_start();

  const Columns scale = load_scale(weight, 0.0f);
  Columns weight_share = {}, bias_share = {};
  int phase = 0;
  while (ring.more()) {
    const i64 row = ring.row();
    Data packs[2][PACKS];
    float statistics[2];
    ring.read(packs, statistics);
    const float mean = statistics[0], r = statistics[1];

    // Float32 data can show the rounding error of a large mean.
    float drift = 0.0f;
    if (sizeof(INPUT) == 4) {
      EACH_PACK EACH_PAIR {
        const float2 x = get_pair(packs[1][p], i);
        if (mine(p)) drift += (x.x - mean) + (x.y - mean);
      }
      drift = -r * group_sums<GROUP>(drift, 0.0f, slots[phase ^= 1]).x * (1.0f / WIDTH);
    }
    auto normed = [&](int p, int i) {
      const float2 x = get_pair(packs[1][p], i);
      return make_float2((x.x - mean) * r + drift, (x.y - mean) * r + drift);
    };

    float plain = 0.0f, along = 0.0f;
    EACH_PACK EACH_PAIR {
      const float2 g = get_pair(packs[0][p], i), n = normed(p, i), s = scale.at[p][i];
      bias_share.at[p][i].x += g.x, bias_share.at[p][i].y += g.y;
      weight_share.at[p][i].x += g.x * n.x, weight_share.at[p][i].y += g.y * n.y;
      plain += g.x * s.x + g.y * s.y, along += g.x * s.x * n.x + g.y * s.y * n.y;
    }
    ring.advance();
    const float2 sums = group_sums<GROUP>(plain, along, slots[phase ^= 1]);
    plain = sums.x * (1.0f / WIDTH), along = sums.y * (1.0f / WIDTH);
    EACH_PACK {
      Data result;
      EACH_PAIR {
        const float2 g = get_pair(packs[0][p], i), n = normed(p, i), s = scale.at[p][i];
        set_pair(result, i, (g.x * s.x - plain - n.x * along) * r, (g.y * s.y - plain - n.y * along) * r);
      }
      if (grad_input && row >= 0 && mine(p)) grad_input[row * ROW_PACKS + place(p)] = result;
    }
  }
  store_share(weight_shares, weight_share, ring.stages());
  store_share(bias_shares, bias_share, ring.stages());
}

extern "C" __global__ void __launch_bounds__(256) layer_norm_add_shares(
    const float4* weight_shares, const float4* bias_shares, Pack<WEIGHT, 4>* grad_weight, Pack<BIAS, 4>* grad_bias,
    int count) {
  if (blockIdx.y == 0) add_shares(weight_shares, grad_weight, count);
  else add_shares(bias_shares, grad_bias, count);
}
