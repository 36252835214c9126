// One wgmma instruction, d[64, N] (+)= a[64, 16] b[16, N], for every N that is a multiple of 16. Use wgmma.cuh.
// Inline assembly numbers its operands, and the inputs come after the N / 2 accumulators, hence the tables.
#pragma once
#include "prelude.cuh"

template <typename T> constexpr bool IS_BF16 = false;
template <> constexpr bool IS_BF16<bf16> = true;

#define NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define NAMES_32 NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_48 NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define NAMES_64 NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_80 NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define NAMES_96 NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define NAMES_112 NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define NAMES_128 NAMES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_144 NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define NAMES_160 NAMES_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define NAMES_176 NAMES_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define NAMES_192 NAMES_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define NAMES_208 NAMES_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define NAMES_224 NAMES_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define NAMES_240 NAMES_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define NAMES_256 NAMES_240 ", %120, %121, %122, %123, %124, %125, %126, %127"

#define EIGHT(i) \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), \
      "+f"(d[i + 7])
#define VALUES_16 EIGHT(0)
#define VALUES_32 VALUES_16, EIGHT(8)
#define VALUES_48 VALUES_32, EIGHT(16)
#define VALUES_64 VALUES_48, EIGHT(24)
#define VALUES_80 VALUES_64, EIGHT(32)
#define VALUES_96 VALUES_80, EIGHT(40)
#define VALUES_112 VALUES_96, EIGHT(48)
#define VALUES_128 VALUES_112, EIGHT(56)
#define VALUES_144 VALUES_128, EIGHT(64)
#define VALUES_160 VALUES_144, EIGHT(72)
#define VALUES_176 VALUES_160, EIGHT(80)
#define VALUES_192 VALUES_176, EIGHT(88)
#define VALUES_208 VALUES_192, EIGHT(96)
#define VALUES_224 VALUES_208, EIGHT(104)
#define VALUES_240 VALUES_224, EIGHT(112)
#define VALUES_256 VALUES_240, EIGHT(120)

#define ISSUE_AS(TYPE, N, ADD, REST, ...) \
  asm volatile("{.reg .pred add; setp.ne.b32 add, %" #ADD ", 0; wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE \
               "." TYPE " {" NAMES_##N "}, " REST ";}" \
               : VALUES_##N \
               : __VA_ARGS__)
#define ISSUE(...) \
  if constexpr (IS_BF16<T>) ISSUE_AS("bf16", __VA_ARGS__); \
  else ISSUE_AS("f16", __VA_ARGS__)

// `a` is a descriptor or four registers. FLIP marks an operand whose rows in shared memory run along the sum.
#define WGMMA(N, I0, I1, I2, I3, I4, I5, I6) \
  template <typename T, int FLIP_A, int FLIP_B> \
  DEVICE void wgmma(float (&d)[N / 2], i64 a, i64 b, int add) { \
    ISSUE(N, I2, "%" #I0 ", %" #I1 ", add, 1, 1, %" #I3 ", %" #I4, "l"(a), "l"(b), "r"(add), "n"(FLIP_A), \
          "n"(FLIP_B)); \
  } \
  template <typename T, int FLIP_B> \
  DEVICE void wgmma(float (&d)[N / 2], const u32* a, i64 b, int add) { \
    ISSUE(N, I5, "{%" #I0 ", %" #I1 ", %" #I2 ", %" #I3 "}, %" #I4 ", add, 1, 1, %" #I6, "r"(a[0]), "r"(a[1]), \
          "r"(a[2]), "r"(a[3]), "l"(b), "r"(add), "n"(FLIP_B)); \
  }

WGMMA(16, 8, 9, 10, 11, 12, 13, 14)
WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
WGMMA(48, 24, 25, 26, 27, 28, 29, 30)
WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
WGMMA(112, 56, 57, 58, 59, 60, 61, 62)
WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
WGMMA(144, 72, 73, 74, 75, 76, 77, 78)
WGMMA(160, 80, 81, 82, 83, 84, 85, 86)
WGMMA(176, 88, 89, 90, 91, 92, 93, 94)
WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
WGMMA(208, 104, 105, 106, 107, 108, 109, 110)
WGMMA(224, 112, 113, 114, 115, 116, 117, 118)
WGMMA(240, 120, 121, 122, 123, 124, 125, 126)
WGMMA(256, 128, 129, 130, 131, 132, 133, 134)
