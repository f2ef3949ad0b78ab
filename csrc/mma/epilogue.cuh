// The mma.sync kernel's epilogue: it adds up the totals of the slices and the splits, applies the scales that serve all
// of K, and hands each thread's columns to ColumnEpilogue.
#pragma once
#include "common/epilogue.cuh"
#include "mma/tile.cuh"

constexpr int MESSAGES = BLOCK_N * BLOCK_M / 2;  // of a block, under split-K

// Slots number a lane's tokens as Totals does. The slices share them out: a slice's turn t is slot t * SLICES + slice.
struct Epilogue {
  static constexpr int SLOTS = 2 * MMAS_M, TURNS = ceil_div(SLOTS, SLICES);
  ColumnEpilogue<RUN> columns[HALVES];
  float token_scales[TURNS];

  static INLINE int token_of(const Work& work, int slot) {
    return work.tile.first_token + work.warp_token + slot / 2 * 8 + lane_index() % 4 * 2 + slot % 2;
  }

  INLINE void load(const Problem& problem, const Work& work) {
    const int first = work.tile.first_row + work.warp_row + lane_index() / 4 * RUN;
#pragma unroll
    for (int half = 0; half < HALVES; ++half) {
      columns[half] = {problem, work.tile, first + matrix_row(problem, half * COLUMNS)};
    }
#pragma unroll
    for (int turn = 0; turn < (PER_TOKEN ? TURNS : 0); ++turn) {
      const int token = min(token_of(work, turn * SLICES + work.slice), work.tile.end_token - 1);
      token_scales[turn] = problem.token_scales[token * problem.token_scale_row_stride];
    }
  }

  // Each slice adds the parts of its own tokens in the order of the slices, so the sum does not depend on timing.
  INLINE void run(const Arguments& arguments, const Work& work, Shared& shared, const Totals& totals,
                  bool signed_last) const {
    bool receives = false;
    if constexpr (SLICES > 1) {
      __syncthreads();  // the parts overwrite the stages
#pragma unroll
      for (int i = 0; i < SLOTS * MMAS_N; ++i) {
        const float* pair = totals[i / MMAS_N] + i % MMAS_N * 2;
        shared.parts[work.slice][i][work.thread] = {pair[0], pair[1]};
      }
      if constexpr (CAN_SPLIT) {
        receives = __syncthreads_or(signed_last);
      } else {
        __syncthreads();
      }
    }
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
      const int slot = turn * SLICES + work.slice, token = token_of(work, slot);
      if (slot >= SLOTS || token >= work.tile.end_token) continue;
      float sums[LANE_ROWS];
#pragma unroll
      for (int i = 0; i < LANE_ROWS; ++i) sums[i] = SLICES == 1 ? totals[turn][i] : 0.0f;
#pragma unroll
      for (int i = 0; i < (SLICES > 1 ? SLICES * MMAS_N : 0); ++i) {
        const int r = i % MMAS_N;
        const float2 part = shared.parts[i / MMAS_N][slot * MMAS_N + r][work.thread];
        sums[2 * r] += part.x, sums[2 * r + 1] += part.y;
      }
      if (arguments.splits() > 1) {
        const Mailbox<MMAS_N, SLICE_THREADS, MESSAGES> box(arguments.problem.workspace, arguments.split_k, work.split,
                                                           slot * MMAS_N * SLICE_THREADS + work.thread);
        if (!receives) {
          box.send(sums);
          continue;
        }
        box.add_received(sums);
      }
#pragma unroll
      for (int i = 0; i < (PER_TOKEN ? LANE_ROWS : 0); ++i) sums[i] *= token_scales[turn];
      store(arguments.problem, work.tile, token, sums);
    }
  }

  INLINE void store(const Problem& problem, const Tile& tile, int token, const float* sums) const {
    if constexpr (!GATED) {
      columns[0].store(problem, tile, token, sums);
    } else {
      OUTPUT* to = problem.out + i64(token) * (problem.n / 2) + columns[0].first;
      auto value = [&](int i) {
        return problem.experts.activation(columns[0].finish(i, sums[i]), columns[HALVES - 1].finish(i, sums[RUN + i]));
      };
      if constexpr (RUN > 1) {
        store_vector<RUN + RUN % 2>(to, value);
      } else {
        *to = narrow<OUTPUT>(value(0));
      }
    }
  }
};
