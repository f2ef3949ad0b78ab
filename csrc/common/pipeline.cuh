// Rings of buffers that barriers guard.
#pragma once
#include "common/types.cuh"

// A place in a ring of stages, and the parity of the lap.
template <int STAGES>
struct PipelineState {
  int stage = 0;
  u32 phase = 0;

  INLINE void advance(int step = 1) {
    stage += step;
    if (stage >= STAGES) stage -= STAGES, phase ^= 1;
  }
};
