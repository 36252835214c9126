// Decoding with many heads.
//
// If FEW, `attend_few` does it all. few_rows.cuh gives its warps' roles and its barriers. It adds a cluster barrier,
// after which every block's inbox is set up, and the inbox's own, which counts the bytes that have arrived.
// Otherwise three_groups.cuh gives the warps' roles and the barriers of `attend_pieces`, in which warp 0 first lists
// the block's items, and `combine` merges the sequences that were split and reports bad inputs.
#if FEW
#include "mla_attention/sm90/few_rows.cuh"

// What the cluster's blocks send to the one that merges 64 of the columns.
struct Inbox {
  float4 o[SPLITS][8][32];
  float2 softmax[SPLITS][16];  // peak and total
  Barrier full;
};

DEVICE u32 address_in(int block, const void* mine) {
  u32 there;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(there) : "r"(shared_address(mine)), "r"(block));
  return there;
}

DEVICE void send(Inbox& inbox, const Attention<1>& a, int split) {
  const u32 to = address_in(threadIdx.x / 32, &inbox.o[split][0][threadIdx.x % 32]);
  const u32 full = address_in(threadIdx.x / 32, &inbox.full);
#pragma unroll
  for (int j = 0; j < 8; ++j) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
                 :
                 : "r"(to + 512 * j), "f"(a.o[0][4 * j]), "f"(a.o[0][4 * j + 1]), "f"(a.o[0][4 * j + 2]),
                   "f"(a.o[0][4 * j + 3]), "r"(full)
                 : "memory");
  }
  if (const int block = threadIdx.x % 16; block < SPLITS) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];"
                 :
                 : "r"(address_in(block, &inbox.softmax[split][threadIdx.x / 16])), "f"(a.peak[0]), "f"(a.total[0]),
                   "r"(address_in(block, &inbox.full))
                 : "memory");
  }
}

DEVICE void merge(const Inbox& inbox, ELEMENT* output, float* lse, int rows, int split) {
  const int lane = threadIdx.x % 32, column = 64 * split + threadIdx.x / 32 * 8 + lane % 4 * 2;
  float4 part[SPLITS];
#pragma unroll
  for (int i = 0; i < SPLITS; ++i) part[i] = inbox.o[i][threadIdx.x / 32][lane];
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const int row = lane / 4 + 8 * h;
    float peak = MINUS_INFINITY, total = 0.0f, x = 0.0f, y = 0.0f;
#pragma unroll
    for (int i = 0; i < SPLITS; ++i) peak = fmaxf(peak, inbox.softmax[i][row].x);
#pragma unroll
    for (int i = 0; i < SPLITS; ++i) {
      const float weight = fast_exp2(inbox.softmax[i][row].x - finite_peak(peak));
      total += weight * inbox.softmax[i][row].y;
      x += weight * (h ? part[i].z : part[i].x), y += weight * (h ? part[i].w : part[i].y);
    }
    const float inverse = inverse_of(total);
    if (row < rows) *reinterpret_cast<u32*>(output + row * 512 + column) = rounded<ELEMENT>(x * inverse, y * inverse);
    if (row < rows && column == 0) lse[row] = (peak + __log2f(total)) * (1.0f / LOG2E);
  }
}

// A cluster has 16 heads of one sequence, and deals its tiles to its blocks.
extern "C" __global__ void __cluster_dims__(SPLITS, 1, 1) __launch_bounds__(384, 1)
    attend_few(STRIDED(q_nope), STRIDED(q_rope), STRIDED(latent), STRIDED(rope), const int* table, const int* seq_lens,
               ELEMENT* output, float* lse, int max_pages, int pages, int capacity, float scale) {
  static_assert(SPLITS == 8 && sizeof(FewShared) % 16 == 0 && sizeof(FewShared) + sizeof(Inbox) <= SHARED_BYTES);
  Inbox& inbox = *reinterpret_cast<Inbox*>(shared_bytes + sizeof(FewShared));
  const int split = blockIdx.x, sequence = blockIdx.z;
  const int first = sequence * HEADS + 16 * blockIdx.y, count = min(HEADS - 16 * int(blockIdx.y), 16);
  const bool copies = uniform(threadIdx.x / 256);
  Copier copier(table + i64(sequence) * max_pages, copies ? max_pages : 0, split);
  const int length = entry_or_zero(seq_lens + sequence, true);
  if (!copies) Attention<1>::copy_queries(STRIDED_OF(q_nope), STRIDED_OF(q_rope), first, count);
  if (threadIdx.x == 32) {
    inbox.full.init(1), inbox.full.arrive_expecting(sizeof(inbox.o) + sizeof(inbox.softmax));
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  set_up_ring();
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
  const bool bad_length = u32(length) > u32(capacity);
  if (copies) {
    const bool bad_page = copier.run(STRIDED_OF(latent), STRIDED_OF(rope), pages, bad_length ? 0 : length);
    asm volatile("barrier.cluster.wait;" ::: "memory");
    if (bad_page || (bad_length && threadIdx.x == 256)) fail_assertion(bad_page ? PAGE_RULE : LENGTH_RULE);
  } else {
    Attention<1> attention;
    const int end = bad_length ? 0 : length;
    attention.run(Rows{first, count, end, end}, split, scale);
    asm volatile("barrier.cluster.wait;" ::: "memory");
    send(inbox, attention, split);
    inbox.full.wait(0);
    merge(inbox, output + i64(first) * 512, lse + first, count, split);
  }
}

#else
#include "mla_attention/sm90/three_groups.cuh"

constexpr int BAD_LENGTH = 1, BAD_PAGE = 2;

DEVICE int tiles_of(int length) { return max((length - 1) / KEYS + 1, 1); }

// Lays all sequences' tiles end to end, with a gap between sequences for the cost of changing, and takes this
// worker's share. The gap grows with the share, which keeps it within MAX_ITEMS for up to 12 sequences a worker.
// Worker w has the partial results 2 w, for a sequence that it continues, and 2 w + 1, for one that it begins.
DEVICE void list_items(const Problem& p, const int* seq_lens, int2* splits, int batch, int capacity, int groups) {
  Shared& sh = shared();
  const int lane = threadIdx.x, worker = blockIdx.x / groups, group = blockIdx.x % groups;
  const u32 workers = gridDim.x / groups;
  u32 tiles = 0, longest = 0;
  bool bad = false;
#pragma unroll 1
  for (int first = lane; first < batch; first += 128) {
    int length[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) length[i] = first + 32 * i < batch ? __ldg(seq_lens + first + 32 * i) : 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const bool valid = u32(length[i]) <= u32(capacity);
      const u32 mine = first + 32 * i < batch ? tiles_of(valid ? length[i] : 0) : 0;
      bad |= !valid, tiles += mine, longest = max(longest, mine);
    }
  }
  tiles = __reduce_add_sync(~0u, tiles), longest = __reduce_max_sync(~0u, longest), bad = __any_sync(~0u, bad);

  // Sequences of about equal length stay whole if that costs little balance.
  const u32 rounds = (batch + workers - 1) / workers, gap = (tiles + 32 * workers - 1) / (32 * workers);
  const u32 even = (tiles + batch * gap + workers - 1) / workers;
  const bool whole = (longest + gap) * rounds <= even + even / 16 + 1;
  const u32 share = whole ? (longest + gap) * rounds : even, low = worker * share, high = low + share;

  u32 passed = 0;
  int count = 0;
#pragma unroll 1
  for (int first = 0; first < batch && passed < high; first += 32) {
    const int sequence = first + lane;
    int length = sequence < batch ? __ldg(seq_lens + sequence) : 0;
    if (u32(length) > u32(capacity)) length = 0;
    const u32 mine = tiles_of(length), span = whole ? longest : mine;
    u32 sum = span + gap;
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
      const u32 before = __shfl_up_sync(~0u, sum, step);
      if (lane >= step) sum += before;
    }
    const u32 start = passed + sum - span - gap, stop = start + mine;
    const bool taken = sequence < batch && start < high && stop > low;
    const u32 takers = __ballot_sync(~0u, taken);
    if (taken) {
      const bool begins = start >= low, ends = stop <= high;
      Item item;
      item.begin = begins ? 0 : (low - start) * KEYS;
      item.open = item.end = ends ? length : (high - start) * KEYS;
      item.sequence = sequence, item.row = sequence * HEADS + group * 64;
      item.rows = min(64, HEADS - group * 64), item.diagonal = 0;
      item.partial = begins && ends ? -1 : (2 * worker + begins) * HEADS + group * 64;
      item_at(p, count + __popc(takers & ((1u << lane) - 1))) = item;
      if (begins && group == 0) splits[sequence] = make_int2(worker, (stop - 1) / share - worker + 1);
    }
    count += __popc(takers), passed += __shfl_sync(~0u, sum, 31);
  }
  if (lane == 0) sh.count = count, sh.fault = bad ? BAD_LENGTH : 0;
}

ATTENTION_KERNEL attend_pieces(SOURCE(q_nope), SOURCE(q_rope), SOURCE(latent), SOURCE(rope), const int* table,
                               const int* seq_lens, ELEMENT* output, float* lse, ELEMENT* partial_output,
                               float* partial_lse, Item* items, int2* splits, int* faults, int batch, int max_pages,
                               int pages, int capacity, int groups, float scale) {
  const Source &a = SOURCE_OF(q_nope), &b = SOURCE_OF(q_rope), &c = SOURCE_OF(latent), &d = SOURCE_OF(rope);
  const Problem p{a, b, c, d, table, max_pages, pages, scale, output, partial_output, lse, partial_lse, items};
  let_next_kernel_start();
  if (threadIdx.x < 32) list_items(p, seq_lens, splits, batch, capacity, groups);
  // The start of the table comes into L2 while the lengths are on their way.
  const i64 entry = (i64(threadIdx.x % 32) * gridDim.x + blockIdx.x) * 32;
  if (threadIdx.x / 32 == 3 && entry < i64(batch) * max_pages) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(table + entry));
  }
  set_up(p);
  const bool bad_page = __syncthreads_or(attend(p));
  if (thread_index() == 0) faults[blockIdx.x] = bad_page ? BAD_PAGE : shared().fault;
}

// 64 threads merge a head, with eight pieces in flight. `splits` has each sequence's first worker and its pieces.
// The blocks past the last sequence report the faults.
extern "C" __global__ void __launch_bounds__(256)
    combine(const ELEMENT* partial_output, const float* partial_lse, const int2* splits, const int* faults,
            ELEMENT* output, float* lse, int blocks) {
  wait_for_previous_kernel();
  if (blockIdx.x == gridDim.x - 1) {
    for (int block = blockIdx.y * 256 + threadIdx.x; block < blocks; block += 256 * gridDim.y) {
      const int fault = __ldcg(faults + block);
      if (fault) fail_assertion(fault == BAD_PAGE ? PAGE_RULE : LENGTH_RULE);
    }
    return;
  }
  const int2 split = __ldcg(splits + blockIdx.x);
  if (split.y == 1) return;
  const int column = threadIdx.x % 64 * 8;
#pragma unroll 1
  for (int head = blockIdx.y * 4 + threadIdx.x / 64; head < HEADS; head += 4 * gridDim.y) {
    float peak = MINUS_INFINITY, total = 0.0f, sum[8] = {};
#pragma unroll 1
    for (int first = 0; first < split.y; first += 8) {
      float level[8];
      uint4 part[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int piece = first + i;
        const i64 row = (2 * (split.x + piece) + (piece == 0)) * HEADS + head;
        level[i] = MINUS_INFINITY, part[i] = make_uint4(0, 0, 0, 0);
        if (piece < split.y) {
          level[i] = __ldcg(partial_lse + row);
          part[i] = __ldcg(reinterpret_cast<const uint4*>(partial_output + row * 512 + column));
        }
      }
      float most = peak;
#pragma unroll
      for (int i = 0; i < 8; ++i) most = fmaxf(most, level[i]);
      const float base = finite_peak(most), factor = fast_exp2((peak - base) * LOG2E);
      peak = most, total *= factor;
#pragma unroll
      for (int j = 0; j < 8; ++j) sum[j] *= factor;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float weight = fast_exp2((level[i] - base) * LOG2E);
        const Pack<ELEMENT, 8> pack{{part[i].x, part[i].y, part[i].z, part[i].w}};
        total += weight;
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const float2 pair = get_pair(pack, j);
          sum[2 * j] += weight * pair.x, sum[2 * j + 1] += weight * pair.y;
        }
      }
    }
    const float inverse = inverse_of(total);
    const i64 row = i64(blockIdx.x) * HEADS + head;
    Pack<ELEMENT, 8> result;
#pragma unroll
    for (int j = 0; j < 4; ++j) set_pair(result, j, sum[2 * j] * inverse, sum[2 * j + 1] * inverse);
    *reinterpret_cast<Pack<ELEMENT, 8>*>(output + row * 512 + column) = result;
    if (column == 0) lse[row] = peak + __logf(total);
  }
}
#endif
