// Low-rank adapters (LoRA), of which each token has its own or none. They add (x A') B' to a layer's result:
//
//    shrink.cu             the layer's GEMM          expand.cu
//    h = x A'      ---->   out = x W'        ---->   out += h B'
//
// A layer that joins several projections has one A and one B for each such part, and each part has its run of the
// result's columns. A block of either kernel takes a tile of tokens that share an adapter.
//
// Macros: INPUT, a 16-bit type; RANK, a multiple of 8; THREADS.
#pragma once
#include "common/types.cuh"

constexpr int TILE_TOKENS = 32, MOST_PARTS = 8, WARPS = THREADS / 32;

// The tokens, in groups by their adapter. It changes from one replay of a CUDA graph to the next.
struct Assignment {
  const int* order;     // the tokens of one group after another
  const int* starts;    // [groups + 1], where each group begins in `order`
  const int* adapters;  // [groups], negative for the tokens that have none, and for the unused groups at the end
  int groups;
  int m;
};

// Group i has the tiles from number i + starts[i] / TILE_TOKENS on. That leaves room for the ragged last tile of each
// group before it, so some numbers have no tile. Each warp looks up its block's number for itself.
struct Tile {
  int adapter = -1, count = 0;
  int own_token = -1;  // the lane's. Past the tile's end it is negative.

  INLINE Tile(const Assignment& assignment, int number) {
    const int lane = lane_index();
    for (int first = 0; first < assignment.groups; first += 32) {
      const int group = min(first + lane, assignment.groups - 1), its_adapter = assignment.adapters[group];
      const int start = assignment.starts[group], end = min(assignment.starts[group + 1], assignment.m);
      const int begin = start + (number - group - start / TILE_TOKENS) * TILE_TOKENS;
      if (const u32 finder =
              __reduce_max_sync(~0u, its_adapter >= 0 && start <= begin && begin < end ? lane + 1u : 0u)) {
        const int place = __shfl_sync(~0u, begin, finder - 1) + lane;
        adapter = __shfl_sync(~0u, its_adapter, finder - 1);
        count = __shfl_sync(~0u, min(end - begin, TILE_TOKENS), finder - 1);
        if (lane < count) own_token = assignment.order[place];
        if (own_token >= assignment.m) own_token = -1;
        return;
      }
    }
  }

  INLINE int token(int place) const { return __shfl_sync(~0u, own_token, place); }
};
