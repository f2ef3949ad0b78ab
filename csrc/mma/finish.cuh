// Adding up the crews' totals, and storing them with the bias.
#pragma once
#include "mma/tile.cuh"

// A lane's RUN columns of the output.
struct Columns {
  int first;
  float biases[RUN];

  INLINE Columns(const Problem& problem, const Work& work)
      : first(work.first_row + work.warp_row + lane_index() / 4 * RUN) {
    [&](auto* bias) {
      if constexpr (!same<BIAS, none>) {
#pragma unroll
        for (int i = 0; i < RUN; ++i) biases[i] = widen(bias[min(first + i, problem.n - 1)]);
      }
    }(problem.bias);
  }

  // `slot` numbers the lane's tokens as Totals does. ALIGNED_OUT promises rows of whole, aligned eights.
  INLINE void store(const Problem& problem, const Work& work, int slot, const float (&sums)[RUN]) const {
    const int token = work.first_token + work.warp_token + slot / 2 * 8 + lane_index() % 4 * 2 + slot % 2;
    if (token >= problem.tokens.rows || first >= problem.n) return;
    OUTPUT* to = problem.out + i64(token) * problem.n + first;
    auto value = [&](int i) {
      const float result = same<BIAS, none> ? sums[i] : sums[i] + biases[i];
      return ACCUMULATE ? widen(to[i]) + result : result;
    };

    if constexpr (ALIGNED_OUT) {
      constexpr int WORDS = RUN * sizeof(OUTPUT) / 4;
      struct alignas(4 * least(WORDS, 4)) Vector { u32 words[WORDS]; } vector;
#pragma unroll
      for (int i = 0; i < WORDS; ++i) {
        vector.words[i] = same<OUTPUT, f32> ? __float_as_uint(value(i))
                                            : narrow_pair<OUTPUT>(value(2 * i), value(2 * i + 1));
      }
      *reinterpret_cast<Vector*>(to) = vector;
    } else {
#pragma unroll
      for (int i = 0; i < RUN; ++i) {
        if (first + i < problem.n) to[i] = narrow<OUTPUT>(value(i));
      }
    }
  }
};

// The crews share out the tokens, and each adds the parts of its own in the order of the crews.
INLINE void finish(const Problem& problem, const Work& work, Shared& shared, const Totals& totals) {
  constexpr int SLOTS = 2 * TOKEN_TILES;
  const Columns columns(problem, work);
  if constexpr (SPLITS == 1) {
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) columns.store(problem, work, slot, totals[slot]);
  } else {
    __syncthreads();  // the parts overwrite the rings
#pragma unroll
    for (int i = 0; i < SLOTS * ROW_TILES; ++i) {
      const float* pair = totals[i / ROW_TILES] + i % ROW_TILES * 2;
      shared.parts[work.split][i][work.thread] = {pair[0], pair[1]};
    }
    __syncthreads();
    for (int slot = work.split; slot < SLOTS; slot += SPLITS) {
      float sums[RUN] = {};
#pragma unroll
      for (int i = 0; i < SPLITS * ROW_TILES; ++i) {
        const int r = i % ROW_TILES;
        const float2 part = shared.parts[i / ROW_TILES][slot * ROW_TILES + r][work.thread];
        sums[2 * r] += part.x, sums[2 * r + 1] += part.y;
      }
      columns.store(problem, work, slot, sums);
    }
  }
}
