// Sparse latent attention for few heads. forward.py gives the algorithm, and roles.cuh the macros, but
// for RECORDED, which leaves the merging to a second kernel.
#include "assertion.cuh"
#include "_shared/latent_decode/roles.cuh"

// The slots that a token names. Bad ones are never followed, and are reported when the kernel ends.
struct NamedKeys {
  const int* indices;
  u32 count, slots;
  Divisor page_size;
  bool bad = false;

  DEVICE u32 fetch(u32 key) const { return load_now(indices + min(key, count - 1)); }

  DEVICE Place place(u32 key, u32 index) {
    bad |= index >= slots && index != ~0u;
    const bool present = key < count && index < slots;
    const u32 slot = present ? index : 0, page = page_size.quotient(slot);
    return {page, slot - page * page_size.value, present};
  }
};

// With RECORDED the grid is (splits, groups of heads, tokens), and otherwise (tokens * CLUSTER, groups).
extern "C" __global__ void __launch_bounds__(THREADS, 1) CLUSTER_DIMS
    attend(ROWS_PARAMETERS(query), ROWS_PARAMETERS(cache), const int* indices, i64 count, i64 slots, i64 page_size,
           i64 multiplier, i64 shift, float scale, ELEMENT* output, float* lse, int heads, Record* records) {
  if (RECORDED) let_next_kernel_start();
  const u32 splits = RECORDED ? gridDim.x : CLUSTER, split = blockIdx.x % splits;
  const int token = RECORDED ? blockIdx.z : blockIdx.x / CLUSTER, first_head = blockIdx.y * HEADS;
  NamedKeys keys{indices + token * count, u32(count), u32(slots), {u32(page_size), u32(multiplier), u32(shift)}};
  const Walk walk{split * TILE, splits * TILE, u32(count)};
  const u32 entries = threadIdx.x < LOADERS ? Loader::fetch(keys, walk.first, walk.step) : 0;
  set_up(split);
  const Role role = my_role();
  if (role == LOADER) {
    Loader loader;
    loader.load_queries(ROWS_OF(query), token, first_head, heads);
    loader.load_keys(ROWS_OF(cache), keys, walk, entries);
  } else if (role == SCORER) {
    Scorer().run(walk, scale);
  } else {
    const Destination to(output, lse, heads, token, first_head);
    Summer summer;
    summer.run(walk, 0);
    if (RECORDED) summer.save(records[(token * gridDim.y + blockIdx.y) * splits + split]);
    else if (CLUSTER > 1) summer.finish_in_cluster(to, split, 0);
    else summer.finish_alone(to);
  }
  if (CLUSTER > 1) leave_cluster(role == SUMMER);
  else __syncthreads();
  if (keys.bad) fail_assertion("indices must be -1 or a slot of the cache");
}

#if RECORDED
// A team of 2**team_bits warps finishes one piece. The grid is (blocks for each token, groups of heads, tokens).
extern "C" __global__ void __launch_bounds__(256, 2)
    merge(ELEMENT* output, float* lse, int heads, const Record* records, int splits, int team_bits) {
  const u32 piece = (blockIdx.x * 8 + threadIdx.x / 32) >> team_bits;
  records += (blockIdx.z * gridDim.y + blockIdx.y) * splits;
  const Destination to(output, lse, heads, blockIdx.z, blockIdx.y * HEADS);
  wait_for_previous_kernel();
  merge_records<8>(records, splits, 1, piece, 1 << team_bits, to);
}
#endif
