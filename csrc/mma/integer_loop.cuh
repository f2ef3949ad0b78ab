// The main loop for INT8 with a scale a row and a scale a token. The tensor cores keep the sums, exactly, over all of
// K.
//
// A K block is four steps of 32 columns, and registers hold the operands of two. Each step's are loaded while the step
// before is multiplied. That holds across K blocks too, so a warp that leaves the barrier has MMAs ready to issue.
#pragma once
#include "mma/mainloop.cuh"

template <int PAIRS = ceil_div(MMAS_M, 2)>  // of token tiles, which one ldmatrix loads
struct IntegerLoop {
  static_assert(2 * PAIRS == MMAS_M);

  struct Operands {
    u32 weights[MMAS_N][4], tokens[PAIRS][4];
  };

  int sums[MMAS_M][MMAS_N][4] = {};
  Operands operands[2] = {};  // the step before the first multiplies zeros
  u32 weights_at, tokens_at;
  Totals totals;

  INLINE IntegerLoop(const Problem&, const Work& work) : weights_at(first_weight_place(work)) {
    const int lane = lane_index();
    tokens_at = kept(token_place(work.warp_token + lane / 16 * 8 + lane % 8, lane / 8 % 2 * 16));
  }

  template <class Between>
  INLINE void add_steps(const Stages& stages, int stage, Between between) {
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      load(operands[step % 2], stages, stage, 32 * step);
      between(step);
      multiply(operands[1 - step % 2]);
    }
  }

  INLINE void add_k_block(const Stages& stages, int stage, int) {
    add_steps(stages, stage, [](int) {});
  }

  INLINE const Totals& finish() {
    multiply(operands[1]);
#pragma unroll
    for (int i = 0; i < MMAS_M * MMAS_N * 4; ++i) {
      const int tile = i / 4 / MMAS_N, r = i / 4 % MMAS_N;
      totals[2 * tile + i % 2][2 * r + i % 4 / 2] = float(sums[tile][r][i % 4]);
    }
    return totals;
  }

  INLINE void load(Operands& to, const Stages& stages, int stage, u32 column) const {
    const u32 weights = shared_address(stages.weights[stage]) + (weights_at ^ column);
    const u32 tokens = shared_address(stages.tokens[stage]) + (tokens_at ^ column);
#pragma unroll
    for (int r = 0; r < MMAS_N; ++r) ldmatrix_x4(to.weights[r], weights + lane_row(2 * r) * BLOCK_K);
#pragma unroll
    for (int pair = 0; pair < PAIRS; ++pair) ldmatrix_x4(to.tokens[pair], tokens + pair * 16 * BLOCK_K);
  }

  // Back and forth over the rows, so that each MMA shares an operand with the one before.
  INLINE void multiply(const Operands& from) {
#pragma unroll
    for (int i = 0; i < MMAS_M * MMAS_N; ++i) {
      const int tile = i / MMAS_N, r = tile % 2 ? MMAS_N - 1 - i % MMAS_N : i % MMAS_N;
      const u32* tokens = from.tokens[tile / 2] + tile % 2 * 2;
      mma<s8>(sums[tile][r], from.weights[r], {tokens[0], tokens[1]});
    }
  }
};
