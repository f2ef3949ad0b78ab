// Software pipelines: rings of shared-memory stages that a producer fills and consumers empty, guarded by mbarriers.
#pragma once
#include "common/types.cuh"

// The current stage, and the parity of the barrier phase that belongs to this pass round the ring.
template <int STAGES>
struct PipelineState {
  int stage = 0;
  u32 phase = 0;

  INLINE void advance(int step = 1) {
    stage += step;
    if (stage >= STAGES) stage -= STAGES, phase ^= 1;
  }
};

// One thread readies the ring's barriers for so many arrivals. A stage for each lane would take several times as long,
// since the instruction takes only an address that its whole warp shares.
template <class Stage, int STAGES>
INLINE void init_stages(Stage (&stages)[STAGES], int filling, int emptying) {
#pragma unroll
  for (Stage& stage : stages) stage.full.init(filling), stage.empty.init(emptying);
}
