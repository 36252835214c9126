// CUDA's built-in variables and functions.
#pragma once
#include "machine.h"

#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __cluster_dims__(...)
#define shared_bytes (::self->block->shared)

struct Index {
  u32 x;
};
#define threadIdx (::Index{::self->index})
#define blockIdx (::Index{::self->block->index})
#define gridDim (::Index{::launch.blocks})

struct float2 {
  float x, y;
};
struct float4 {
  float x, y, z, w;
};
struct int2 {
  int x, y;
};
struct int4 {
  int x, y, z, w;
};
struct uint4 {
  u32 x, y, z, w;
};
inline float2 make_float2(float x, float y) { return {x, y}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
inline int2 make_int2(int x, int y) { return {x, y}; }
inline uint4 make_uint4(u32 x, u32 y, u32 z, u32 w) { return {x, y, z, w}; }

extern "C" float fabsf(float), fmaxf(float, float), fminf(float, float), copysignf(float, float),
    fmaf(float, float, float), erff(float), exp2f(float), log2f(float), sqrtf(float);
inline auto min(auto a, auto b) { return a < b ? a : b; }
inline auto max(auto a, auto b) { return a > b ? a : b; }
inline float __fdividef(float a, float b) { return a / b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __frcp_rn(float x) { return 1.0f / x; }
inline float rsqrtf(float x) { return 1.0f / sqrtf(x); }
inline float __log2f(float x) { return log2f(x); }
inline u32 __float_as_uint(float x) { return __builtin_bit_cast(u32, x); }
inline float __uint_as_float(u32 x) { return __builtin_bit_cast(float, x); }
inline u32 __byte_perm(u32 a, u32 b, u32 picks) {
  u32 word = 0;
  for (int i = 0; i < 4; ++i) word |= ((u64(b) << 32 | a) >> (picks >> 4 * i & 7) * 8 & 0xff) << 8 * i;
  return word;
}
inline float __int_as_float(u32 x) { return __uint_as_float(x); }

template <typename T>
T __ldg(const T* from) {
  return *(T*)in_global(u64(from), sizeof(T));
}

template <typename T>
T atomicAdd(T* to, std::type_identity_t<T> value) {
  return std::exchange(*to, __ldg(to) + value);
}

extern "C" void __assertfail(const char* message, const char*, unsigned, const char*, size_t) { fail(message); }

inline u64 __cvta_generic_to_shared(const void* pointer) { return (const char*)pointer - shared_bytes; }

inline void __syncthreads() { meet(self->block->named[0], launch.threads); }
inline void __syncwarp() { share(0); }

template <typename T>
T __shfl_sync(u32, T value, u32 lane) {
  return __builtin_bit_cast(T, share(__builtin_bit_cast(u32, value))[lane]);
}

template <typename T>
T __shfl_xor_sync(u32 mask, T value, u32 bits) {
  return __shfl_sync(mask, value, self->index % 32 ^ bits);
}

template <typename T>
T __shfl_up_sync(u32 mask, T value, u32 distance) {
  const u32 lane = self->index % 32;
  return __shfl_sync(mask, value, lane < distance ? lane : lane - distance);
}

template <typename T>
T __reduce_max_sync(u32, T value) {
  const u32* values = share(value);
  for (int lane = 0; lane < 32; ++lane) value = max(value, T(values[lane]));
  return value;
}

inline int __reduce_add_sync(u32, int value) {
  const u32* values = share(value);
  int sum = 0;
  for (int lane = 0; lane < 32; ++lane) sum += values[lane];
  return sum;
}

inline auto __reduce_min_sync(u32 mask, auto value) { return ~__reduce_max_sync(mask, ~value); }
inline u32 __reduce_or_sync(u32, u32 value) {
  const u32* values = share(value);
  for (int lane = 0; lane < 32; ++lane) value |= values[lane];
  return value;
}

inline u32 __ballot_sync(u32 mask, bool value) { return __reduce_or_sync(mask, u32(value) << self->index % 32); }
inline int __popc(u32 word) { return __builtin_popcount(word); }
inline int __ffs(u32 word) { return __builtin_ffs(word); }
inline int __any_sync(u32 mask, bool value) { return __reduce_max_sync(mask, int(value)); }
