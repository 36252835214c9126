// One pass of persistent blocks over the rows of rows.cuh, and sums over all of those rows.
#pragma once
#include "async_copy.cuh"
#include "_shared/rows/rows.cuh"

struct Matrix {
  const INPUT* data;  // if null, it reads as zeros
  i64 stride;
  DEVICE const INPUT* at(i64 row) const { return data + row * stride; }
};

// Streams rows through shared memory while persistent blocks stride over them, from the last to the first: whatever
// wrote the matrices has left their ends in L2. A thread reads only what it copied itself, so there is no barrier.
template <int MATRICES, int STATISTICS, int STAGE_COUNT, typename Source = Matrix>
struct Ring {
  static constexpr int SLOTS = STATISTICS > 0 ? STATISTICS : 1;
  struct Stage {
    Data packs[MATRICES][PACKS][THREADS];
    float statistics[SLOTS][THREADS];
  };

  Source matrices[MATRICES];
  const float* statistics[SLOTS];  // one value per row
  i64 count;
  i64 done = i64(blockIdx.x) * ROWS;
  int slot = 0;

  DEVICE Stage* stages() const {
    extern __shared__ float4 dynamic_shared[];
    return reinterpret_cast<Stage*>(dynamic_shared);
  }

  // This thread's row, some steps ahead. It is negative past the end.
  DEVICE i64 row(int ahead = 0) const {
    return count - 1 - (done + i64(ahead) * gridDim.x * ROWS + threadIdx.x / GROUP);
  }

  DEVICE void fetch(Stage& stage, i64 from) const {
    if (from >= 0) {
#pragma unroll
      for (int m = 0; m < MATRICES; ++m) {
        const INPUT* start = matrices[m].at(from);
        EACH_PACK if (matrices[m].data && mine(p)) copy_16_bytes(&stage.packs[m][p][threadIdx.x], start + place(p) * N);
      }
#pragma unroll
      for (int s = 0; s < STATISTICS; ++s) copy_4_bytes(&stage.statistics[s][threadIdx.x], statistics[s] + from);
    }
    commit_copies();
  }

  DEVICE void start() const {
#pragma unroll
    for (int s = 0; s < STAGE_COUNT; ++s) fetch(stages()[s], row(s));
  }

  DEVICE bool more() const { return done < count; }

  // Waits for this thread's row, which is zeros past the end.
  DEVICE void read(Data (&packs)[MATRICES][PACKS], float (&values)[SLOTS]) const {
    const bool real = ROWS == 1 || row() >= 0;
    const Stage& stage = stages()[slot];
    wait_for_copies<STAGE_COUNT - 1>();
#pragma unroll
    for (int m = 0; m < MATRICES; ++m)
      EACH_PACK packs[m][p] = real && matrices[m].data && mine(p) ? stage.packs[m][p][threadIdx.x] : Data{};
#pragma unroll
    for (int s = 0; s < STATISTICS; ++s) values[s] = real ? stage.statistics[s][threadIdx.x] : 0.0f;
  }

  // Refills the stage that was read, and moves on.
  DEVICE void advance() {
    fetch(stages()[slot], row(STAGE_COUNT));
    slot = slot + 1 == STAGE_COUNT ? 0 : slot + 1;
    done += i64(gridDim.x) * ROWS;
  }
};

// Adds the groups' shares of a sum over all rows into this block's row of `shares`, unless that is null.
// They meet in `buffer`, a ring that the block is done with.
DEVICE void store_share(float* shares, const Columns& share, void* buffer) {
  if (!shares) return;
  float* block_share = shares + i64(blockIdx.x) * WIDTH;
  float* gathered = ROWS == 1 ? block_share : static_cast<float*>(buffer);
  if (ROWS > 1) __syncthreads();
  EACH_PACK EACH_PAIR if (mine(p) && i % 2 == 0) {
    const float2 low = share.at[p][i], high = share.at[p][i + 1 - i % 2];
    float* to = gathered + threadIdx.x / GROUP * WIDTH + place(p) * N + 2 * i;
    *reinterpret_cast<float4*>(to) = make_float4(low.x, low.y, high.x, high.y);
  }
  if (ROWS == 1) return;
  __syncthreads();
  for (int column = threadIdx.x; column < WIDTH; column += THREADS) {
    float total = 0.0f;
#pragma unroll 16
    for (int group = 0; group < ROWS; ++group) total += gathered[group * WIDTH + column];
    block_share[column] = total;
  }
}

// The body of a second kernel, which adds the blocks' shares in a fixed order. Launch it with overlap=True.
// A block of 256 threads takes 32 columns: 8 threads of 4 columns each across, and 32 down the shares.
template <typename W>
DEVICE void add_shares(const float4* shares, Pack<W, 4>* sums, int count) {
  constexpr int AT_ONCE = 5;  // loads in flight; one round covers a block per SM
  __shared__ float4 partial[8][32 + 1];
  const int across = threadIdx.x % 8, down = threadIdx.x / 8, column = blockIdx.x * 8 + across;
  wait_for_previous_kernel();
  if (!shares) return;
  float4 total = {};
  for (int first = down; first < count && column < WIDTH / 4; first += 32 * AT_ONCE) {
    float4 v[AT_ONCE];
#pragma unroll
    for (int k = 0; k < AT_ONCE; ++k) v[k] = shares[min(first + 32 * k, count - 1) * (WIDTH / 4) + column];
#pragma unroll
    for (int k = 0; k < AT_ONCE; ++k) {
      const bool real = first + 32 * k < count;
      total.x += real ? v[k].x : 0.0f, total.y += real ? v[k].y : 0.0f;
      total.z += real ? v[k].z : 0.0f, total.w += real ? v[k].w : 0.0f;
    }
  }
  partial[across][down] = total;
  __syncthreads();

  const int warp = threadIdx.x / 32;
  const float4 v = partial[warp][threadIdx.x % 32];
  Pack<W, 4> result;
  set_pair(result, 0, lane_sum<32>(v.x), lane_sum<32>(v.y));
  set_pair(result, 1, lane_sum<32>(v.z), lane_sum<32>(v.w));
  if (threadIdx.x % 32 == 0 && blockIdx.x * 8 + warp < WIDTH / 4) sums[blockIdx.x * 8 + warp] = result;
}
