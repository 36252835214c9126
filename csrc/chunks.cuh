// A product's result in chunks of 8 adjacent elements, which is how epilogues read and write memory.
//
// Chunk g of a thread's row starts at the column 32 g + chunk_column(). The whole warp must call each function. None
// branches, since the compiler would then no longer take the warp to be in step.
#pragma once
#include "fragment.cuh"

DEVICE int chunk_column() { return threadIdx.x % 4 * 8; }

// Each of a row's four lanes has a word of four chunks, and gets one chunk.
template <typename T>
DEVICE Pack<T, 8> traded(Pack<T, 8> chunk) {
  swap_across(chunk.word[0], chunk.word[1], 1), swap_across(chunk.word[2], chunk.word[3], 1);
  swap_across(chunk.word[0], chunk.word[2], 2), swap_across(chunk.word[1], chunk.word[3], 2);
  return chunk;
}

// Of this thread's row h, rounded.
template <typename T, int N>
DEVICE Pack<T, 8> chunk_of(const float (&values)[N], int h, int g) {
  Pack<T, 8> chunk;
#pragma unroll
  for (int j = 0; j < 4; ++j) set_pair(chunk, j, values[16 * g + 4 * j + 2 * h], values[16 * g + 4 * j + 2 * h + 1]);
  return traded(chunk);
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

template <typename T>
DEVICE void store_if(bool wanted, T* to, const Pack<T, 4>& half) {
  asm volatile("{.reg .pred p; setp.ne.s32 p, %3, 0; @p st.global.v2.b32 [%0], {%1, %2};}" ::"l"(to), "r"(half.word[0]),
               "r"(half.word[1]), "r"(int(wanted)));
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
