// A softmax router's last step, for kernels that serve so few tokens that each block can repeat it. That saves the
// launch of a kernel for it.
//
// Macros, both or none: LOGITS, their type; LOGITS_PER_LANE, the number of ids divided by 32 and rounded up.
#pragma once
#include "common/activation.cuh"
#include "moe/routing.cuh"
#include "ptx/convert.cuh"

#ifndef LOGITS
#define LOGITS f32
#define LOGITS_PER_LANE 0
#endif
constexpr bool CHOOSES = LOGITS_PER_LANE > 0;

// One token's choices, in shared memory.
struct TopK {
  int ids[32];
  float weights[32];

  // Integers that sort as the floats do. None is zero, which marks an id that is taken or does not exist.
  static INLINE u32 key_of(float value) {
    const u32 bits = __float_as_uint(value + 0.0f);
    return (bits ^ (bits >> 31 ? ~0u : 1u << 31)) + (bits == ~0u);
  }
  static INLINE float value_of(u32 key) { return __uint_as_float(key ^ (key >> 31 ? 1u << 31 : ~0u)); }

  // One warp finds the token's first `count` choices, best first, and the lower id of two equal ones. The weights are
  // right only if that is all of them.
  template <int PER_LANE>
  INLINE void choose(const Routing& routing, int token, int count) {
    const int lane = lane_index();
    const LOGITS* logits = static_cast<const LOGITS*>(routing.logits) + i64(token) * routing.known_ids;
    float values[PER_LANE];
    u32 keys[PER_LANE], own_key = 0;
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) values[i] = widen(logits[min(32 * i + lane, routing.known_ids - 1)]);
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) keys[i] = 32 * i + lane < routing.known_ids ? key_of(values[i]) : 0;
#pragma unroll 1
    for (int choice = 0; choice < count; ++choice) {
      u32 best = 0, id = ~0u;
#pragma unroll
      for (int i = 0; i < PER_LANE; ++i) best = keys[i] > best ? keys[i] : best;
      best = __reduce_max_sync(~0u, best);
#pragma unroll
      for (int i = PER_LANE - 1; i >= 0; --i) id = keys[i] == best ? 32 * i + lane : id;
      id = __reduce_min_sync(~0u, id);
#pragma unroll
      for (int i = 0; i < PER_LANE; ++i) keys[i] = id == 32 * i + lane ? 0 : keys[i];
      if (lane == choice) ids[lane] = id, own_key = best;
    }
    if constexpr (ACTIVATES) return;  // only the second GEMM applies the weights

    const float largest = value_of(__shfl_sync(~0u, own_key, 0));
    const float own = lane < count ? __expf(value_of(own_key) - largest) : 0.0f;
    float sum = own;
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) sum += keys[i] && !routing.renormalizes ? __expf(values[i] - largest) : 0.0f;
#pragma unroll
    for (int step = 1; step < 32; step *= 2) sum += __shfl_xor_sync(~0u, sum, step);
    weights[lane] = __fdividef(own, sum);
  }

  // The routing of the token's slots, and of no others.
  INLINE Routing of_token(Routing routing, int token) const {
    routing.ids = ids - token * routing.top_k, routing.weights = weights - token * routing.top_k;
    routing.wide_ids = false;
    return routing;
  }
};
