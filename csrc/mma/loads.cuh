// Filling a slice's stages. Rows and tokens past the end keep whatever shared memory held: they reach only results that
// are never stored. Columns past the end of K become zeros.
#pragma once
#include "mma/tile.cuh"
#include "ptx/cp_async.cuh"
#include "quantize/token_fragment.cuh"

// One thread's share of the copies, which walk through the slice's K blocks. Past the last it copies nothing.
struct Loader {
  static constexpr int TOKEN_CHUNKS = TOKEN_BYTES / 16, ROW_STEP = SLICE_THREADS / 8,
                       TOKEN_STEP = SLICE_THREADS / TOKEN_CHUNKS;

  const Problem& problem;
  const Work& work;
  Stages& stages;
  int k_block, rows, count;  // the rows and tokens of the tile that exist
  int interior_k_blocks;     // in which every copy is whole
  u32 weights_to, tokens_to;
  const u8* weights;
  const INPUT* tokens;
  const float* weight_scales;
  const float* token_scales;

  INLINE u32 own_row() const { return work.thread / 8; }
  INLINE u32 own_token() const { return work.thread / TOKEN_CHUNKS; }
  INLINE u32 own_byte() const { return work.thread % TOKEN_CHUNKS * 16; }
  INLINE int own_column() const { return k_block * BLOCK_K - problem.tokens.offset + int(own_byte() / sizeof(INPUT)); }

  INLINE Loader(const Problem& problem, const Work& work, Stages& stages)
      : problem(problem), work(work), stages(stages) {
    k_block = work.slice;
    rows = min(BLOCK_N, problem.n - work.tile.first_row),
    count = min(BLOCK_M, work.tile.end_token - work.tile.first_token);
    interior_k_blocks =
        rows == BLOCK_N && (FUSED || (count == BLOCK_M && !problem.tokens.offset)) ? problem.whole_k_blocks : 0;
    weights_to = kept(weight_place(own_row(), (work.thread ^ own_row()) % 8 * 16));
    tokens_to = kept(token_place(own_token(), own_byte()));
    weights = work.tile.weights_at(problem, k_block, work.tile.first_row) + work.thread * 16;
    tokens = problem.tokens.values + (work.tile.first_token + own_token()) * problem.tokens.stride + own_column();
    weight_scales =
        work.tile.weight_scales_at(problem, k_block, 0) + (work.tile.first_row + work.thread * SCALE_RUN) / SCALE_ROWS;
    token_scales =
        problem.token_scales + k_block * problem.token_scale_k_stride +
        (work.tile.first_token + work.thread * TOKEN_RUN) / TOKEN_SCALE_ROWS * problem.token_scale_row_stride;
  }

  INLINE void start(int stage) const {
    if (k_block < interior_k_blocks) {
      copy<false>(stage);
    } else if (k_block < problem.k_blocks) {
      copy<true>(stage);
    }
  }

  // Ends the K block's copies, and moves on to the slice's next K block.
  INLINE void commit() {
    cp_async_commit();
    k_block += SLICES;
    weights += i64(problem.n) * (SLICES * BLOCK_K), tokens += SLICES * BLOCK_K;
    weight_scales += SLICES * problem.weight_scale_stride;
    token_scales += SLICES * problem.token_scale_k_stride;
  }

  // Only a tile or a K block at an EDGE pays for the checks.
  template <bool EDGE>
  INLINE void copy(int stage) const {
    const int row_count = EDGE ? rows : BLOCK_N, token_count = EDGE ? count : BLOCK_M;
    if (EDGE && (GROUPED ? k_block >= problem.whole_k_blocks : k_block == problem.whole_k_blocks)) {
      copy_tail(stage);
    } else {
      const u32 first = shared_address(stages.weights[stage]) + weights_to;
#pragma unroll
      for (int row = 0; row < BLOCK_N; row += ROW_STEP) {
        const u32 to = (first ^ weight_place(row, row % 8 * 16) % 128) + row * BLOCK_K;
        cp_async_16(int(own_row()) < row_count - row, to, weights + row * BLOCK_K);
      }
    }
#pragma unroll
    for (int first = 0; first < WEIGHT_SCALES; first += SLICE_THREADS) {
      cp_async_4(int(work.thread) < ceil_div(row_count, SCALE_RUN) - first,
                 shared_address(stages.weight_scales[stage] + first + work.thread),
                 weight_scales + first * SCALE_RUN / SCALE_ROWS);
    }
    if constexpr (FUSED) return;

    const u32 first = shared_address(stages.tokens[stage]) + tokens_to;
    const bool outside = EDGE && u32(own_column()) >= u32(problem.tokens.columns);
    const INPUT* from = tokens;
#pragma unroll
    for (int token = 0; token < BLOCK_M; token += TOKEN_STEP, from += TOKEN_STEP * problem.tokens.stride) {
      const u32 to = (first ^ token_place(token, 0) % 128) + token * TOKEN_BYTES;
      cp_async_16(int(own_token()) < token_count - token, to, from, outside);
    }
#pragma unroll
    for (int first = 0; first < (SCALED_INPUT ? TOKEN_SCALES : 0); first += SLICE_THREADS) {
      cp_async_4(int(work.thread) < ceil_div(token_count, TOKEN_RUN) - first,
                 shared_address(stages.token_scales[stage] + first + work.thread),
                 token_scales + first * TOKEN_RUN / TOKEN_SCALE_ROWS * problem.token_scale_row_stride);
    }
  }

  INLINE void copy_tail(int stage) const {
    const int column = work.thread % 8 * 16, from = column + (GROUPED ? problem.tail_column(k_block) : 0);
    const u8* first = work.tile.weights_at(problem, GROUPED ? problem.whole_k_blocks : k_block, 0) + from;
#pragma unroll 1
    for (int row = own_row(); row < rows; row += ROW_STEP) {
      cp_async_16(true, shared_address(stages.weights[stage]) + weight_place(row, column),
                  first + i64(work.tile.first_row + row) * problem.tail_bytes, from < 0 || from >= problem.tail_bytes);
    }
  }
};

// A warp's share of one K block of unquantized tokens, held in registers from the iteration before their use.
struct RawTokens {
  static constexpr int STEP = SLICE_WARPS * TOKENS_PER_WARP, PASSES = ceil_div(BLOCK_M, STEP);
  TokenFragment<INPUT> fragments[PASSES];

  template <class Visit>
  static INLINE void for_each_pass(const Problem& problem, const Work& work, Visit visit) {
    const int count = min(BLOCK_M, work.tile.end_token - work.tile.first_token);
    const int first = SLICE_WARPS == 1 ? 0 : warp_index() % SLICE_WARPS * TOKENS_PER_WARP;
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      if (first + pass * STEP < count) visit(pass, first + pass * STEP + lane_index() / FRAGMENT_LANES);
    }
  }

  INLINE void load(const Problem& problem, const Work& work, int k_block) {
    for_each_pass(problem, work, [&](int pass, int token) {
      fragments[pass].load<ALIGNED>(problem.tokens, work.tile.first_token + token, k_block);
    });
  }

  INLINE void quantize_into(const Problem& problem, const Work& work, Stages& stages) const {
    for_each_pass(problem, work, [&](int pass, int token) {
      uint2 codes[2];
      const float scale = MX_TOKENS ? fragments[pass].quantize_runs(codes)
                                    : fragments[pass].quantize<Conditional<FUSED, CODE, s8>>(codes);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        *reinterpret_cast<uint2*>(stages.tokens[0] + token_place(token, fragments[pass].column(half))) = codes[half];
      }
      if (lane_index() % FRAGMENT_LANES == 0) stages.token_scales[0][token] = scale;
    });
  }
};
