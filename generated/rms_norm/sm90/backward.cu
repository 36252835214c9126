// Macros: the types INPUT and WEIGHT; WEIGHTED; NEED_INPUT; NEED_WEIGHT; WIDTH; GROUP threads per row; ROWS per step;
// STAGES in the ring.
#include "async_copy.cuh"
#include "reduce.cuh"

constexpr int N = 16 / sizeof(INPUT);
constexpr int ROW_PACKS = WIDTH / N;
constexpr int PACKS = (ROW_PACKS + GROUP - 1) / GROUP;
constexpr int THREADS = GROUP * ROWS;
using Data = Pack<INPUT, N>;

// A thread reads only what it copied itself, so the ring needs no barrier.
struct Stage {
  Data grad[PACKS][THREADS], x[PACKS][THREADS];
  float rstd[THREADS];
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) rms_norm_backward(
    const INPUT* __restrict__ grad_output, const INPUT* __restrict__ input, const Pack<WEIGHT, N>* __restrict__ weight,
    const float* __restrict__ rstd, Data* __restrict__ grad_input, float* __restrict__ shares, i64 count,
    i64 grad_stride, i64 stride, float offset) {
  extern __shared__ Stage ring[];
  __shared__ float slots[2][32];
  const int thread = threadIdx.x, lane = thread % GROUP, group = thread / GROUP;
  const i64 step = i64(gridDim.x) * ROWS;
  auto mine = [&](int p) { return ROW_PACKS % GROUP == 0 || p * GROUP + lane < ROW_PACKS; };
  auto fetch = [&](Stage& stage, i64 row) {
    if (row < count) {
#pragma unroll
      for (int p = 0; p < PACKS; ++p)
        if (mine(p)) {
          copy_16_bytes(&stage.grad[p][thread], grad_output + row * grad_stride + (p * GROUP + lane) * N);
          copy_16_bytes(&stage.x[p][thread], input + row * stride + (p * GROUP + lane) * N);
        }
      copy_4_bytes(&stage.rstd[thread], rstd + row);
    }
    commit_copies();
  };

#pragma unroll
  for (int s = 0; s < STAGES; ++s) fetch(ring[s], i64(blockIdx.x) * ROWS + group + s * step);
  let_next_kernel_start();

  float2 scale[PACKS][N / 2], share[PACKS][N / 2] = {};
#pragma unroll
  for (int p = 0; p < PACKS; ++p) {
    Pack<WEIGHT, N> w = {};
    if (WEIGHTED && mine(p)) w = weight[p * GROUP + lane];
#pragma unroll
    for (int i = 0; i < N / 2; ++i) {
      const float2 s = get_pair(w, i);
      scale[p][i] = WEIGHTED ? make_float2(s.x + offset, s.y + offset) : make_float2(1.0f, 1.0f);
    }
  }

  int s = 0, phase = 0;
  for (i64 first = i64(blockIdx.x) * ROWS; first < count; first += step) {
    const i64 row = first + group;
    const bool real = ROWS == 1 || row < count;
    wait_for_copies<STAGES - 1>();
    const float r = real ? ring[s].rstd[thread] : 0.0f;
    Data grad[PACKS] = {}, x[PACKS] = {};
    float even = 0.0f, odd = 0.0f;
#pragma unroll
    for (int p = 0; p < PACKS; ++p) {
      if (real && mine(p)) grad[p] = ring[s].grad[p][thread], x[p] = ring[s].x[p][thread];
#pragma unroll
      for (int i = 0; i < N / 2; ++i) {
        const float2 g = get_pair(grad[p], i), v = get_pair(x[p], i);
        const float2 product = make_float2(g.x * v.x, g.y * v.y);
        share[p][i].x += product.x * r, share[p][i].y += product.y * r;
        even += product.x * scale[p][i].x, odd += product.y * scale[p][i].y;
      }
    }
    fetch(ring[s], row + STAGES * step);
    s = s + 1 == STAGES ? 0 : s + 1;
    if (!NEED_INPUT) continue;

    const float pull = group_sum<GROUP>(even + odd, slots[phase ^= 1]) * r * r * (1.0f / WIDTH);
#pragma unroll
    for (int p = 0; p < PACKS; ++p) {
      Data result;
#pragma unroll
      for (int i = 0; i < N / 2; ++i) {
        const float2 g = get_pair(grad[p], i), v = get_pair(x[p], i);
        set_pair(result, i, (g.x * scale[p][i].x - v.x * pull) * r, (g.y * scale[p][i].y - v.y * pull) * r);
      }
      if (real && mine(p)) grad_input[row * ROW_PACKS + p * GROUP + lane] = result;
    }
  }
  if (!NEED_WEIGHT) return;

  // The groups' shares meet in the ring, once every thread is done with it.
  float4* block_share = reinterpret_cast<float4*>(shares + i64(blockIdx.x) * WIDTH);
  float4* gathered = ROWS == 1 ? block_share : reinterpret_cast<float4*>(ring);
  if (ROWS > 1) __syncthreads();
#pragma unroll
  for (int p = 0; p < PACKS; ++p)
#pragma unroll
    for (int i = 0; i < N / 4; ++i)
      if (mine(p)) {
        const float2 low = share[p][2 * i], high = share[p][2 * i + 1];
        gathered[(group * ROW_PACKS + p * GROUP + lane) * (N / 4) + i] = make_float4(low.x, low.y, high.x, high.y);
      }
  if (ROWS == 1) return;
  __syncthreads();
  for (int column = thread; column < WIDTH; column += THREADS) {
    float total = 0.0f;
#pragma unroll 16
    for (int g = 0; g < ROWS; ++g) total += reinterpret_cast<const float*>(gathered)[g * WIDTH + column];
    reinterpret_cast<float*>(block_share)[column] = total;
  }
}

// A block takes 32 columns: 8 threads of 4 columns each across, and 32 down the shares.
extern "C" __global__ void __launch_bounds__(256)
    rms_norm_add_shares(const float4* shares, Pack<WEIGHT, 4>* __restrict__ grad_weight, int count) {
  __shared__ float4 partial[8][32 + 1];
  const int across = threadIdx.x % 8, down = threadIdx.x / 8;
  wait_for_previous_kernel();
  float4 total = {};
  if (blockIdx.x * 8 + across < WIDTH / 4) {
#pragma unroll 8
    for (int row = down; row < count; row += 32) {
      const float4 v = shares[row * (WIDTH / 4) + blockIdx.x * 8 + across];
      total.x += v.x, total.y += v.y, total.z += v.z, total.w += v.w;
    }
  }
  partial[across][down] = total;
  __syncthreads();

  const int warp = threadIdx.x / 32;
  const float4 v = partial[warp][threadIdx.x % 32];
  Pack<WEIGHT, 4> result;
  set_pair(result, 0, lane_sum<32>(v.x), lane_sum<32>(v.y));
  set_pair(result, 1, lane_sum<32>(v.z), lane_sum<32>(v.w));
  if (threadIdx.x % 32 == 0 && blockIdx.x * 8 + warp < WIDTH / 4) grad_weight[blockIdx.x * 8 + warp] = result;
}
