// A step block's shared memory.
#pragma once
#include "pipeline.cuh"
#include "step_plan.cuh"

constexpr int ITEM_STAGES = 4;
constexpr int CONSUMER_WARPS = 8;

// `step.py` counts these bytes.
struct Shared {
  char q[ROWS / 8 * Q_STRIDE];
  char k[KV_STAGES][KEYS / 8 * K_STRIDE];
  char v[KV_STAGES][KEYS / 8 * V_STRIDE];
  WorkItem items[ITEM_STAGES];
  Ring<ITEM_STAGES> item_ring;
  Ring<1> q_ring;
  Ring<KV_STAGES> k_ring, v_ring;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Each ring has a warp of its own, since a warp initialises barriers one by one.
INLINE void prepare_rings(Shared& shared) {
  if (threadIdx.x / 32 == 0) shared.item_ring.init(1, 3 * WARPGROUP);
  if (threadIdx.x / 32 == 1) shared.q_ring.init(WARPGROUP, 2 * WARPGROUP);
  if (threadIdx.x / 32 == 2) shared.k_ring.init(WARPGROUP, CONSUMER_WARPS);
  if (threadIdx.x / 32 == 3) shared.v_ring.init(WARPGROUP, CONSUMER_WARPS);
  __syncthreads();
}
