// All warps do the same. Each thread streams its own columns through a cp.async pipeline, which needs no barrier.
// A row's threads share one warp, so its sums need no barrier. Both kernels are launched with PDL.
//
// Macros: those of rows.cuh, with two packs per thread; the types WEIGHT, COS and SIN; HEADS; PER_PAIR; STAGES.
#include "_shared/rows/row_ring.cuh"

// A thread's two packs lie half a head apart, so each channel's partner is in its other pack.
static_assert(PACKS == 2 && 2 * GROUP == ROW_PACKS);

// Rows count through the heads, then the samples, then the positions.
template <typename T>
struct Heads {
  T* data;
  i64 sample_stride, head_stride, position_stride;
  u32 batch;
  DEVICE T* at(u32 row) const {
    const u32 token = row / HEADS;
    return data + token % batch * sample_stride + row % HEADS * head_stride + token / batch * position_stride;
  }
};

template <typename T>
DEVICE void load_angles(Pack<T, N> (&packs)[2], const Heads<const T>& table, i64 row) {
  EACH_PACK packs[p] = reinterpret_cast<const Pack<T, N>*>(table.at(max(row, 0ll)))[place(PER_PAIR ? 0 : p)];
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) qk_norm_rope_backward(
    const INPUT* grad_out, i64 g0, i64 g1, i64 g2, const INPUT* input, i64 x0, i64 x1, i64 x2, INPUT* grad_input,
    i64 o0, i64 o1, i64 o2, const COS* cos, i64 c0, i64 c1, const SIN* sin, i64 s0, i64 s1,
    const Pack<WEIGHT, N>* weight, float* shares, i64 count, u32 batch, float eps, float offset) {
  __builtin_assume(grad_out && input);
  Ring<2, 0, STAGES, Heads<const INPUT>> ring{{{grad_out, g0, g1, g2, batch}, {input, x0, x1, x2, batch}}, {}, count};
  const Heads<INPUT> output{grad_input, o0, o1, o2, batch};
  wait_for_previous_kernel();
  ring.start();
  let_next_kernel_start();

  const Columns scale = load_scale(weight, offset);
  Columns share = {};
  while (ring.more()) {
    const i64 row = ring.row();
    Pack<COS, N> c[2];
    Pack<SIN, N> s[2];
    load_angles<COS>(c, {cos, c0, 0, c1, batch}, row);
    load_angles<SIN>(s, {sin, s0, 0, s1, batch}, row);
    Data packs[2][PACKS];
    float none[1];
    ring.read(packs, none);

    Columns grad;
    float squares = 0.0f, along = 0.0f;
    EACH_PACK EACH_PAIR {
      const float2 g = get_pair(packs[0][p], i), partner = get_pair(packs[0][1 - p], i), x = get_pair(packs[1][p], i);
      const float2 own = get_pair(c[p], i), other = get_pair(s[1 - p], i);
      const float sign = p == 0 ? 1.0f : -1.0f;
      float2& rotated = grad.at[p][i];
      rotated = make_float2(g.x * own.x + sign * partner.x * other.x, g.y * own.y + sign * partner.y * other.y);
      squares += x.x * x.x + x.y * x.y;
      along += rotated.x * x.x * scale.at[p][i].x + rotated.y * x.y * scale.at[p][i].y;
    }
    ring.advance();
    const float2 sums = group_sums<GROUP>(squares, along, nullptr);
    const float r = row >= 0 ? rsqrtf(sums.x * (1.0f / WIDTH) + eps) : 0.0f, pull = sums.y * r * r * (1.0f / WIDTH);
    EACH_PACK {
      Data result;
      EACH_PAIR {
        const float2 g = grad.at[p][i], x = get_pair(packs[1][p], i), w = scale.at[p][i];
        share.at[p][i].x += g.x * x.x * r, share.at[p][i].y += g.y * x.y * r;
        set_pair(result, i, (g.x * w.x - x.x * pull) * r, (g.y * w.y - x.y * pull) * r);
      }
      if (grad_input && row >= 0) reinterpret_cast<Data*>(output.at(row))[place(p)] = result;
    }
  }
  store_share(shares, share, ring.stages());
}

extern "C" __global__ void __launch_bounds__(256)
    qk_norm_rope_add_shares(const float4* shares, Pack<WEIGHT, 4>* sums, int count) {
  add_shares(shares, sums, count);
}
