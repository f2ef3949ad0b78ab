// The decode kernel's epilogue. The operands are swapped, so a thread holds a few tokens of single output columns.
#pragma once
#include "common/epilogue.cuh"
#include "sm90/decode_tile.cuh"

struct Epilogue {
  ColumnEpilogue<1> columns[WGMMAS][2];

  INLINE Epilogue(const Problem& problem, const Tile& tile, int warp) {
#pragma unroll
    for (int i = 0; i < 2 * WGMMAS; ++i) {
      columns[i / 2][i % 2] = {problem, tile, weight_row<BLOCK_N>(problem, tile, row_of(warp, i / 2, i % 2))};
    }
  }

  static INLINE int token_of(int i) { return i / 4 * 8 + lane_index() % 4 * 2 + i % 2; }

  // With a gate, the same rows of the up projection are in the thread's second half of each wgmma, or with HALVES in
  // the second wgmma.
  static constexpr int TO_UP = HALVES ? VALUES / 2 : 2;
  static INLINE bool is_gate(int v) { return !GATED || v / TO_UP % 2 == 0; }

  INLINE float finish(int v, float sum) const { return columns[v / (BLOCK_M / 2)][v / 2 % 2].finish(0, sum); }

  INLINE void store(const Problem& problem, const Tile& tile, const float (&totals)[VALUES]) const {
#pragma unroll
    for (int v = 0; v < VALUES; ++v) {
      if (SPLITS > 2 && v % 8 == 0) __syncwarp();  // or all addresses are worked out at once, and spill
      const ColumnEpilogue<1>& column = columns[v / (BLOCK_M / 2)][v / 2 % 2];
      const int token = tile.first_token + token_of(v % (BLOCK_M / 2));
      if constexpr (!ACTIVATES) {
        column.store(problem, tile, token, totals + v);
      } else if (is_gate(v) && token < tile.end_token && column.first < problem.n) {
        const float up = GATED ? finish((v + TO_UP) % VALUES, totals[(v + TO_UP) % VALUES]) : 0.0f;
        const int place = GATED && !HALVES ? column.first / 16 * 8 + column.first % 8 : column.first;
        problem.out[i64(token) * (problem.n >> GATED) + place] =
            narrow<OUTPUT>(problem.experts.activation(finish(v, totals[v]), up));
      }
    }
  }

  // Under SlotSumScheduler: adds one slot's results, times the router's weight, to its token's.
  INLINE void add_weighted(float (&sums)[VALUES], const float (&totals)[VALUES], float weight) const {
#pragma unroll
    for (int v = 0; v < VALUES; ++v) sums[v] = fmaf(finish(v, totals[v]), weight, sums[v]);
  }

  // Stores those sums, whose one token is the tile's first.
  static INLINE void store_sums(const Problem& problem, int token, int first_row, int warp,
                                const float (&sums)[VALUES]) {
#pragma unroll
    for (int i = 0; i < 2 * WGMMAS; ++i) {
      const int column = first_row + row_of(warp, i / 2, i % 2);
      if (token_of(0) > 0 || column >= problem.n) continue;
      problem.out[i64(token) * problem.n + column] = narrow<OUTPUT>(sums[i / 2 * BLOCK_M / 2 + i % 2 * 2]);
    }
  }
};
