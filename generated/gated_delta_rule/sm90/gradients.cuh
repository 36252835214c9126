// The gradients of q, k, g and beta in a chunk, from its first state, its errors, and the gradients of the output, of v
// and of its last state.
//
// Blocks are persistent. A chunk's value channels load during the arithmetic of the chunk before it. There is no
// producer warp: both warpgroups compute, each on 64 of the key channels, and an elected thread starts the TMA loads.
// All wait for those on `keys_loaded`, and on `values_loaded[stage]` for each block of value channels.
#pragma once
#if CHANNELS
#include "gated_delta_rule/sm90/by_channel.cuh"
#else
#include "gated_delta_rule/sm90/by_head.cuh"
#endif

// A block takes the value heads that share q and k one after another.
struct Task {
  int key, member;  // `key` counts slots x key heads
  int key_head, head, index;
  Chunk chunk;
};

// Unless `fed`, grad_output counts as zeros. The states, the errors and the states' gradients are 2-D maps.
extern "C" __global__ void __launch_bounds__(256, 1)
    gradients(MAP q, MAP k, MAP grad_output, MAP grad_v, MAP states, MAP errors, MAP grad_states, const GATE* g,
              const Factors* factors, Pack<float, 4>* held, T* grad_q, T* grad_k, GATE* grad_g, BETA* grad_beta,
              int slots, int fed, SIZES) {
  static_assert(sizeof(GradientShared) <= ALL_BYTES);
  GradientShared& shared = *reinterpret_cast<GradientShared*>(shared_bytes);
  const int warp = uniform(threadIdx.x / 32), panel = warp / 4, key_heads = heads / group, keys = slots * key_heads;
  const int blocks = (value_dim + 63) / 64;

  auto first_from = [&](int key) {
    Task task = {key};
    for (; task.key < keys; task.key += gridDim.x) {
      const int slot = task.key / key_heads;
      task.key_head = task.key - slot * key_heads, task.head = task.key_head * group, task.index = task.key * group;
      task.chunk = Sequences{offsets, count, length}.find(slot);
      if (task.chunk.size > 0) break;
    }
    return task;
  };
  auto load_values = [&](const Task& task, int block) {
    ValueStage& stage = shared.stages[block % 2];
    Barrier& done = shared.values_loaded[block % 2];
    const int row = 64 * (task.index * blocks + block), first = task.chunk.first;
    done.arrive_expecting(sizeof(ValueStage));
    load_box(&stage.incoming[0], grad_output, done, 64 * block, fed ? first : -CHUNK, task.head, task.chunk.row);
    load_box(&stage.incoming[1], grad_v, done, 64 * block, first, task.head, task.chunk.row);
    load_box(&stage.errors, errors, done, 0, row);
    for (int i = 0; i < 2; ++i) {
      load_box(&stage.state[i], states, done, 64 * i, row);
      load_box(&stage.grad_state[i], grad_states, done, 64 * i, row);
    }
  };
  auto start_values = [&](const Task& task) {
    if (warp < min(blocks, 2) && task.key < keys && elected()) load_values(task, warp);
    __syncwarp();
  };
  auto start_keys = [&](const Task& task) {
    if (warp == 2 && task.key < keys && elected()) {
      shared.keys_loaded.arrive_expecting(2 * sizeof(Keys) + sizeof(Factors));
      load_run(shared.factors, factors + task.index, sizeof(Factors), shared.keys_loaded);
      load_keys(shared.q, q, shared.keys_loaded, task.chunk, task.key_head);
      load_keys(shared.k, k, shared.keys_loaded, task.chunk, task.key_head);
    }
    __syncwarp();
  };
  auto prefetch = [&](const Task& task) {
    if (task.key >= keys) return;
    if (warp == 3 && elected()) {
      for (int i = 0; i < 4; ++i)
        prefetch_box(i < 2 ? q : k, i % 2 * 64, task.chunk.first, task.key_head, task.chunk.row);
    }
    __syncwarp();
    if (CHANNELS) {
      const i64 token = task.chunk.token + min(int(threadIdx.x / 4), task.chunk.size - 1);
      const GATE* line = g + (token * heads + task.head) * dim + min(int(threadIdx.x % 4 * 32), dim - 1);
      asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
    }
  };

  if (threadIdx.x == 0) {
    shared.values_loaded[0].init(1), shared.values_loaded[1].init(1), shared.keys_loaded.init(1);
    fence_shared_for_async();
  }
  __syncthreads();
  Task task = first_from(blockIdx.x);
  start_values(task), start_keys(task);
  for (u32 parities = 0; task.key < keys; parities ^= 4) {  // a bit for each barrier
    const Chunk chunk = task.chunk;
    const bool ragged = offsets && chunk.size < CHUNK;
    const i64 token_head = chunk.token * heads + task.head;
    ChunkGradients found(shared, panel, scale);
    found.load_gates(g, token_head, chunk.size, heads, dim);

#pragma unroll 1
    for (int block = 0; block < blocks; ++block) {
      ValueStage& stage = shared.stages[block % 2];
      shared.values_loaded[block % 2].wait(parities >> block % 2 & 1), parities ^= 1 << block % 2;
      if (ragged) clear_rows(stage.incoming[panel], chunk.size), fence_shared_for_async(), __syncthreads();
      found.add_values(stage, block > 0);
      if (block + 2 < blocks) {
        __syncthreads();
        if (warp == 0 && elected()) load_values(task, block + 2);
        __syncwarp();
      }
    }
    Task next = task;
    ++next.head, ++next.index;
    if (++next.member == group) next = first_from(task.key + gridDim.x);
    __syncthreads(), start_values(next), prefetch(next);

    found.add_up_gates(chunk.size);
    shared.keys_loaded.wait(parities >> 2);
    if (ragged) clear_rows(shared.q[panel], chunk.size), clear_rows(shared.k[panel], chunk.size);
    found.store_pairs(), fence_shared_for_async(), __syncthreads();
    u32 raw_q[16], raw_k[16];
    found.find(raw_q, raw_k), found.share_heads(held, task.member, group);

    const bool last = task.member + 1 == group;
    if (last && normalise) {
      found.publish_along(ALONG_Q, Q_NORM, raw_q, found.to_q);
      found.publish_along(ALONG_K, K_NORM, raw_k, found.to_k);
    }
    __syncthreads(), start_keys(next);
    if (last) {
      found.store_across(shared.pairs[panel], ALONG_Q, raw_q, found.to_q, normalise);
      found.store_across(shared.spare[panel], ALONG_K, raw_k, found.to_k, normalise);
    }
    sync_group();
    if (last) {
      const i64 start = (chunk.token * key_heads + task.key_head) * dim + 64 * panel;
      copy_out(grad_q + start, key_heads * dim, shared.pairs[panel], chunk.size, dim - 64 * panel);
      copy_out(grad_k + start, key_heads * dim, shared.spare[panel], chunk.size, dim - 64 * panel);
    }

    if (warp == 6) put_tokens(grad_beta + token_head, heads, chunk.size, found.published(TO_RATE));
    found.store_gates(grad_g, token_head, chunk.size, heads, dim);
    task = next;
  }
}
