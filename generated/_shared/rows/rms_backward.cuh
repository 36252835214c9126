// One row of RMSNorm's backward, in two parts around the sum over the row.
#pragma once
#include "_shared/rows/rows.cuh"

// Adds the row to the weight's gradient. Returns this thread's part of sum(grad * scale * x).
DEVICE float rms_reduce_row(const Data (&grad)[PACKS], const Data (&x)[PACKS], const Columns& scale, float r,
                            Columns& share) {
  float even = 0.0f, odd = 0.0f;
  EACH_PACK EACH_PAIR {
    const float2 g = get_pair(grad[p], i), v = get_pair(x[p], i), product = make_float2(g.x * v.x, g.y * v.y);
    share.at[p][i].x += product.x * r, share.at[p][i].y += product.y * r;
    even += product.x * scale.at[p][i].x, odd += product.y * scale.at[p][i].y;
  }
  return even + odd;
}

// Stores the input's gradient, plus `extra` unless that is null.
DEVICE void rms_store_row(Data* row, const Data (&grad)[PACKS], const Data (&x)[PACKS], const Data* extra,
                          const Columns& scale, float r, float sum) {
  const float pull = sum * r * r * (1.0f / WIDTH);
  EACH_PACK {
    Data result;
    EACH_PAIR {
      const float2 g = get_pair(grad[p], i), v = get_pair(x[p], i), s = scale.at[p][i];
      const float2 more = extra ? get_pair(extra[p], i) : make_float2(-0.0f, -0.0f);
      set_pair(result, i, (g.x * s.x - v.x * pull) * r + more.x, (g.y * s.y - v.y * pull) * r + more.y);
    }
    if (mine(p)) row[place(p)] = result;
  }
}
