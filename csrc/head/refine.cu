// Finds each token's likeliest ids among logits that came from 8-bit weights, and computes those again from the
// unquantized rows, in FP32 and in place.
//
// Runs of 32 ids, one cache line of logits each, are dealt to GROUPS blocks in turn:
//
//   ids      0-31   32-63   ...   224-255   256-287   ...   4096-4127   ...
//   block     0       1              7         0                0
//   warp      0       0              0         1                0
//
// A thread keeps the best two of the ids that it meets, and its block redoes the best PICKS of all that its threads
// have kept. So the two highest logits are always redone, and likely ids that are neighbours, as the digits are, never
// meet in one thread. A block reads and writes only its own ids, and needs no word from another.
//
// Of equal logits the lower id wins. NaN and minus infinity are never picked. No loop's length depends on a value.
//
// Macros: VALUE, the type of the tokens, the weight and the bias; ALIGNED, if their rows can be read in vectors;
// GROUPS, THREADS, PICKS.
#include "common/warp.cuh"
#include "ptx/convert.cuh"
#include "ptx/grid.cuh"
#include "quantize/load_eight.cuh"

constexpr int WARPS = THREADS / 32, STRIDE = GROUPS * THREADS, WORDS = 2 * sizeof(VALUE);
constexpr int AT_ONCE = 40;  // loads that a thread has in flight, which cover 163,840 ids
constexpr u32 NO_ID = ~0u;
static_assert(WARPS <= 32, "one warp merges the lists of all");

struct Arguments {
  float* logits;        // [tokens][n]
  const VALUE* tokens;  // [tokens][stride]
  const VALUE* weight;  // [n][k]
  const VALUE* bias;    // or null
  i64 stride;
  int n, k;
  int vocabulary;  // the ids from here to n are padding
};

// A greater logit has a greater rank. Every real candidate's is above zero.
struct alignas(8) Candidate {
  u32 rank = 0, id = NO_ID;
};

INLINE Candidate candidate_of(float logit, u32 id) { return id == NO_ID ? Candidate{} : Candidate{key_of(logit), id}; }

INLINE Candidate best_in_warp(Candidate own) {
  const u32 rank = __reduce_max_sync(~0u, own.rank);
  return {rank, __reduce_min_sync(~0u, own.rank == rank ? own.id : NO_ID)};
}

// The best two of the ids `start`, `start + STRIDE` and so on.
INLINE void scan(const float* logits, int start, int end, Candidate& best, Candidate& second) {
  const float lowest = __uint_as_float(0xff800000u);
  float high = lowest, low = lowest;
  u32 high_id = NO_ID, low_id = NO_ID;
#pragma unroll 1
  for (int first = start; first < end; first += AT_ONCE * STRIDE) {
    float values[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) values[i] = i * STRIDE < end - first ? (logits + first)[i * STRIDE] : lowest;
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      const u32 id = first + i * STRIDE;
      const bool beats_high = values[i] > high, beats_low = values[i] > low;
      low = beats_high ? high : beats_low ? values[i] : low;
      low_id = beats_high ? high_id : beats_low ? id : low_id;
      high = beats_high ? values[i] : high;
      high_id = beats_high ? id : high_id;
    }
  }
  best = candidate_of(high, high_id), second = candidate_of(low, low_id);
}

// Gives every thread the block's picks. Each warp lists its own best in order, and then each warp merges all the lists.
INLINE void pick(Candidate best, Candidate second, u32 (&ids)[PICKS]) {
  __shared__ alignas(8) uint2 lists[PICKS][WARPS];
  const int lane = lane_index();
#pragma unroll
  for (int place = 0; place < PICKS; ++place) {
    const Candidate winner = best_in_warp(best);
    if (lane == 0) lists[place][threadIdx.x / 32] = {winner.rank, winner.id};
    if (best.id == winner.id) best = second, second = {};
  }
  __syncthreads();
  int taken = 0;
#pragma unroll
  for (int place = 0; place < PICKS; ++place) {
    const uint2 next = lists[taken][lane % WARPS];
    ids[place] = best_in_warp({next.x, next.y}).id;
    taken += next.y == ids[place];
  }
}

extern "C" __global__ __launch_bounds__(THREADS, ALIGNED&& WORDS == 4 ? 2 : 1) void head_refine(
    const __grid_constant__ Arguments arguments) {
  __shared__ alignas(4) float partial_sums[PICKS][WARPS];
  const int k = arguments.k, lane = lane_index(), warp = threadIdx.x / 32;
  const i64 token = blockIdx.y;
  float* logits = arguments.logits + token * arguments.n;
  const VALUE* x = arguments.tokens + token * arguments.stride;
  wait_for_previous_kernel();
  release_next_kernel();

  Candidate best, second;
  scan(logits, (warp * GROUPS + blockIdx.x) * 32 + lane, arguments.vocabulary, best, second);
  u32 ids[PICKS];
  pick(best, second, ids);

  // A thread takes eight columns of every picked row, so that all the rows come from DRAM together.
  float sums[PICKS] = {};
#pragma unroll 1
  for (int column = 8 * threadIdx.x; column < k; column += 8 * THREADS) {
    u32 values[WORDS] = {}, weights[PICKS][WORDS] = {};
    load_eight<ALIGNED>(values, x, column, k);
#pragma unroll
    for (int p = 0; p < PICKS; ++p) {
      load_eight<ALIGNED>(weights[p], arguments.weight + i64(ids[p] == NO_ID ? 0 : ids[p]) * k, column, k);
    }
#pragma unroll
    for (int i = 0; i < 8 * PICKS; ++i) {
      sums[i / 8] = fmaf(widen_element<VALUE>(values, i % 8), widen_element<VALUE>(weights[i / 8], i % 8), sums[i / 8]);
    }
  }
  u32 id = NO_ID;  // that this warp finishes
#pragma unroll
  for (int p = 0; p < PICKS; ++p) {
    const float sum = sum_across_lanes(sums[p]);
    if (lane == 0) partial_sums[p][warp] = sum;
    if (warp == p) id = ids[p];
  }
  const float bias = arguments.bias && id != NO_ID ? widen(arguments.bias[id]) : 0.0f;
  __syncthreads();
  if (id == NO_ID) return;
  const float sum = sum_across_lanes(lane < WARPS ? partial_sums[warp][lane] : 0.0f);
  if (lane == 0) logits[id] = sum + bias;
}
