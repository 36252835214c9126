// Latent attention over a paged cache, for one query per sequence. forward.py gives the algorithm, and
// roles.cuh the macros, but for DIVIDED, which selects the pair of kernels that divides the work evenly.
#include "assertion.cuh"
#include "_shared/latent_decode/roles.cuh"
#include "_shared/paged/shares.cuh"

// The keys of a sequence. Bad inputs are never followed, and are reported when the kernel ends.
struct PagedKeys {
  Divisor page_size;
  u32 pages, capacity;
  const int* table = nullptr;
  u32 length = 0;
  bool bad_length = false, bad_page = false;

  DEVICE void set_length(u32 given) { bad_length |= given > capacity, length = given > capacity ? 0 : given; }

  DEVICE u32 fetch(u32 key) const { return load_now(table + page_size.quotient(min(key, capacity - 1))); }

  DEVICE Place place(u32 key, u32 page) {
    const bool seen = key < length, present = seen && page < pages;
    bad_page |= seen && !present;
    return {present ? page : 0, key - page_size.quotient(key) * page_size.value, present};
  }

  DEVICE void report() const {
    if (bad_length || bad_page)
      fail_assertion(bad_length ? "seq_lens must lie between 0 and max_pages * page_size"
                                : "block_table names a page that the cache does not have");
  }
};

#define PARAMETERS \
  ROWS_PARAMETERS(query), ROWS_PARAMETERS(cache), const int *table, const int *lengths, i64 page_size, i64 multiplier, \
      i64 shift, i64 pages, i64 max_pages, i64 capacity, float scale, ELEMENT *output, float *lse, int heads
#define PAGED_KEYS PagedKeys{{u32(page_size), u32(multiplier), u32(shift)}, u32(pages), u32(capacity)}

#if !DIVIDED
// The grid is (CLUSTER, groups of heads * SLICES, sequences).
extern "C" __global__ void __launch_bounds__(THREADS, 1) CLUSTER_DIMS attend_whole(PARAMETERS) {
  const int rank = blockIdx.x, slice = blockIdx.y % SLICES, first_head = blockIdx.y / SLICES * HEADS;
  const int sequence = blockIdx.z;
  PagedKeys keys = PAGED_KEYS;
  keys.table = table + sequence * max_pages;
  const u32 length = load_now(lengths + sequence);
  const u32 entries = threadIdx.x < LOADERS ? Loader::fetch(keys, rank * TILE, CLUSTER * TILE) : 0;
  set_up(rank);
  const Role role = my_role();
  auto walk = [&] {
    keys.set_length(length);
    return Walk{u32(rank * TILE), CLUSTER * TILE, keys.length};
  };
  if (role == LOADER) {
    Loader loader;
    loader.load_queries(ROWS_OF(query), sequence, first_head, heads);
    loader.load_keys(ROWS_OF(cache), keys, walk(), entries);
  } else if (role == SCORER) {
    Scorer().run(walk(), scale);
  } else {
    const Destination to(output, lse, heads, sequence, first_head);
    Summer summer;
    summer.run(walk(), slice);
    if (CLUSTER > 1) summer.finish_in_cluster(to, rank, slice);
    else summer.finish_alone(to);
  }
  leave_cluster(role == SUMMER);
  keys.report();
}

#else
constexpr int START_UNITS = 2;  // what it costs to start a sequence, in tiles

DEVICE int units_of(u32 length, u32 capacity) {
  return START_UNITS + max(length > capacity ? 0 : int((length + TILE - 1) / TILE), 1);
}

// Calls visit(sequence, walk, span) for each sequence of which a share has a part.
template <typename Visit>
DEVICE void for_each_part(const Share& share, const int* lengths, PagedKeys& keys, Visit visit) {
  for (int sequence = share.sequence, start = share.start; start + START_UNITS < share.end; ++sequence) {
    const u32 length = __ldg(lengths + sequence);
    const int first = start + START_UNITS, stop = start + units_of(length, keys.capacity);
    const u32 from = max(first, share.begin) - first, to = min(stop, share.end) - first;
    start = stop;
    keys.set_length(length);
    const int2 span = make_int2(u32(first) / share.quota, u32(stop - 1) / share.quota);
    visit(sequence, Walk{from * TILE, TILE, min(to * TILE, keys.length)}, span);
  }
}

// The grid is (workers, groups of heads). A worker's part of sequence b goes to the record worker + b of its group, and
// spans[b] names the first and the last worker of b. If they are the same, that one writes the output itself.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    attend_shares(PARAMETERS, Record* records, int2* spans, int batch) {
  let_next_kernel_start();
  const int worker = blockIdx.x, first_head = blockIdx.y * HEADS;
  // The table is on its way while the lengths are read.
  const int line = threadIdx.x * gridDim.x + worker;
  if (line < 8192 && line * 32 < batch * max_pages) prefetch_line(table + line * 32);
  auto units = [&](int sequence) { return units_of(__ldg(lengths + sequence), capacity); };
  set_up(0);
  const Share share = find_share(worker, gridDim.x, batch, units);

  PagedKeys keys = PAGED_KEYS;
  const Role role = my_role();
  if (role == LOADER) {
    Loader loader;
    for_each_part(share, lengths, keys, [&](int sequence, Walk walk, int2) {
      keys.table = table + sequence * max_pages;
      const u32 entries = Loader::fetch(keys, walk.first, walk.step);
      loader.load_queries(ROWS_OF(query), sequence, first_head, heads);
      loader.load_keys(ROWS_OF(cache), keys, walk, entries);
    });
  } else if (role == SCORER) {
    Scorer scorer;
    for_each_part(share, lengths, keys, [&](int, Walk walk, int2) { scorer.run(walk, scale); });
  } else {
    Summer summer;
    for_each_part(share, lengths, keys, [&](int sequence, Walk walk, int2 span) {
      if (worker == span.x && first_head == 0 && threadIdx.x == THREADS - 1) spans[sequence] = span;
      summer.run(walk, 0);
      if (span.x == span.y) summer.finish_alone(Destination(output, lse, heads, sequence, first_head));
      else summer.save(records[i64(worker + sequence) * gridDim.y + blockIdx.y]);
    });
  }
  __syncthreads();
  keys.report();
}

// A team of 2**team_bits warps finishes one piece of a sequence that several workers shared. The grid is
// (sequences * blocks for each, groups of heads).
extern "C" __global__ void __launch_bounds__(256, 4)
    merge_shares(ELEMENT* output, float* lse, int heads, const Record* records, const int2* spans, int team_bits) {
  const u32 team = (blockIdx.x * 8 + threadIdx.x / 32) >> team_bits, sequence = team / PIECES;
  const Destination to(output, lse, heads, sequence, blockIdx.y * HEADS);
  wait_for_previous_kernel();
  const int2 span = __ldcg(spans + sequence);
  if (span.x == span.y) return;
  records += i64(span.x + sequence) * gridDim.y + blockIdx.y;
  merge_records<8>(records, span.y - span.x + 1, gridDim.y, team % PIECES, 1 << team_bits, to);
}
#endif
