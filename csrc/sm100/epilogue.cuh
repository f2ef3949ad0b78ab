// The tcgen05 kernel's epilogue: scales that serve all of K, the bias, any activation and quantization, and the stores.
//
// Unless SWAPPED, a thread holds one token's results, so stores from registers would touch 32 rows each. A warp writes
// a box to shared memory instead, and TMA stores it. If SWAPPED, a warp's lanes are neighbours in a row of the output.
#pragma once
#include "quantize/token_fragment.cuh"
#include "sm100/mainloop.cuh"
#include "sm100/producers.cuh"

struct Epilogue {
  const Arguments& arguments;
  Shared& shared;
  const int warp;
  const Strip strip;
  float lane_factor, lane_bias;
  PipelineState<BOXES> boxes;

  // Loads all that `store` needs from global memory. Later, the loads would queue behind the stores.
  INLINE void prepare(const Tile& tile) {
    const Problem& problem = arguments.problem;
    auto row = [&](int i) { return min(weight_row(problem, tile, i), problem.n - 1); };
    auto factor = [&](int i) { return *tile.weight_scales_at(problem, problem.k_blocks, row(i)); };
    auto bias = [&](auto* biases, int i) {
      if constexpr (HAS_BIAS) return widen(biases[row(i)]);
      return 0.0f;
    };
    if constexpr (SWAPPED ? FACTORS : PER_TOKEN) {
      lane_factor = SWAPPED ? factor(strip.lane) : *token_scale(problem, tile, strip.lane);
    }
    if constexpr (SWAPPED) lane_bias = bias(tile.bias, strip.lane);
    if constexpr (COLUMN_FACTORS || COLUMN_BIASES) {
      ColumnTable& table = shared.epilogue.tables[warp];
      __syncwarp();  // the last tile's have been read
#pragma unroll
      for (int first = 0; first < STRIP; first += 32) {
        const int i = first + lane_index(), column = strip.first_column + Strip::offset(i);
        if (i >= STRIP) continue;
        if constexpr (COLUMN_FACTORS) table.factors[i] = SWAPPED ? *token_scale(problem, tile, column) : factor(column);
        if constexpr (COLUMN_BIASES) table.biases[i] = bias(tile.bias, column);
      }
      __syncwarp();
    }
  }

  INLINE float finish(const float* totals, int i) const {
    const ColumnTable& table = shared.epilogue.tables[warp];
    float value = totals[i];
    if constexpr (PER_TOKEN) value *= SWAPPED ? table.factors[i] : lane_factor;
    if constexpr (FACTORS) value *= SWAPPED ? lane_factor : table.factors[i];
    if constexpr (HAS_BIAS) value += SWAPPED ? lane_bias : table.biases[i];
    return value;
  }

  // Result `i` of the thread's PIECE.
  INLINE float result(const float* totals, int i) const {
    const float value = finish(totals, i);
    return GATED ? arguments.problem.experts.activation(value, finish(totals, STRIP - PIECE + i)) : value;
  }

  INLINE void store(const Tile& tile, float* totals) {
    if constexpr (SWAPPED) {
      store_row(tile, totals);
    } else if (tile.first_token + warp % 4 * 32 < tile.end_token) {
      const int token = tile.first_token + strip.lane, column = u32(tile.first_row) / SLABS + strip.first_column;
      if constexpr (QUANTIZES) {
        quantize(tile, token, column, totals);
      } else if constexpr (STAGED) {
#pragma unroll
        for (int first = 0; first < PIECE; first += BOX_BYTES / 2) {
          store_box<OUTPUT>(tile, token, column + first, [&](int word) {
            return narrow_pair<OUTPUT>(result(totals, first + 2 * word), result(totals, first + 2 * word + 1));
          });
        }
      } else if (token < tile.end_token) {
        store_token(token, column, totals);
      }
    }
  }

  // Waits until TMA has read all but the warp's latest PENDING boxes.
  template <int PENDING>
  INLINE void wait_for_stores() const {
    if constexpr (STAGED) tma_store_wait<PENDING>(), __syncwarp();
  }

  template <class T, class Word>
  INLINE void store_box(const Tile& tile, int token, int column, Word word) {
    constexpr int CHUNKS = BOX_BYTES / 16;
    const int width = u32(arguments.problem.n) / SLABS, first_token = tile.first_token + warp % 4 * 32;
    if (column >= width) return;
    uint4 chunks[CHUNKS];
#pragma unroll
    for (int i = 0; i < CHUNKS; ++i) chunks[i] = {word(4 * i), word(4 * i + 1), word(4 * i + 2), word(4 * i + 3)};
    if (GROUPED && first_token + 32 > tile.end_token) {  // the rows below are another expert's
      uint4* to = reinterpret_cast<uint4*>(reinterpret_cast<T*>(arguments.problem.out) + i64(token) * width + column);
#pragma unroll
      for (int i = 0; i < CHUNKS; ++i) {
        if (token < tile.end_token && column + i * int(16 / sizeof(T)) < width) to[i] = chunks[i];
      }
      return;
    }
    u8* box = shared.boxes[warp][boxes.stage];
    boxes.advance();
    wait_for_stores<BOXES - 1>();
#pragma unroll
    for (int i = 0; i < CHUNKS; ++i) {
      *reinterpret_cast<uint4*>(box + swizzle<BOX_BYTES>(lane_index() * BOX_BYTES + 16 * i)) = chunks[i];
    }
    fence_proxy_async();
    __syncwarp();
    if (elect_one()) tma_store_2d(arguments.out, column, first_token, shared_address(box)), tma_store_commit();
  }

  // The tile's results are one K block of the next GEMM's input, and warps w and w + 4 hold half of it each.
  INLINE void quantize(const Tile& tile, int token, int column, float* totals) {
    constexpr int RUN = MX ? 32 : PIECE, RUNS = ceil_div(PIECE, RUN);
    float maxima[RUNS], inverses[RUNS];
#pragma unroll
    for (int i = 0; i < PIECE; ++i) {
      totals[i] = result(totals, i);
      maxima[i / RUN] = max_or_nan(i % RUN ? maxima[i / RUN] : MX ? 0.0f : SMALLEST_MAXIMUM, fabsf(totals[i]));
    }
    const Experts& experts = arguments.problem.experts;
    float* scale = experts.out_scales + i64(u32(column) / BLOCK_K) * experts.out_scale_stride + token;
    if constexpr (MX) {
      u32 exponents = 0;
#pragma unroll
      for (int run = 0; run < RUNS; ++run) {
        const u32 exponent = exponent_of<true>(maxima[run]);
        inverses[run] = inverse_of(exponent), exponents |= exponent << 8 * run;
      }
      if (token < tile.end_token) reinterpret_cast<u16*>(scale)[warp / 4] = exponents;
    } else {
      sync_threads_at(FIRST_QUARTER_BARRIER + warp % 4, 64);  // the other warp has read the last tile's
      shared.epilogue.maxima[threadIdx.x] = maxima[0];
      sync_threads_at(FIRST_QUARTER_BARRIER + warp % 4, 64);
      const float found = scale_for<INPUT>(max_or_nan(maxima[0], shared.epilogue.maxima[threadIdx.x ^ TENSOR_LANES]));
      inverses[0] = reciprocal(found);
      if (token < tile.end_token && warp < 4) *scale = found;
    }
    store_box<u8>(tile, token, column, [&](int word) {
      const float *v = totals + 4 * word, r = inverses[4 * word / RUN];
      return narrow_codes<INPUT>(v[0] * r, v[1] * r, v[2] * r, v[3] * r);
    });
  }

  // Straight from registers, which works for any type and any N.
  INLINE void store_token(int token, int column, const float* totals) const {
    const Problem& problem = arguments.problem;
    OUTPUT* to = problem.out + i64(token) * problem.n + column;
#pragma unroll
    for (int first = 0; first < STRIP; first += OUT_VECTOR) {
      if (first >= problem.n - column) return;
      auto value = [&](int i) { return added(to + first + i, finish(totals, first + i)); };
      if constexpr (OUT_VECTOR == 8) {
        store_vector<8>(to + first, value);
      } else {
        to[first] = narrow<OUTPUT>(value(0));
      }
    }
  }

  // One weight row's results, for a strip of tokens.
  INLINE void store_row(const Tile& tile, const float* totals) const {
    const Problem& problem = arguments.problem;
    const int row = tile.first_row + strip.lane, token = tile.first_token + strip.first_column;
    if (row >= problem.n) return;
    OUTPUT* to = problem.out + i64(token) * problem.n + row;
#pragma unroll
    for (int i = 0; i < STRIP; ++i, to += problem.n) {
      if (i < tile.end_token - token) *to = narrow<OUTPUT>(added(to, finish(totals, i)));
    }
  }

  static INLINE float added(const OUTPUT* to, float value) { return ACCUMULATE ? widen(*to) + value : value; }
};
