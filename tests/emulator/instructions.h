// The PTX instructions of the tensor-core kernels, each under its own name. What runs in the background may end late,
// and its target holds NaN until then.
#pragma once
#include "intrinsics.h"

namespace ptx {
inline u32 _;  // the sink

inline float widen(unsigned short bits, bool bfloat) {
  static float halves[1 << 16];
  if (bfloat) return __uint_as_float(u32(bits) << 16);
  return halves[bits] ? halves[bits] : halves[bits] = __builtin_bit_cast(_Float16, bits);
}
inline u32 to_f16(float x) { return __builtin_bit_cast(unsigned short, _Float16(x)); }
inline u32 to_bf16(float x) {
  return x != x ? 0x7fff : (__float_as_uint(x) + 0x7fff + (__float_as_uint(x) >> 16 & 1)) >> 16;
}

// Moved into float32's bits, e4m3 is 2^120 times too small, subnormal values too.
inline float from_e4m3(unsigned char bits) {
  static float values[256];
  if (values[bits]) return values[bits];
  const float size = bits % 128 == 127 ? __builtin_nanf("") : __uint_as_float(bits % 128 << 20) * 0x1p120f;
  return values[bits] = bits < 128 ? size : -size;
}
inline u32 to_e4m3(float x) {
  const float size = fminf(fabsf(x), 448.0f);
  const u32 bits = __float_as_uint(size), subnormal = __float_as_uint(size + 0x1p14f) & 0xf;
  const u32 normal = (bits + 0x7ffff + (bits >> 20 & 1) >> 20) - (120 << 3);
  return x != x ? 0x7f : __float_as_uint(x) >> 31 << 7 | (size < 0x1p-6f ? subnormal : normal);
}

// Registers
inline void setp_ne_b32(bool& p, u32 a, u32 b) { p = a != b; }
inline void setp_ne_s32(bool& p, int a, int b) { p = a != b; }
inline void setp_lt_s32(bool& p, int a, int b) { p = a < b; }
inline void setp_lt_u32(bool& p, u32 a, u32 b) { p = a < b; }
inline void and_pred(bool& p, bool a, bool b) { p = a && b; }
inline void selp_u32(u32& to, u32 a, u32 b, bool p) { to = p ? a : b; }
inline void mov_b32(u32& to, u32 word) { to = word; }
inline void mov_b32(unsigned short& low, unsigned short& high, u32 word) { low = word, high = word >> 16; }
inline void mov_b32(u32& to, unsigned short low, unsigned short high) { to = u32(high) << 16 | low; }
inline void prmt_b32(u32& to, u32 a, u32 b, u32 picks) { to = __byte_perm(a, b, picks); }
inline void max_u16x2(u32& to, u32 a, u32 b) { to = max(a >> 16, b >> 16) << 16 | max(a & 0xffff, b & 0xffff); }
inline void cvt_rn_satfinite_e4m3x2_f32(unsigned short& to, float high, float low) {
  to = to_e4m3(high) << 8 | to_e4m3(low);
}
inline void cvt_rn_f16x2_e4m3x2(u32& to, u32 pair) { to = to_f16(from_e4m3(pair >> 8)) << 16 | to_f16(from_e4m3(pair)); }
inline void cvt_f32_f16(float& to, unsigned short bits) { to = widen(bits, false); }
inline void cvt_rn_f16x2_f32(u32& to, float high, float low) { to = to_f16(high) << 16 | to_f16(low); }
inline void cvt_rn_bf16x2_f32(u32& to, float high, float low) { to = to_bf16(high) << 16 | to_bf16(low); }
inline void ex2_approx_ftz_f32(float& to, float x) { to = exp2f(x); }
inline void lg2_approx_ftz_f32(float& to, float x) { to = log2f(x); }
inline void rcp_approx_ftz_f32(float& to, float x) { to = 1.0f / x; }
inline void elect_sync(u32&, bool& p, u32) { __syncwarp(), p = self->index % 32 == 0; }

inline void movmatrix_sync_aligned_m8n8_trans_b16(u32& to, u32 word) {
  const u32 *words = share(word), row = self->index % 32 / 4, column = self->index % 4 * 2;
  auto at = [&](u32 row, u32 column) { return words[4 * row + column / 2] >> column % 2 * 16 & 0xffff; };
  to = at(column, row) | at(column + 1, row) << 16;
}

// Memory
inline void ld_global_v4_b32(u32& a, u32& b, u32& c, u32& d, u64 from) {
  const u32* words = (u32*)in_global(from, 16);
  a = words[0], b = words[1], c = words[2], d = words[3];
}
inline void createpolicy_fractional_L2_evict_first_b64(i64& policy, double share = 1) { policy = 0; }
inline void ld_global_L2_cache_hint_v4_b32(u32& a, u32& b, u32& c, u32& d, u64 from, u64) {
  ld_global_v4_b32(a, b, c, d, from);
}
inline void store_words(u64 to, auto... words) {
  const u32 all[] = {words...};
  memcpy(in_global(to, sizeof(all)), all, sizeof(all));
}
inline void st_global_v4_b32(u64 to, u32 a, u32 b, u32 c, u32 d) { store_words(to, a, b, c, d); }
inline void st_global_v2_b32(u64 to, u32 a, u32 b) { store_words(to, a, b); }
inline void st_global_b32(u64 to, u32 a) { store_words(to, a); }
inline void st_global_f32(u64 to, float a) { store_words(to, __float_as_uint(a)); }
inline void ld_acquire_gpu_global_s32(int& to, u64 from) { pause_thread(), to = __ldg((int*)from); }
inline void red_release_gpu_global_max_s32(u64 to, int value) { *(int*)to = max(__ldg((int*)to), value); }
inline void atom_relaxed_gpu_global_inc_u32(auto& before, u64 to, u32) { before = (*(u32*)in_global(to, 4))++; }
inline void prefetch_global_L1(u64 from) { in_global(from, 1); }
inline void prefetch_global_L2(u64 from) { in_global(from, 1); }

inline void ld_shared_b32(u32& to, u32 from) { to = *(u32*)in_shared(from); }
inline void stmatrix_sync_aligned_m8n8_x4_shared_b16(u32 row, u32 a, u32 b, u32 c, u32 d) {
  const u32 *rows = share(row), words[] = {a, b, c, d}, lane = self->index % 32;
  for (int i = 0; i < 4; ++i) *(u32*)in_shared(rows[8 * i + lane / 4] + lane % 4 * 4) = words[i];
  __syncwarp();
}
inline void stmatrix_sync_aligned_m8n8_x4_trans_shared_b16(u32 row, u32 a, u32 b, u32 c, u32 d) {
  const u32 *rows = share(row), words[] = {a, b, c, d}, lane = self->index % 32;
  for (int i = 0; i < 8; ++i)
    *(unsigned short*)in_shared(rows[i / 2 * 8 + lane % 4 * 2 + i % 2] + lane / 4 * 2, 2) = words[i / 2] >> i % 2 * 16;
  __syncwarp();
}
inline void ldmatrix_sync_aligned_m8n8_x4_shared_b16(u32& a, u32& b, u32& c, u32& d, u32 row) {
  const u32 *rows = share(row), lane = self->index % 32;
  u32* words[] = {&a, &b, &c, &d};
  for (int i = 0; i < 4; ++i) *words[i] = *(u32*)in_shared(rows[8 * i + lane / 4] + lane % 4 * 4);
  __syncwarp();
}
inline void ldmatrix_sync_aligned_m8n8_x4_trans_shared_b16(u32& a, u32& b, u32& c, u32& d, u32 row) {
  const u32 *rows = share(row), lane = self->index % 32;
  auto at = [&](u32 line) { return u32(*(unsigned short*)in_shared(rows[line + lane % 4 * 2] + lane / 4 * 2, 2)); };
  u32* words[] = {&a, &b, &c, &d};
  for (int i = 0; i < 4; ++i) *words[i] = at(8 * i) | at(8 * i + 1) << 16;
  __syncwarp();
}

// Barriers
struct Barrier {
  i64 bytes : 24, pending : 16, count : 16, phase : 8;

  void add(int arrivals, int more) {
    if (++progress, bytes += more, (pending -= arrivals) < 0) fail("a barrier gets too many arrivals");
    if (!pending && !bytes) pending = count, phase ^= 1;
  }
};
inline Barrier& barrier_at(u32 address, Block* block = nullptr) { return *(Barrier*)in_shared(address, 8, block); }
inline void mbarrier_init_shared_cta_b64(u32 at, u32 count) { barrier_at(at) = {0, count, count, 0}; }
inline void mbarrier_arrive_shared_cta_b64(u32, u32 at) { barrier_at(at).add(1, 0); }
inline void mbarrier_arrive_shared_cluster_b64(u32, u32 at) { barrier_at(at).add(1, 0); }
inline void mbarrier_arrive_expect_tx_shared_cta_b64(u32, u32 at, u32 bytes) { barrier_at(at).add(1, bytes); }
inline void mbarrier_try_wait_parity_shared_cta_b64(bool& done, u32 at, u32 parity) {
  wait_until([&] { return done = barrier_at(at).phase != parity; });
}
inline void mapa_shared_cluster_u32(u32& to, u32 address, u32 rank) { to = (rank + 1) << 24 | address; }
inline void bar_sync(u32 name, u32 count) { meet(self->block->named[name], count); }
inline void bar_arrive(u32 name, u32 count) { arrive_at(self->block->named[name], count); }
inline void barrier_cluster_arrive() {
  self->cluster_phase = arrive_at(self->block->cluster->of_cluster, launch.cluster * launch.threads);
}
inline void barrier_cluster_arrive_relaxed() { barrier_cluster_arrive(); }
inline void barrier_cluster_wait() {
  wait_until([] { return self->block->cluster->of_cluster.phase != self->cluster_phase; });
}

// Copies
inline void copy(const Job& job) { memcpy(memset((char*)job.arg[0], 0, job.arg[2]), (char*)job.arg[1], job.arg[3]); }
inline u64 awaited(u32 to, u32 bytes, Block* block = nullptr) {
  return u64(memset(in_shared(to, bytes, block), 0xff, bytes));
}

inline void cp_async_cg_shared_global(u32 to, u64 from, u32 bytes, u32 read = 16) {
  self->copies.add({copy, {awaited(to, bytes), u64(in_global(from, bytes)), bytes, read}});
}
inline void cp_async_ca_shared_global(u32 to, u64 from, u32 bytes) {
  cp_async_cg_shared_global(to, from, bytes, bytes);
}
inline void cp_async_cg_shared_global_L2_cache_hint(u32 to, u64 from, u32 bytes, u32 read, u64) {
  cp_async_cg_shared_global(to, from, bytes, read);
}
#define cp_async_cg_shared_global_L2_256B cp_async_cg_shared_global
inline void cp_async_commit_group() { ++self->copies.group; }
inline void cp_async_wait_group(u32 pending) { self->copies.drain(pending); }
inline void cp_async_mbarrier_arrive_noinc_shared_cta_b64(u32 done) {
  auto run = [](const Job& job) {
    Jobs& copies = *(Jobs*)job.arg[0];
    copies.drain(copies.group - job.arg[1]), ((Barrier*)job.arg[2])->add(1, 0);
  };
  loads.add({run, {u64(&self->copies), u64(++self->copies.group), u64(&barrier_at(done))}});
}

// The blocks of a multicast's mask, or with no mask this one.
inline void for_each_receiver(u32 blocks, auto visit) {
  for (u32 rank = 0; rank < launch.cluster; ++rank) {
    Block* block = self->block->cluster + rank;
    if (blocks ? blocks >> rank & 1 : block == self->block) visit(block);
  }
}

#define RUN(...) cp_async_bulk_shared_cluster_global_mbarrier_complete_tx_bytes##__VA_ARGS__
inline void RUN()(u32 to, u64 from, u32 bytes, u32 done, u32 blocks = 0) {
  auto run = [](const Job& job) { copy(job), ((Barrier*)job.arg[4])->add(0, -int(job.arg[2])); };
  const u64 source = u64(in_global(from, bytes));
  for_each_receiver(blocks, [&](Block* block) {
    loads.add({run, {awaited(to, bytes, block), source, bytes, bytes, u64(&barrier_at(done, block))}});
  });
}
inline void RUN(_multicast_cluster)(auto... all) { RUN()(all...); }
#undef RUN

inline void st_async_shared_cluster_mbarrier_complete_tx_bytes_b32(u32 to, u32 word, u32 done) {
  auto run = [](const Job& job) { *(u32*)job.arg[0] = job.arg[1], ((Barrier*)job.arg[2])->add(0, -4); };
  loads.add({run, {awaited(to, 4), word, u64(&barrier_at(done))}});
}

inline void cp_async_bulk_global_shared_cta_bulk_group(u64 to, u32 from, u32 bytes) {
  self->stores.add({copy, {u64(in_global(to, bytes)), u64(in_shared(from, bytes)), bytes, bytes}});
}
inline void cp_reduce_async_bulk_global_shared_cta_bulk_group_add_f32(u64 to, u32 from, u32 bytes) {
  auto run = [](const Job& job) {
    for (u64 i = 0; i < job.arg[2] / 4; ++i) ((float*)job.arg[0])[i] += ((float*)job.arg[1])[i];
  };
  self->stores.add({run, {u64(in_global(to, bytes)), u64(in_shared(from, bytes)), bytes}});
}
inline void cp_async_bulk_commit_group() { ++self->stores.group; }
inline void cp_async_bulk_wait_group(u32 pending) { self->stores.drain(pending); }
inline void cp_async_bulk_wait_group_read(u32 pending) { self->stores.drain(pending); }

inline u64 swizzled(u64 address) { return address ^ (address >> 3 & 0x70); }

// The innermost axis comes first. Elements of one or two bytes come in swizzled lines of 128 bytes.
struct Map {
  char* first;
  i64 itemsize, size[4], stride[4], box[4];

  i64 bytes() const { return itemsize * box[0] * box[1] * box[2] * box[3]; }
};

// The arguments are the shared address, the map, anything, and the box's corner. An element outside the map is null.
inline void visit_box(const Job& job, auto visit) {
  const Map& map = *(Map*)job.arg[1];
  for (i64 byte = 0; byte < map.bytes(); byte += map.itemsize) {
    i64 rest = byte / map.itemsize, offset = 0, inside = 1;
    for (int axis = 0; axis < 4; rest /= map.box[axis++]) {
      const u64 at = job.arg[3 + axis] + rest % map.box[axis];
      inside &= at < u64(map.size[axis]), offset += at * map.stride[axis] * map.itemsize;
    }
    if (inside && byte % 128 == 0) in_global(u64(map.first + offset), map.itemsize);
    char* held = (char*)(map.itemsize <= 2 ? swizzled(job.arg[0] + byte) : job.arg[0] + byte);
    visit(held, inside ? map.first + offset : nullptr, map.itemsize);
  }
}

inline void cp_async_bulk_tensor_4d_global_shared_cta_bulk_group(u64 map, int x, int y, int z, int w, u32 from) {
  auto run = [](const Job& job) {
    visit_box(job, [](char* held, char* far, i64 bytes) { far&& memcpy(far, held, bytes); });
  };
  self->stores.add({run, {u64(in_shared(from, ((Map*)map)->bytes())), map, 0, u64(x), u64(y), u64(z), u64(w)}});
}
inline void cp_async_bulk_tensor_3d_global_shared_cta_bulk_group(u64 map, int x, int y, int z, u32 from) {
  cp_async_bulk_tensor_4d_global_shared_cta_bulk_group(map, x, y, z, 0, from);
}
inline void cp_async_bulk_tensor_2d_global_shared_cta_bulk_group_L2_cache_hint(u64 map, int x, int y, u32 from, u64) {
  cp_async_bulk_tensor_4d_global_shared_cta_bulk_group(map, x, y, 0, 0, from);
}

inline void load_box(u32 to, u64 map, int x, int y, int z, int w, u32 done, u32 blocks = 0) {
  auto run = [](const Job& job) {
    visit_box(job, [](char* held, char* far, i64 bytes) { far ? memcpy(held, far, bytes) : memset(held, 0, bytes); });
    ((Barrier*)job.arg[2])->add(0, -((Map*)job.arg[1])->bytes());
  };
  if (x * ((Map*)map)->itemsize % 16 || to % 128) fail("a box is misaligned");
  for_each_receiver(blocks, [&](Block* block) {
    const u64 target = awaited(to, ((Map*)map)->bytes(), block);
    loads.add({run, {target, map, u64(&barrier_at(done, block)), u64(x), u64(y), u64(z), u64(w)}});
  });
}
#define BOX(axes, ...) cp_async_bulk_tensor_##axes##_shared_cluster_global_mbarrier_complete_tx_bytes##__VA_ARGS__
inline void BOX(2d)(u32 to, u64 map, int x, int y, auto... rest) { load_box(to, map, x, y, 0, 0, rest...); }
inline void BOX(3d)(u32 to, u64 map, int x, int y, int z, auto... rest) { load_box(to, map, x, y, z, 0, rest...); }
inline void BOX(4d)(auto... all) { load_box(all...); }
inline void BOX(3d, _L2_cache_hint)(u32 to, u64 map, int x, int y, int z, u32 done, u64) {
  BOX(3d)(to, map, x, y, z, done);
}
inline void BOX(2d, _multicast_cluster)(auto... all) { BOX(2d)(all...); }
inline void BOX(3d, _multicast_cluster)(auto... all) { BOX(3d)(all...); }
inline void BOX(4d, _multicast_cluster)(auto... all) { BOX(4d)(all...); }

// Products
inline void mma(bool bfloat, float& d0, float& d1, float& d2, float& d3, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1,
                float c0, float c1, float c2, float c3) {
  u32 words[6][32];
  for (int i = 0; u32 own : {a0, a1, a2, a3, b0, b1}) memcpy(words[i++], share(own), sizeof(words[0]));
  auto at = [&](u32 word, u32 row, u32 k) { return widen(words[word][4 * row + k % 8 / 2] >> k % 2 * 16, bfloat); };
  float sums[] = {c0, c1, c2, c3};
  const u32 row = self->index % 32 / 4, column = self->index % 4 * 2;
  for (u32 i = 0; i < 4; ++i)
    for (u32 k = 0; k < 16; ++k) sums[i] += at(i / 2 + k / 8 * 2, row, k) * at(4 + k / 8, column + i % 2, k);
  d0 = sums[0], d1 = sums[1], d2 = sums[2], d3 = sums[3];
}
inline void mma_sync_aligned_m16n8k16_row_col_f32_f16_f16_f32(auto&... all) { mma(false, all...); }
inline void mma_sync_aligned_m16n8k16_row_col_f32_bf16_bf16_f32(auto&... all) { mma(true, all...); }

inline void read_line(float (&to)[16], u64 descriptor, bool flipped, u32 line, bool bfloat) {
  const u32 start = (descriptor & 0x3fff) * 16, leading = (descriptor >> 16 & 0x3fff) * 16;
  const u32 stride = (descriptor >> 32 & 0x3fff) * 16;
  if (descriptor >> 62 != 1) fail("only the 128-byte swizzle is emulated");
  for (u32 k = 0; k < 16; ++k) {
    const u32 at = flipped ? line / 64 * leading + line % 64 * 2 + k / 8 * stride + k % 8 * 128
                           : line / 8 * stride + line % 8 * 128 + k * 2;
    to[k] = widen(*(unsigned short*)in_shared(swizzled(start + at), 2), bfloat);
  }
}

// The arguments are the result, its width, bfloat16, add, a, b, the two flips, and whether a is in registers.
inline void multiply(const Job& job) {
  const auto [result, width, bfloat, add, a, b, flip_a, flip_b, in_registers, x, y, z] = job.arg;
  const u32 lane = self->index % 32;
  float left[2][16], right[16];
  for (u32 h = 0; h < 2 && !in_registers; ++h)
    read_line(left[h], a, flip_a, self->index % 128 / 32 * 16 + lane / 4 + 8 * h, bfloat);
  for (u32 i = 0; i < 4 && in_registers; ++i) {
    const u32* words = share(((u32*)a)[i]) + lane / 4 * 4;
    for (u32 k = 0; k < 8; ++k) left[i % 2][i / 2 * 8 + k] = widen(words[k / 2] >> k % 2 * 16, bfloat);
  }
  for (u32 i = 0; i < width / 4; ++i) {
    read_line(right, b, flip_b, i / 2 * 8 + lane % 4 * 2 + i % 2, bfloat);
    for (u32 h = 0; h < 2; ++h) {
      float &value = ((float*)result)[i / 2 * 4 + 2 * h + i % 2], sum = add ? value : 0.0f;
      for (u32 k = 0; k < 16; ++k) sum += left[h][k] * right[k];
      value = sum;
    }
  }
}

inline void wgmma(u32 width, bool bfloat, float& first, u64 a, u64 b, bool add, int, int, u32 flip_a, u32 flip_b) {
  self->products.add({multiply, {u64(&first), width, bfloat, add, a, b, flip_a, flip_b}});
}
inline void wgmma(u32 width, bool bfloat, float& first, u32 a0, u32 a1, u32 a2, u32 a3, u64 b, bool add, int, int,
                  u32 flip) {
  auto run = [](const Job& job) {
    Job held = job;
    held.arg[4] = u64(job.arg + 9), multiply(held);
  };
  self->products.add(
      {run, {u64(&first), width, bfloat, add, 0, b, 0, flip, 1, u64(a1) << 32 | a0, u64(a3) << 32 | a2}});
}

// Both operands are K-major. The arguments are the result, its width, add, a and b.
inline void multiply_e4m3(const Job& job) {
  const auto [result, width, add, a, b, u0, u1, u2, u3, u4, u5, u6] = job.arg;
  auto read = [](float (&to)[32], u64 descriptor, u32 line) {
    const u32 start = (descriptor & 0x3fff) * 16 + line / 8 * (descriptor >> 32 & 0x3fff) * 16 + line % 8 * 128;
    for (u32 first = 0; first < 32; first += 16) {
      const char* bytes = in_shared(swizzled(start + first), 16);
      for (u32 k = 0; k < 16; ++k) to[first + k] = from_e4m3(bytes[k]);
    }
  };
  const u32 lane = self->index % 32;
  float left[2][32], right[32];
  for (u32 h = 0; h < 2; ++h) read(left[h], a, self->index % 128 / 32 * 16 + lane / 4 + 8 * h);
  for (u32 i = 0; i < width / 4; ++i) {
    read(right, b, i / 2 * 8 + lane % 4 * 2 + i % 2);
    for (u32 h = 0; h < 2; ++h) {
      float &value = ((float*)result)[i / 2 * 4 + 2 * h + i % 2], sum = add ? value : 0.0f;
      for (u32 k = 0; k < 32; ++k) sum += left[h][k] * right[k];
      value = sum;
    }
  }
}
inline void wgmma_e4m3(u32 width, float& first, u64 a, u64 b, bool add, int, int) {
  self->products.add({multiply_e4m3, {u64(&first), width, add, a, b}});
}
inline void wgmma_wait_group_sync_aligned(u32 pending) { self->products.drain(pending), __syncwarp(); }

// A product may also start at once, and so read a tile that has not come yet.
inline void wgmma_commit_group_sync_aligned() {
  ++self->products.group;
  if (__shfl_sync(~0u, roll(2), 0)) self->products.drain(0);
}
}  // namespace ptx
