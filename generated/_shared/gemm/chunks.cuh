// How epilogues read and write memory, mostly in chunks of 8 adjacent elements.
//
// Nothing here branches, since the compiler would then no longer take the warp to be in step.
#pragma once
#include "fragment.cuh"

// One instruction, where signed arithmetic would take five. A row has under 4 GiB.
template <typename T>
DEVICE T* in_row(T* first, u32 row, u32 stride) {
  return (T*)((const char*)first + (unsigned long long)row * u32(stride * sizeof(T)));
}

// Loads and stores stay in the order in which they are written. ptxas would move a read-only load down to its use.
template <typename T>
DEVICE void load_if(bool wanted, const T* from, Pack<T, 8>& chunk) {
  asm volatile("{.reg .pred p; setp.ne.s32 p, %5, 0; @p ld.global.v4.b32 {%0, %1, %2, %3}, [%4];}"
               : "+r"(chunk.word[0]), "+r"(chunk.word[1]), "+r"(chunk.word[2]), "+r"(chunk.word[3])
               : "l"(from), "r"(int(wanted)));
}

template <typename T>
DEVICE void store_if(bool wanted, T* to, const Pack<T, 8>& chunk) {
  asm volatile("{.reg .pred p; setp.ne.s32 p, %5, 0; @p st.global.v4.b32 [%0], {%1, %2, %3, %4};}" ::"l"(to),
               "r"(chunk.word[0]), "r"(chunk.word[1]), "r"(chunk.word[2]), "r"(chunk.word[3]), "r"(int(wanted)));
}

DEVICE void store_if(bool wanted, float* to, float value) {
  asm volatile("{.reg .pred p; setp.ne.s32 p, %2, 0; @p st.global.b32 [%0], %1;}" ::"l"(to),
               "r"(__float_as_uint(value)), "r"(int(wanted)));
}

// Adds a vector of an even width to both rows, in the COUNT values from FIRST on, which start at this column.
template <int FIRST, int COUNT, typename T, int N>
DEVICE void add_vector(float (&values)[N], const T* vector, int column, int width) {
#pragma unroll
  for (int i = 0; i < COUNT; i += 4) {
    const T* pair = vector + min(column + 2 * i + fragment_column(), width - 2);
    const float2 term = get_pair(*reinterpret_cast<const Pack<T, 2>*>(pair), 0);
    float* four = values + FIRST + i;
    four[0] += term.x, four[1] += term.y, four[2] += term.x, four[3] += term.y;
  }
}
