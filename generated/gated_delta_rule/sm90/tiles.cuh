// Tiles of 64 x 64 elements for the delta rule: products, transposes, and copies. T is the type of the elements.
#pragma once
#include "arithmetic.cuh"
#include "fragment.cuh"

typedef Tile<64, 64> Square;

DEVICE float2 operator+(float2 a, float2 b) { return make_float2(a.x + b.x, a.y + b.y); }
DEVICE float2 operator-(float2 a, float2 b) { return make_float2(a.x - b.x, a.y - b.y); }
DEVICE float2 operator*(float2 a, float2 b) { return make_float2(a.x * b.x, a.y * b.y); }
DEVICE float2 twice(float x) { return make_float2(x, x); }
DEVICE float2 fast_exp2(float2 x) { return make_float2(fast_exp2(x.x), fast_exp2(x.y)); }
DEVICE float2 unpacked(u32 word) { return get_pair(Pack<T, 2>{word}, 0); }

// By other instructions, or the assembler would keep the floats of an earlier `unpacked` and spill them.
DEVICE float2 unpacked_again(u32 word) {
  if (!IS_BF16<T>) return unpacked(word);
  u32 low, high;
  asm("prmt.b32 %0, %1, 0, 0x1044;" : "=r"(low) : "r"(word));
  asm("prmt.b32 %0, %1, 0, 0x3244;" : "=r"(high) : "r"(word));
  return make_float2(__uint_as_float(low), __uint_as_float(high));
}

template <typename Half = T>
DEVICE u32 packed(float2 pair) {
  return rounded<Half>(pair.x, pair.y);
}

DEVICE void put(float* to, float x) { *to = x; }

template <typename Half>
DEVICE void put(Half* to, float x) {
  to->bits = rounded<Half>(x, x);
}

// A fragment goes by pairs of adjacent columns, which are words once they are rounded.
DEVICE int row_of(int word) { return fragment_row() + word % 2 * 8; }
DEVICE int column_of(int word) { return fragment_column() + word / 2 * 8; }
DEVICE u32 row_xor_column(int word) { return (fragment_row() ^ fragment_column()) ^ (word % 2 ^ word / 2) * 8; }
DEVICE float2 pair_of(const float* values, int word) { return make_float2(values[2 * word], values[2 * word + 1]); }
DEVICE void scale_pair(float* values, int word, float2 by) { values[2 * word] *= by.x, values[2 * word + 1] *= by.y; }

// The entries of a vector for a pair's columns.
DEVICE float2 for_columns(const float* vector, int word) {
  return *reinterpret_cast<const float2*>(vector + column_of(word));
}

// Rounds a pair, with zeros where it is less than `gap` below the diagonal.
template <typename Half = T>
DEVICE u32 lower_part(float2 pair, int word, int gap) {
  const int below = row_of(word) - gap - column_of(word);
  return rounded<Half>(below >= 0 ? pair.x : 0.0f, below > 0 ? pair.y : 0.0f);
}

// A barrier of one warpgroup, or of the first two.
DEVICE void sync_group() { asm volatile("bar.sync %0, 128;" ::"r"(2 + threadIdx.x / 128) : "memory"); }
DEVICE void sync_two_groups() { asm volatile("bar.sync 1, 256;" ::: "memory"); }

// N adjacent elements of a row, which lie within 16 bytes.
template <int N>
DEVICE Pack<T, N>& piece(Square& tile, int row, int column) {
  return *reinterpret_cast<Pack<T, N>*>(tile.panel[0] + row * 128 + (column * 2 ^ row % 8 * 16));
}

// A warpgroup clears the rows from `first` on.
DEVICE void clear_rows(Square& tile, int first) {
#pragma unroll 1
  for (int at = 8 * first + threadIdx.x % 128; at < 8 * 64; at += 128) piece<8>(tile, at / 8, at % 8 * 8) = {};
  __syncwarp();
}

// With a predicate, since a branch would keep later loads from starting before the store.
template <typename Element, int N>
DEVICE void store_if(bool wanted, void* to, Pack<Element, N> x) {
  if constexpr (sizeof(x) == 8) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %3, 0; @p st.global.v2.b32 [%0], {%1, %2};}" ::"l"(to), "r"(x.word[0]),
                 "r"(x.word[1]), "r"(int(wanted)));
  } else {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.v4.b32 [%0], {%1, %2, %3, %4};}" ::"l"(to),
                 "r"(x.word[0]), "r"(x.word[1]), "r"(x.word[2]), "r"(x.word[3]), "r"(int(wanted)));
  }
}

// A warpgroup copies a corner of the tile to global memory.
template <typename Half>
DEVICE void copy_out(Half* to, u32 stride, Square& tile, int rows = 64, int columns = 64) {
  const int first = threadIdx.x % 128 / 8, column = threadIdx.x % 8 * 8;
  Pack<T, 8> pieces[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) pieces[i] = piece<8>(tile, first + 16 * i, column);
#pragma unroll
  for (int i = 0; i < 4; ++i)
    store_if(first + 16 * i < rows && column < columns, to + ((first + 16 * i) * stride + column), pieces[i]);
}

// A warp moves a block of 16 x 16 as four words. FLIP transposes each of its quarters. ACROSS takes the quarter to
// the right of the first before the one below it, so with both the whole block is transposed.
template <bool ACROSS>
DEVICE u32 block_address(const Square& tile, int block_row, int block_column) {
  const u32 lane = threadIdx.x % 32;
  const u32 down = ACROSS ? lane / 16 : lane / 8 % 2, right = ACROSS ? lane / 8 % 2 : lane / 16;
  const u32 row = 16 * block_row + 8 * down + lane % 8;
  return shared_address(&tile) + row * 128 + ((right ^ lane % 8) * 16 ^ block_column * 32);
}

template <bool FLIP, bool ACROSS = false>
DEVICE void load_block(u32* to, const Square& tile, int block_row, int block_column) {
#define LOAD_AS(FORM) \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" FORM ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) \
               : "r"(block_address<ACROSS>(tile, block_row, block_column)) \
               : "memory")
  if constexpr (FLIP) LOAD_AS(".trans");
  else LOAD_AS("");
#undef LOAD_AS
}

DEVICE int warp_in_group() { return threadIdx.x / 32 % 4; }

// A warpgroup's fragment of the tile's transpose.
DEVICE void load_transposed(u32 (&words)[16], const Square& tile) {
#pragma unroll
  for (int i = 0; i < 4; ++i) load_block<true, true>(words + 4 * i, tile, i, warp_in_group());
}

DEVICE void store_transposed(Square& tile, const u32 (&words)[16]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     block_address<true>(tile, i, warp_in_group())),
                 "r"(words[4 * i]), "r"(words[4 * i + 1]), "r"(words[4 * i + 2]), "r"(words[4 * i + 3])
                 : "memory");
  }
}

// d[16, 8] += a[16, 16] b[16, 8], within a warp. The quarters of b are transposed.
template <typename Half>
DEVICE void warp_product(float (&d)[4], const u32* a, u32 b_upper, u32 b_lower) {
#define MULTIPLY_AS(TYPE) \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_upper), "r"(b_lower))
  if constexpr (IS_BF16<Half>) MULTIPLY_AS("bf16");
  else MULTIPLY_AS("f16");
#undef MULTIPLY_AS
}

template <int FLIP>
DEVICE i64 slice(const Operand<Square::PANEL_BYTES>& operand, int k) {
  return FLIP ? operand.at(k, 0) : operand.at(0, k);
}

// d (+)= a b, between begin_product() and end_product(). FLIP marks a tile whose rows run along the sum.
template <int FLIP_A, int FLIP_B>
DEVICE void product(float (&d)[32], const Square& a, const Square& b, bool add) {
  const Operand left(a.panel[0]);
  const Operand right(b.panel[0]);
#pragma unroll
  for (int k = 0; k < 64; k += 16)
    wgmma<T, FLIP_A, FLIP_B>(d, slice<FLIP_A>(left, k), slice<FLIP_B>(right, k), add || k);
}

// Here b's rows may go on in the next square.
template <int FLIP_B, typename Half = T, int VALUES, int WORDS>
DEVICE void product(float (&d)[VALUES], const u32 (&a)[WORDS], const Square& b, bool add) {
  const Operand right(b.panel[0]);
#pragma unroll
  for (int k = 0; k < 4 * WORDS; k += 16) wgmma<Half, FLIP_B>(d, a + k / 4, slice<FLIP_B>(right, k), add || k);
}
