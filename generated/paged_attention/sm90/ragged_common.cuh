// What the kernels for ragged queries share. ELEMENT, SINK, SINKS, GROUP, WINDOW and CAPPED come from the launch.
#pragma once
#include "arithmetic.cuh"
#include "assertion.cuh"
#include "fragment.cuh"
#include "_shared/common/softmax.cuh"

constexpr int DIM = 128;
constexpr int RUN = 16;  // keys that always lie in one page
constexpr float LN2 = 0.6931471805599453f;

DEVICE void reject_page() { fail_assertion("block_table names a page that the cache does not have"); }
DEVICE void reject_length() { fail_assertion("seq_lens must lie between 0 and max_pages * page_size"); }

// The first key that the query at this position sees.
DEVICE int first_seen(int position, int left) { return WINDOW ? max(max(position, 0) - left, 0) : 0; }

DEVICE float sink_of(const SINK* sinks, int head) { return SINKS ? widened(sinks[head]) : MINUS_INFINITY; }

// Gives a row's factor and its lse, from its peak (in base 2), its sum of weights and its sink.
DEVICE float2 finish_row(float peak, float sum, float sink) {
  const float own = __fmul_rn(peak, LN2), top = fmaxf(own, sink), base = finite_peak(top);
  const float weight = fast_exp2((own - base) * LOG2E), total = sum * weight + fast_exp2((sink - base) * LOG2E);
  return make_float2(total == 0.0f ? 0.0f : __fdividef(weight, total), top + __log2f(total) * LN2);
}

// Fills the rows outside begin..end - 1, which belong to no sequence. `threads` threads share the work.
DEVICE void fill_unowned(ELEMENT* output, float* lse, const SINK* sinks, int begin, int end, int tokens, int heads,
                         int thread, int threads) {
  const i64 before = (i64)begin * heads, owned = (i64)(end - begin) * heads, rows = (i64)tokens * heads - owned;
#pragma unroll 1
  for (i64 index = thread / 16; index < rows; index += threads / 16) {
    const i64 row = index < before ? index : index + owned;
    reinterpret_cast<uint4*>(output + row * DIM)[thread % 16] = make_uint4(0, 0, 0, 0);
    if (thread % 16 == 0) lse[row] = sink_of(sinks, (u32)row % heads);
  }
}

// Brings the start of the block table into L2 while the lengths are on their way.
DEVICE void prefetch_table(const int* table, i64 entries, int line) {
  if (line < 1024 && line * 32 < entries) asm volatile("prefetch.global.L2 [%0];" ::"l"(table + line * 32));
}

// The cache policy for data that is read once.
DEVICE i64 evict_first() {
  i64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// Copies 16 bytes in the background, or writes zeros and reads nothing.
template <bool ONCE>
DEVICE void copy_or_zero(u32 to, const void* from, bool real) {
  if constexpr (ONCE) {
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(to), "l"(from),
                 "r"(real ? 16 : 0), "l"(evict_first())
                 : "memory");
  } else {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(real ? 16 : 0) : "memory");
  }
}
