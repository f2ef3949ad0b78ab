// The epilogue that all GEMM kernels share: it turns FP32 sums into stored results, with their factor and bias.
//
// Macros: those of problem.cuh; OUT_VECTOR, a power of two that divides N; FACTORS, if the packed scales are followed
// by one more factor for each weight row, which serves all its K blocks.
#pragma once
#include "common/problem.cuh"
#include "ptx/convert.cuh"

constexpr bool HAS_BIAS = !same<BIAS, none>;

// For the RUN neighbouring columns of the output that one thread holds. Constructing it starts the loads of their
// factors and biases, so a kernel with registers to spare does that before its main loop.
template <int RUN>
struct ColumnEpilogue {
  int first;
  float factors[RUN], biases[RUN];

  ColumnEpilogue() = default;

  INLINE ColumnEpilogue(const Problem& problem, const Tile& tile, int first) : first(first) {
    if constexpr (FACTORS) {  // they go on for a tile's width past the last row, so they need no check
      using Factors = Vector<float, RUN>;
      const Factors loaded = *reinterpret_cast<const Factors*>(tile.weight_scales_at(problem, problem.k_blocks, first));
#pragma unroll
      for (int i = 0; i < RUN; ++i) factors[i] = loaded.values[i];
    }
    [&](auto* bias) {
      if constexpr (HAS_BIAS) {
#pragma unroll
        for (int i = 0; i < RUN; ++i) biases[i] = widen(bias[min(first + i, problem.n - 1)]);
      }
    }(tile.bias);
  }

  // The result for a sum of column `i`.
  INLINE float finish(int i, float sum) const {
    if constexpr (FACTORS) sum *= factors[i];
    return HAS_BIAS ? sum + biases[i] : sum;
  }

  // Finishes one token's sums and stores them straight from registers.
  INLINE void store(const Problem& problem, const Tile& tile, int token, const float* sums) const {
    if (token >= tile.end_token || first >= problem.n) return;
    OUTPUT* to = problem.out + i64(token) * problem.n + first;
    auto value = [&](int i) { return ACCUMULATE ? widen(to[i]) + finish(i, sums[i]) : finish(i, sums[i]); };

    if constexpr (RUN > 1 && OUT_VECTOR % RUN == 0) {
      store_vector<RUN>(to, value);
    } else {
#pragma unroll
      for (int i = 0; i < RUN; ++i) {
        if (first + i < problem.n) to[i] = narrow<OUTPUT>(value(i));
      }
    }
  }
};
