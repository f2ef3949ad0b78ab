// The split-K reduction: it adds up the partial sums of a cluster's blocks through distributed shared memory.
//
// Consumer warp w's result belongs to the block whose split index is w % PARTIES. Warp w of each other block writes its
// registers straight into that block's inbox and is done. The owner waits for the bytes and adds the parts in the order
// of their split index, so the sum does not depend on timing, and needs neither a workspace nor atomics.
#pragma once
#include "ptx/grid.cuh"

template <int PARTIES, int WARPS, int VALUES>
struct SplitKReduction {
  static constexpr int OWNED = ceil_div(WARPS, PARTIES), QUADS = VALUES / 4;
  float4 inbox[OWNED][PARTIES - 1][QUADS][32];
  Barrier arrived[OWNED];

  INLINE void init() {
    for (Barrier& barrier : arrived) barrier.init(1);
  }

  // Returns whether `values` now holds the sum. Split s is the block of rank `first_rank + s * rank_step`.
  INLINE bool add(float (&values)[VALUES], int warp, int split, int first_rank, int rank_step) {
    const int owner = warp % PARTIES, slot = warp / PARTIES, lane = lane_index();
    if (owner != split) {
#pragma unroll
      for (int q = 0; q < QUADS; ++q) {
        const float* v = values + 4 * q;
        store_to_peer(first_rank + owner * rank_step, &inbox[slot][split - (split > owner)][q][lane],
                      {v[0], v[1], v[2], v[3]}, arrived[slot]);
      }
      return false;
    }
    if (lane == 0) arrived[slot].arrive_expecting(sizeof(inbox[0]));
    arrived[slot].wait(0);
#pragma unroll
    for (int q = 0; q < QUADS; ++q) {
      float* v = values + 4 * q;
      float4 sum;
#pragma unroll
      for (int s = 0; s < PARTIES; ++s) {
        float4 part = {v[0], v[1], v[2], v[3]};
        if (s != split) part = inbox[slot][s - (s > split)][q][lane];
        sum = s == 0 ? part : float4{sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
      }
      v[0] = sum.x, v[1] = sum.y, v[2] = sum.z, v[3] = sum.w;
      if (PARTIES > 2 && QUADS < 8 && q % 2) __syncwarp();  // the decode kernel has no registers to load all at once
    }
    return true;
  }
};

template <int WARPS, int VALUES>
struct SplitKReduction<1, WARPS, VALUES> {
  INLINE void init() {}
  INLINE bool add(float (&)[VALUES], int, int, int, int) { return true; }
};
