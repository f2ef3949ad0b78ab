// The swapped kernel's split-K reduction and epilogue, for one consumer warp.
//
// Both go in rounds of tokens. stmatrix transposes a warpgroup's round into a box in shared memory, which TMA stores.
// Under split-K, round r belongs to the block whose split index is r % SPLITS. The others write their registers
// straight into its inbox, and it adds the parts in the order of their split index, so the sum does not depend on
// timing.
#pragma once
#include "common/epilogue.cuh"
#include "ptx/ldmatrix.cuh"
#include "sm90/swapped_weights.cuh"

struct Epilogue {
  static constexpr int QUADS = ROUND / 8;  // of a thread's totals, in a whole round
  static constexpr int quads_in(int round) { return min_of(QUADS, VALUES / 4 - round * QUADS); }

  Shared& shared;
  const int warp;
  int turn = 0;  // of the two staging boxes

  INLINE float4& inbox(int round, int owner, int sender, int quad) const {
    return shared.idle.inbox[round / SPLITS][sender - (sender > owner)][quad][threadIdx.x];
  }

  // Waits until the stages are idle in every block of the cluster, and sends the rounds that belong to the others.
  INLINE void send(const float (&totals)[VALUES], int split) const {
    u32 expected = 0;
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) expected += round % SPLITS == split ? quads_in(round) : 0;
    if (lane_index() == 0) shared.arrived[warp].arrive_expecting(expected * (SPLITS - 1) * 32 * sizeof(float4));
    if (lane_index() < SPLITS) shared.all_idle.arrive_at(lane_index(), Reads{0});
    shared.all_idle.wait(0);
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      const int owner = round % SPLITS;
      if (owner == split) continue;
#pragma unroll
      for (int quad = 0; quad < quads_in(round); ++quad) {
        const float* v = totals + 4 * (round * QUADS + quad);
        store_to_peer(owner, &inbox(round, owner, split, quad), {v[0], v[1], v[2], v[3]}, shared.arrived[warp]);
      }
    }
    shared.arrived[warp].wait(0);
  }

  INLINE void add_received(float* v, int round, int quad) const {
    const int owner = round % SPLITS;
    float4 sum;
#pragma unroll
    for (int s = 0; s < SPLITS; ++s) {
      const float4 part = s == owner ? float4{v[0], v[1], v[2], v[3]} : inbox(round, owner, s, quad);
      sum = s == 0 ? part : float4{sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
    }
    v[0] = sum.x, v[1] = sum.y, v[2] = sum.z, v[3] = sum.w;
  }

  INLINE void store(const Arguments& arguments, const Share& share, float (&totals)[VALUES]) {
    const Problem& problem = arguments.problem;
    const Tile tile = Tiles(problem)[share.index];
    const int lane = kept(lane_index()), consumer = warp / 4;  // or addresses are held through the main loop
    const ColumnEpilogue<1> columns[2] = {
        {problem, tile, min(tile.first_row + 16 * warp + lane / 4, problem.n - 1)},
        {problem, tile, min(tile.first_row + 16 * warp + 8 + lane / 4, problem.n - 1)}};
    const u32 place = swizzle((lane / 16 * 8 + lane % 8) * BLOCK_K + warp % 4 * 32 + lane / 8 % 2 * 16);
    const bool issues = threadIdx.x % 128 == 0;
    if (share.is_split()) {
      send(totals, share.first_k_block);
    } else if (share.is_last) {
      sync_threads_at(1, 32 * WARPS);
    }
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      const int first_token = tile.first_token + round * ROUND;
      if (first_token >= tile.end_token || (share.is_split() && round % SPLITS != share.first_k_block)) continue;
      float* values = totals + 4 * QUADS * round;
      if (share.is_split()) {
#pragma unroll
        for (int quad = 0; quad < quads_in(round); ++quad) add_received(values + 4 * quad, round, quad);
      }
      const u32 box =
          shared_address(share.is_last ? shared.idle.boxes[consumer][round] : shared.staging[consumer][turn]);
#pragma unroll
      for (int j = 0; j < quads_in(round) / 2; ++j) {
        u32 pairs[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float* v = values + 8 * j + 2 * i;
          pairs[i] = narrow_pair<OUTPUT>(columns[i % 2].finish(0, v[0]), columns[i % 2].finish(0, v[1]));
        }
        stmatrix_x4_transposed(box + place + 16 * j * BLOCK_K, pairs);
      }
      fence_proxy_async();
      if (issues && !share.is_last) tma_store_wait<0>();  // the other staging box, which the next round writes
      sync_threads_at(2 + consumer, 128);
      if (issues) {
#pragma unroll
        for (int j = 0; j < quads_in(round) / 2; ++j) {
          tma_store_2d(arguments.out, tile.first_row + 64 * consumer, first_token + 16 * j, box + 16 * j * BLOCK_K);
        }
        tma_store_commit();
      }
      turn ^= 1;
    }
    if (issues && share.is_last) tma_store_wait<0>();
  }
};
