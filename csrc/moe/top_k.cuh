// A router's last step: one warp chooses a token's experts from its logits. choose.cu does only that. With few tokens
// the sort does it first, and with very few each block of the decode GEMMs repeats it. Both save a launch.
//
// Each group of ids belongs to 2^lane_bits neighbouring lanes, which take its ids in turn.
//
// Macros, both or none: LOGITS, their type; LOGITS_PER_LANE, the most ids that a lane holds.
#pragma once
#include "common/activation.cuh"
#include "common/warp.cuh"
#include "moe/routing.cuh"
#include "ptx/convert.cuh"
#include "ptx/tma.cuh"

#ifndef LOGITS
#define LOGITS f32
#define LOGITS_PER_LANE 0
#endif
constexpr bool CHOOSES = LOGITS_PER_LANE > 0;

// A key of zero marks an id that cannot be chosen, or not again.
template <int PER_LANE>
INLINE u32 largest_key(const u32 (&keys)[PER_LANE]) {
  u32 largest = 0;
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) largest = max(largest, keys[i]);
  return __reduce_max_sync(~0u, largest);
}

// Whether this lane's group is one of the best. Its score is its best id's, or with a correction the sum of two.
template <int PER_LANE>
INLINE bool is_group_kept(const Router& router, const u32 (&keys)[PER_LANE]) {
  u32 best = 0, second = 0;
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) second = max(second, min(best, keys[i])), best = max(best, keys[i]);
#pragma unroll 1
  for (int step = 1; step < 1 << router.lane_bits; step *= 2) {
    const u32 other_best = __shfl_xor_sync(~0u, best, step), other_second = __shfl_xor_sync(~0u, second, step);
    second = max(max(second, other_second), min(best, other_best)), best = max(best, other_best);
  }
  const u32 own = router.correction ? key_of(value_of(best) + value_of(second)) : best;
  int better = 0;
#pragma unroll 4
  for (int group = 0; group < router.groups; ++group) {
    const u32 other = __shfl_sync(~0u, own, group << router.lane_bits);
    better += other > own || (other == own && group < lane_index() >> router.lane_bits);
  }
  return better < router.kept_groups;
}

struct Chosen {
  int id;
  float weight;

  INLINE void store(const Routing& routing, int token) const {
    const int slot = token * routing.top_k + lane_index();
    if (lane_index() < routing.top_k) routing.ids[slot] = id, routing.weights[slot] = weight;
  }
};

// It is a weight, and so would come from DRAM.
INLINE void prefetch_correction(const Routing& routing) {
  const float* correction = routing.router.correction;
  if (correction && blockIdx.x == 0 && threadIdx.x * 32 < routing.known_ids)
    prefetch_line(correction + threadIdx.x * 32);
}

// Gives lane i the token's choice i, for the first `count`: best first, and the lower id of two equal ones. It finds
// their weights only if it WEIGHS, and `count` must then be all of them.
template <int PER_LANE, bool WEIGHS = true>
INLINE Chosen choose_experts(const Routing& routing, int token, int count) {
  const Router& router = routing.router;
  const int lane = lane_index(), lanes = 1 << router.lane_bits, group = lane >> router.lane_bits;
  const int first = group * router.group_size + (lane & (lanes - 1));
  const int end = min((group + 1) * router.group_size, routing.known_ids);
  const LOGITS* logits = static_cast<const LOGITS*>(router.logits) + i64(token) * routing.known_ids;
  auto id_at = [&](int i) { return first + i * lanes; };

  float values[PER_LANE], corrections[PER_LANE];
  u32 keys[PER_LANE];
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) {
    values[i] = widen(logits[min(id_at(i), end - 1)]);
    corrections[i] = router.correction ? router.correction[min(id_at(i), end - 1)] : 0.0f;
  }
  const bool is_padding = router.is_padding && router.is_padding[token];
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) keys[i] = id_at(i) < end ? key_of(values[i]) : 0;

  // Scores sort as their logits do, and renormalizing cancels the softmax's divisor. So most routers need less.
  float largest = 0.0f, divisor = 1.0f;
  if (!router.sigmoid && (WEIGHS || router.correction)) largest = value_of(largest_key(keys));
  if (!router.sigmoid && ((WEIGHS && !router.renormalizes) || router.correction)) {
    divisor = 0.0f;
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) divisor += keys[i] ? __expf(values[i] - largest) : 0.0f;
    divisor = sum_across_lanes(divisor);
  }
  auto score_of = [&](float logit) {
    const float power = __expf(router.sigmoid ? -logit : logit - largest);
    return __fdividef(router.sigmoid ? 1.0f : power, router.sigmoid ? 1.0f + power : divisor);
  };
  if (router.correction) {
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) keys[i] = keys[i] ? key_of(score_of(values[i]) + corrections[i]) : 0;
  }
  if (router.groups > 1 && !is_group_kept(router, keys)) {
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) keys[i] = 0;
  }

  u32 own_id = 0, own_key = 0;
#pragma unroll 1
  for (int choice = 0; choice < count; ++choice) {
    const u32 best = largest_key(keys);
    u32 id = ~0u;
#pragma unroll
    for (int i = PER_LANE - 1; i >= 0; --i) id = keys[i] == best ? id_at(i) : id;
    id = __reduce_min_sync(~0u, id);
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) keys[i] = id == id_at(i) ? 0 : keys[i];
    if (lane == choice) own_id = id, own_key = best;
  }

  float weight = 0.0f;
  if constexpr (WEIGHS) {
    if (lane < count) weight = score_of(router.correction ? widen(logits[own_id]) : value_of(own_key));
    if (router.renormalizes) weight = __fdividef(weight, sum_across_lanes(weight) + 1e-20f);
  }
  return is_padding ? Chosen{-1, 0.0f} : Chosen{int(own_id), weight * router.scale};
}

// One token's choices in shared memory, for a decode GEMM.
struct TopK {
  int ids[32];
  float weights[32];

  template <int PER_LANE>
  INLINE void choose(const Routing& routing, int token, int count) {
    const Chosen chosen = choose_experts<PER_LANE, !ACTIVATES>(routing, token, count);  // the second GEMM weighs
    ids[lane_index()] = chosen.id, weights[lane_index()] = chosen.weight;
  }

  // The routing of the token's slots, and of no others.
  INLINE Routing of_token(Routing routing, int token) {
    routing.ids = ids - token * routing.top_k, routing.weights = weights - token * routing.top_k;
    routing.wide_ids = false;
    return routing;
  }
};
