// The mma.sync kernel's main loop: one warp's work on one K block.
//
// The warp holds its weights for a span of K in registers, and takes the tokens past them in rounds of a few tiles.
// Each result is summed over the span by the tensor cores, then scaled and added to its FP32 total. Scales that serve
// all of K are left to the epilogue, but the addition stays: FP8 tensor cores keep only about 14 bits of a sum.
//
// Row g + 8h of the warp's tile r of weights is weight row g * RUN + lane_row(2r + h), so a lane ends with
// neighbouring columns of the output and can store them as one vector.
#pragma once
#include "mma/tile.cuh"
#include "ptx/ldmatrix.cuh"
#include "ptx/mma.cuh"
#include "ptx/mma_scaled.cuh"
#include "ptx/widen.cuh"

constexpr bool WIDENS_TOKENS = WIDENED && same<Token, s8>;
using Operand = Conditional<same<Token, f32>, bf16, Conditional<WIDENS_TOKENS, f16, Token>>;
using Accumulator = Conditional<same<Operand, s8>, int, float>;
constexpr int TERMS = same<Token, f32> ? 3 : 1;     // operands that add up to a token
constexpr int SPAN = MX && WIDENED ? 32 : BLOCK_K;  // the columns of weights that a warp holds at once
constexpr int DEPTH = 32 / sizeof(Operand), STEPS = SPAN / DEPTH;
constexpr int BATCH = gcd(MMAS_M, ceil_div(4, MMAS_N));  // token tiles a round: four sums hide the latency
constexpr int ROUNDS = MMAS_M / BATCH;
static_assert(!BLOCK_SCALED || same<Operand, e4m3>);

// With 128 totals, or 64 and short spans, ptxas starts so many rounds at once that it spills. It cannot move work out
// of a loop, so every FENCE rounds one is the body of a loop that runs once. A round then loads the next one's tokens.
constexpr int FENCE = MX && LANE_ROWS * MMAS_M >= 32 ? ROUNDS : LANE_ROWS * MMAS_M < 64 ? 0 : SCALE_RUN == 1 ? 1 : 2;

// Aligned to 16 bytes, or to all of `to` if that is less.
template <int COUNT, class T>
INLINE void read(T (&to)[COUNT], const void* stage, u32 place) {
  const auto vector = *reinterpret_cast<const Vector<T, COUNT>*>(static_cast<const u8*>(stage) + place);
#pragma unroll
  for (int i = 0; i < COUNT; ++i) to[i] = vector.values[i];
}

// RTX 50 cards are reported to run the plain FP8 instruction at half the rate of the one with scales of 1.
template <class Sum>
INLINE void multiply(Sum (&d)[4], const u32 (&a)[4], const u32 (&b)[2]) {
  if constexpr (BLOCK_SCALED && same<Sum, float>) {
    mma_scaled<0>(d, a, b, 127, 127);
  } else {
    mma<Operand>(d, a, b);
  }
}

// Where in a stage this lane's address for an ldmatrix of weights starts.
INLINE u32 first_weight_place(const Work& work) {
  const int lane = lane_index();
  return kept(weight_place(work.warp_row + lane % 8 * RUN + lane / 8 % 2 * lane_row(1), lane / 16 * 16));
}

struct Mainloop {
  using Weights = u32[STEPS][MMAS_N][4];
  using TokenPair = u32[2][TERMS][2];  // two steps of one tile

  Totals totals = {};
  Accumulator empty[4];
  u32 weights_at, tokens_at, weight_scales_at, token_scales_at;  // where in a stage this lane starts to read
  int never_negative;                                            // which the compiler does not know

  INLINE Mainloop(const Problem& problem, const Work& work) : never_negative(problem.tail_bytes) {
    const int lane = lane_index();
    empty_sums(empty);
    weights_at = first_weight_place(work);
    tokens_at = kept(WIDENED ? token_place(work.warp_token + lane / 4, lane % 4 * 4 * sizeof(Token))
                             : token_place(work.warp_token + lane % 8, lane / 8 * 16));
    weight_scales_at = kept((work.warp_row + lane / 4 * RUN) / SCALE_RUN * 4);
    token_scales_at = kept((work.warp_token + (MX && BLOCK_SCALED ? lane / 4 : lane % 4 * 2)) / TOKEN_RUN * 4);
  }

  INLINE void add_k_block(const Stages& stages, int stage, int token_stage) {
    constexpr int OF_HALF = ceil_div(RUN, SCALE_RUN);
    u32 stored[HALVES * OF_HALF];
#pragma unroll
    for (int half = 0; half < (FACTORS ? 0 : HALVES); ++half) {
      u32 words[OF_HALF];
      read(words, stages.weight_scales[stage] + half * WEIGHT_SCALES / 2, weight_scales_at);
#pragma unroll
      for (int i = 0; i < OF_HALF; ++i) stored[half * OF_HALF + i] = words[i];
    }
    if constexpr (MX_TOKENS) {
      add_runs(stored, stages.weights[stage], stages.tokens[token_stage], stages.token_scales[token_stage]);
      return;
    }
    float common[1] = {1.0f};  // the scale of all the warp's tokens, if they share one
    if constexpr (TOKEN_SCALE_ROWS > 1) read(common, stages.token_scales[token_stage], token_scales_at);
#pragma unroll
    for (int span = 0; span < BLOCK_K / SPAN; ++span) {
      Weights a;
      load_weights(a, stages.weights[stage], span * SPAN);
      float scales[LANE_ROWS];
#pragma unroll
      for (int i = 0; i < LANE_ROWS; ++i) {
        const u32& word = stored[i * OF_HALF / RUN];
        scales[i] = FACTORS ? 1.0f : MX ? widen_exponent(word, span) : __uint_as_float(word);
        if constexpr (TOKEN_SCALE_ROWS > 1) scales[i] *= common[0];
      }
      add_span(a, scales, stages.tokens[token_stage], stages.token_scales[token_stage], span * SPAN);
    }
  }

  INLINE const Totals& finish() const { return totals; }

  // With MXFP8 on both sides each step is one run, and has its own byte of each row's word of exponents.
  INLINE void add_runs(const u32* weight_words, const u8* weights, const u8* tokens, const float* token_scales) {
    Weights a;
    load_weights(a, weights, 0);
#pragma unroll
    for (int tile = 0; tile < MMAS_M; ++tile) {
      do {
        TokenPair b[2];
        u32 token_words[BLOCK_SCALED ? 1 : 2];
        load_tokens(b[0], tokens, tile, 0);
        load_tokens(b[1], tokens, tile, 2 * DEPTH);
        read(token_words, token_scales + 8 * tile, token_scales_at);
        add_run<0>(tile, a, b[0][0][0], weight_words, token_words);
        add_run<1>(tile, a, b[0][1][0], weight_words, token_words);
        add_run<2>(tile, a, b[1][0][0], weight_words, token_words);
        add_run<3>(tile, a, b[1][1][0], weight_words, token_words);
      } while (tile == 4 && opaque(never_negative) == -1);  // see FENCE: more tiles' tokens would not fit at once
    }
  }

  template <int STEP>
  INLINE void add_run(int tile, const Weights& a, const u32 (&b)[2], const u32* weight_words, const u32* token_words) {
#pragma unroll
    for (int r = 0; r < MMAS_N; ++r) {
      auto total = [&](int i) -> float& { return totals[2 * tile + i % 2][2 * r + i / 2]; };
      if constexpr (BLOCK_SCALED) {
        float sums[4] = {total(0), total(1), total(2), total(3)};
        const u32 even = weight_words[2 * r], odd = weight_words[2 * r + 1];
        mma_scaled<STEP>(sums, a[STEP][r], b, lane_index() % 2 ? odd : even, token_words[0]);
#pragma unroll
        for (int i = 0; i < 4; ++i) total(i) = sums[i];
      } else {
        float sums[4] = {};
        mma<e4m3>(sums, a[STEP][r], b);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float scaled = sums[i] * widen_exponent(weight_words[2 * r + i / 2], STEP);
          total(i) = fmaf(scaled, widen_exponent(token_words[i % 2], STEP), total(i));
        }
      }
    }
  }

  INLINE void add_span(const Weights& a, const float (&weight_scales)[LANE_ROWS], const u8* tokens,
                       const float* token_scales, int first_column) {
    TokenPair b[STEPS / 2][BATCH];
    float scales[BATCH][2];
    auto load = [&](int round, int pair) {
#pragma unroll
      for (int j = 0; j < BATCH; ++j) {
        load_tokens(b[pair][j], tokens, round * BATCH + j, first_column + 2 * pair * DEPTH);
      }
    };
    auto load_scales = [&](int round) {
#pragma unroll
      for (int j = 0; j < BATCH * OWN_TOKEN_SCALES; ++j) {
        read(scales[j], token_scales + 8 * (round * BATCH + j), token_scales_at);
      }
    };
    if constexpr (FENCE) {
      load_scales(0);
#pragma unroll
      for (int pair = 0; pair < STEPS / 2; ++pair) load(0, pair);
    }

#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      const bool ahead = FENCE && round + 1 < ROUNDS;
      do {
        Accumulator sums[BATCH][MMAS_N][4];
#pragma unroll
        for (int i = 0; i < BATCH * MMAS_N * 4; ++i) {
          sums[i / 4 / MMAS_N][i / 4 % MMAS_N][i % 4] = empty[i % 4];
        }
#pragma unroll
        for (int pair = 0; pair < STEPS / 2; ++pair) {
          if constexpr (!FENCE) load(round, pair);
#pragma unroll
          for (int i = 0; i < 2 * TERMS * BATCH * MMAS_N; ++i) {
            const int r = i % MMAS_N, j = i / MMAS_N % BATCH, part = i / MMAS_N / BATCH;
            multiply(sums[j][r], a[2 * pair + part / TERMS][r], b[pair][j][part / TERMS][part % TERMS]);
          }
          if (ahead) load(round + 1, pair);
        }
        if constexpr (!FENCE) load_scales(round);
#pragma unroll
        for (int j = 0; j < BATCH; ++j) promote(round * BATCH + j, sums[j], weight_scales, scales[j]);
        if (ahead) load_scales(round + 1);
      } while (FENCE && (round + 1) % max(FENCE, 1) == 0 && opaque(never_negative) == -1 - round - first_column);
    }
  }

  INLINE void promote(int tile, const Accumulator (&sums)[MMAS_N][4], const float (&weight_scales)[LANE_ROWS],
                      const float (&token_scales)[2]) {
#pragma unroll
    for (int i = 0; i < 2 * LANE_ROWS; ++i) {
      const int row = i / 2, e = i % 2;
      const float sum = sum_value(sums[i / 4][i % 4]);
      float& total = totals[2 * tile + e][row];
      if constexpr (!OWN_TOKEN_SCALES) {
        total = fmaf(sum, weight_scales[row], total);
      } else if constexpr (SCALE_RUN == 1) {  // products of the scales would not be shared, and would take registers
        total = fmaf(sum * weight_scales[row], token_scales[e], total);
      } else {
        total = fmaf(sum, token_scales[e] * weight_scales[row], total);
      }
    }
  }

  // In a 16-bit step lane t has columns 4t to 4t + 3 of both operands. Their order in the sum does not matter.
  INLINE void load_weights(Weights& a, const u8* stage, int first_column) const {
#pragma unroll
    for (int k = 0; k < SPAN; k += 32) {
#pragma unroll
      for (int r = 0; r < MMAS_N; ++r) {
        u32 codes[4];
        ldmatrix_x4(codes, ((shared_address(stage) + weights_at) ^ (first_column + k)) + lane_row(2 * r) * BLOCK_K);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if constexpr (WIDENED) {
            a[k / DEPTH + i / 2][r][i % 2] = widen_codes<CODE, Operand>(codes[i], 0);
            a[k / DEPTH + i / 2][r][i % 2 + 2] = widen_codes<CODE, Operand>(codes[i], 1);
          } else {
            a[k / DEPTH][r][i] = codes[i];
          }
        }
      }
    }
  }

  INLINE void load_tokens(TokenPair& b, const u8* stage, int tile, int first_column) const {
    const int tile_start = tile * 8 * TOKEN_BYTES;
    if constexpr (!WIDENED) {
      u32 codes[4];
      ldmatrix_x4(codes, ((shared_address(stage) + tokens_at) ^ first_column) + tile_start);
#pragma unroll
      for (int i = 0; i < 4; ++i) b[i / 2][0][i % 2] = codes[i];
    } else {
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        const u32 byte = (first_column + step * DEPTH) * sizeof(Token), place = tokens_at ^ byte % 128;
        const u8* from = stage + tile_start + byte / 128 * 128;
        if constexpr (WIDENS_TOKENS) {
          const u32 codes = *reinterpret_cast<const u32*>(from + place);
          b[step][0][0] = widen_codes<s8, f16>(codes, 0), b[step][0][1] = widen_codes<s8, f16>(codes, 1);
        } else if constexpr (TERMS == 1) {
          read(b[step][0], from, place);
        } else {
          float values[4];
          read(values, from, place);
#pragma unroll
          for (auto& term : b[step]) {
            term[0] = take_bf16_pair(values[0], values[1]), term[1] = take_bf16_pair(values[2], values[3]);
          }
        }
      }
    }
  }
};
