// Element types and packs of them. It needs no toolkit header, so NVRTC and nvcc compile the same text.
#pragma once

typedef long long i64;
typedef unsigned int u32;

struct bf16 { unsigned short bits; };
struct f16 { unsigned short bits; };

#define DEVICE __device__ __forceinline__

// N adjacent elements, held in 32-bit words. Elements go in and out two at a time, as float32.
template <typename T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  u32 word[sizeof(T) * N / 4];
};

template <int N>
DEVICE float2 get_pair(const Pack<float, N>& pack, int pair) {
  return make_float2(__uint_as_float(pack.word[2 * pair]), __uint_as_float(pack.word[2 * pair + 1]));
}

template <int N>
DEVICE float2 get_pair(const Pack<bf16, N>& pack, int pair) {
  return make_float2(__uint_as_float(pack.word[pair] << 16), __uint_as_float(pack.word[pair] & 0xffff0000u));
}

template <int N>
DEVICE float2 get_pair(const Pack<f16, N>& pack, int pair) {
  float2 v;
  asm("{.reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h;}"
      : "=f"(v.x), "=f"(v.y)
      : "r"(pack.word[pair]));
  return v;
}

template <int N>
DEVICE void set_pair(Pack<float, N>& pack, int pair, float x, float y) {
  pack.word[2 * pair] = __float_as_uint(x);
  pack.word[2 * pair + 1] = __float_as_uint(y);
}

template <int N>
DEVICE void set_pair(Pack<bf16, N>& pack, int pair, float x, float y) {
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pack.word[pair]) : "f"(x), "f"(y));
}

template <int N>
DEVICE void set_pair(Pack<f16, N>& pack, int pair, float x, float y) {
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pack.word[pair]) : "f"(x), "f"(y));
}

// Programmatic dependent launch (sm_90), for a kernel that is launched with overlap=True and the one before it.
DEVICE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }
DEVICE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
