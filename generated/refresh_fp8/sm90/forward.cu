// Quantises the tiles of a weight whose fingerprints have changed. A block takes a tile, and a thread a patch of it.
#include "_shared/fp8/weights.cu"

typedef unsigned long long u64;
using Fingerprint = Pack<u32, 4>;

// Output number `place` of SplitMix64.
DEVICE u64 mixed(u64 seed, int place) {
  u64 z = seed + (place + 1) * 0x9e3779b97f4a7c15ull;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9ull;
  z = (z ^ z >> 27) * 0x94d049bb133111ebull;
  return z ^ z >> 31;
}

// The patch's terms of the sums. NH's keys fold into constants, and both halves take each pair while it is unpacked.
DEVICE Fingerprint hashed(const Patch<SOURCE>& patch) {
  u64 sums[2] = {};
#pragma unroll
  for (int i = 0; i < 64; i += 2) {
    const float2 pair = get_pair(patch[i / 8], i % 8 / 2);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const u32 left = __float_as_uint(pair.x) + u32(mixed(0, 2 * i + half));
      const u32 right = __float_as_uint(pair.y) + u32(mixed(0, 2 * (i + 1) + half));
      sums[half] += u64(left) * right;
    }
  }
  const int place = patch_row() / 8 * 16 + patch_column() / 8;
  const u64 first = mixed(sums[0], 2 * place), second = mixed(sums[1], 2 * place + 1);
  return {u32(first), u32(first >> 32), u32(second), u32(second >> 32)};
}

// The tile's, in every thread. It has one barrier.
DEVICE Fingerprint fingerprint_of(const Patch<SOURCE>& patch) {
  Fingerprint* of_warp = reinterpret_cast<Fingerprint*>(shared_bytes + 32);  // after what `quantise` uses
  Fingerprint sums = hashed(patch);
#pragma unroll
  for (u32& word : sums.word) word = __reduce_add_sync(~0u, word);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = sums;
  __syncthreads();
  Fingerprint total = {};
#pragma unroll
  for (int warp = 0; warp < 8; ++warp)
#pragma unroll
    for (int i = 0; i < 4; ++i) total.word[i] += of_warp[warp].word[i];
  total.word[0] |= 1;
  return total;
}

// `weight` is [G, height, width]. `data` has that shape and `transposed` the other. All but the weight are contiguous.
extern "C" __global__ void __launch_bounds__(256, 8 / sizeof(SOURCE))
    refresh_fp8(const SOURCE* weight, i64 group_stride, i64 row_stride, int height, int width, e4m3* data,
                e4m3* transposed, float* scale, Fingerprint* fingerprints) {
  enter_kernel(false);
  const u32 high = tiles_in(height, 128), wide = tiles_in(width, 128);
  const int group = blockIdx.x / (high * wide);
  const int row = blockIdx.x / wide % high * 128 + patch_row(), column = blockIdx.x % wide * 128 + patch_column();
  const bool inside = row < height && column < width;
  const Fingerprint stored = fingerprints[blockIdx.x];  // all have read it at the barrier, before thread 0 writes it
  Patch<SOURCE> given;
#pragma unroll
  for (int r = 0; r < 8; ++r)
    given[r] = load_chunk(inside, weight + group * group_stride + (row + r) * row_stride + column);
  const Fingerprint found = fingerprint_of(given);
  bool changed = false;
#pragma unroll
  for (int i = 0; i < 4; ++i) changed |= found.word[i] != stored.word[i];
  if (!changed) return;

  // Or the compiler would keep the floats that it has unpacked for the hash, in twice the registers.
#pragma unroll
  for (int r = 0; r < 8; ++r)
#pragma unroll
    for (u32& word : given[r].word) asm volatile("" : "+r"(word));
  Patch<e4m3> values;
  quantise(values, given, scale + blockIdx.x);
  if (threadIdx.x == 0) fingerprints[blockIdx.x] = found;
  if (!inside) return;
#pragma unroll
  for (int r = 0; r < 8; ++r) store_chunk(data + (i64(group) * height + row + r) * width + column, values[r]);
#pragma unroll
  for (int c = 0; c < 8; ++c)
    store_chunk(transposed + (i64(group) * width + column + c) * height + row, column_of(values, c));
}
