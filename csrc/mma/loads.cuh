// Filling a slice's stages. Rows and tokens past the end keep whatever shared memory held: they reach only results that
// are never stored. Columns past the end of K become zeros.
#pragma once
#include "mma/tile.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/grid.cuh"
#include "ptx/tma.cuh"
#include "quantize/token_fragment.cuh"

// Pulls the tile's first weights into L2, for a block that starts while the previous kernel is still running.
INLINE void prefetch_weights(const Arguments& arguments, const Work& work) {
  const Problem& problem = arguments.problem;
  const Tile& tile = work.tile;
  const int job = lane_index() * (THREADS / 32) + threadIdx.x / 32;  // a warp issues its lanes' prefetches one by one
  const int k_block = work.split + job / HALVES * arguments.splits();
  const int row = tile.first_row + matrix_row(problem, job % HALVES * COLUMNS);
  if (k_block >= problem.prefetch_k_blocks || tile.first_token) return;
  prefetch_line(tile.weight_scales_at(problem, k_block, FACTORS ? row : row / SCALE_ROWS));
  bulk_prefetch(tile.weights_at(problem, k_block, row), min(COLUMNS, problem.n - row) * BLOCK_K);
}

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
    k_block = work.first_k_block();
    rows = GATED ? BLOCK_N : min(BLOCK_N, problem.n - work.tile.first_row);
    count = min(BLOCK_M, work.tile.end_token - work.tile.first_token);
    interior_k_blocks =
        rows == BLOCK_N && (FUSED || (count == BLOCK_M && !problem.tokens.offset)) ? problem.whole_k_blocks : 0;
    weights_to = kept(weight_place(own_row(), (work.thread ^ own_row()) % 8 * 16));
    tokens_to = kept(token_place(own_token(), own_byte()));
    weights = work.tile.weights_at(problem, k_block, work.tile.first_row) + work.thread * 16;
    tokens = problem.tokens.values + (work.tile.first_token + own_token()) * problem.tokens.stride + own_column();
    weight_scales = work.tile.weight_scales_at(problem, k_block, 0) +
                    (work.tile.first_row + matrix_row(problem, work.thread * SCALE_RUN)) / SCALE_ROWS;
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

  // One of PARTS parts of `start`, for an interior K block without scales. It has no branch, so it can go between MMAs.
  template <int PARTS>
  INLINE void start_part(int stage, int part) const {
    constexpr int OF_TOKENS = ceil_div(BLOCK_M, TOKEN_STEP), COPIES = OF_TOKENS + BLOCK_N / ROW_STEP;
    static_assert(BLOCK_M % TOKEN_STEP == 0);
#pragma unroll
    for (int i = 0; i < COPIES; ++i) {
      if (i * PARTS / COPIES != part) continue;
      if (i < OF_TOKENS) {
        copy_token(true, stage, i * TOKEN_STEP, tokens + i * TOKEN_STEP * problem.tokens.stride, false);
      } else {
        copy_row(true, own_chunk(stage), (i - OF_TOKENS) * ROW_STEP);
      }
    }
  }

  // Ends the K block's copies, and moves on to the slice's next K block. Once a slice has started its last copy, the
  // next kernel may begin to prefetch.
  INLINE void commit() {
    cp_async_commit();
    k_block += work.k_step;
    weights += i64(problem.n) * (work.k_step * BLOCK_K), tokens += work.k_step * BLOCK_K;
    weight_scales += work.k_step * problem.weight_scale_stride;
    token_scales += work.k_step * problem.token_scale_k_stride;
    if (SLICES > 1 && k_block >= problem.k_blocks) release_next_kernel();
  }

  INLINE u32 own_chunk(int stage) const { return shared_address(stages.weights[stage]) + weights_to; }

  // Each copies this thread's chunk of the row, or the token, that lies this far past its own.
  INLINE void copy_row(bool wanted, u32 first, int row) const {
    const u32 to = (first ^ weight_place(row, row % 8 * 16) % 128) + row * BLOCK_K;
    const u8* from = weights + i64(matrix_row(problem, row - row % COLUMNS)) * BLOCK_K + row % COLUMNS * BLOCK_K;
    if constexpr (EAGER) {  // few tokens
      cp_async_16_with(cache_policy(work.tile.token_tiles == 1), wanted, to, from);
    } else {
      cp_async_16(wanted, to, from);
    }
  }

  INLINE void copy_token(bool wanted, int stage, int token, const INPUT* from, bool zeros) const {
    const u32 first = shared_address(stages.tokens[stage]) + tokens_to;
    cp_async_16(wanted, (first ^ token_place(token, 0) % 128) + token * TOKEN_BYTES, from, zeros);
  }

  // Keeps what only the edges need from being worked out before the main loop. MXFP8's loop has no registers for it.
  template <class T>
  static INLINE T rarely(T value) {
    return MX_TOKENS ? opaque(value) : value;
  }

  // Only a tile or a K block at an EDGE pays for the checks.
  template <bool EDGE>
  INLINE void copy(int stage) const {
    const int row_count = EDGE ? rarely(rows) : BLOCK_N, token_count = EDGE ? rarely(count) : BLOCK_M;
    if (EDGE && (GROUPED ? k_block >= problem.whole_k_blocks : k_block == problem.whole_k_blocks)) {
      copy_tail(stage);
    } else {
      u32 first = own_chunk(stage);
      if constexpr (EAGER) first = kept(first);  // see cp_async_16_with
#pragma unroll
      for (int row = 0; row < BLOCK_N; row += ROW_STEP) copy_row(int(own_row()) < row_count - row, first, row);
    }
#pragma unroll
    for (int first = 0; first < (FACTORS ? 0 : WEIGHT_SCALES); first += SLICE_THREADS) {
      cp_async_4(int(work.thread) < ceil_div(row_count, SCALE_RUN) - first,
                 shared_address(stages.weight_scales[stage] + first + work.thread),
                 weight_scales + matrix_row(problem, first * SCALE_RUN) / SCALE_ROWS);
    }
    if constexpr (FUSED) return;

    const bool outside = EDGE && u32(own_column()) >= u32(problem.tokens.columns);
    const INPUT* from = tokens;
#pragma unroll
    for (int token = 0; token < BLOCK_M; token += TOKEN_STEP, from += TOKEN_STEP * problem.tokens.stride) {
      copy_token(int(own_token()) < token_count - token, stage, token, from, outside);
    }
#pragma unroll
    for (int first = 0; first < (COPIES_TOKEN_SCALES ? TOKEN_SCALES : 0); first += SLICE_THREADS) {
      cp_async_4(int(work.thread) < ceil_div(token_count, TOKEN_RUN) - first,
                 shared_address(stages.token_scales[stage] + first + work.thread),
                 token_scales + first * TOKEN_RUN / TOKEN_SCALE_ROWS * problem.token_scale_row_stride);
    }
  }

  INLINE void copy_tail(int stage) const {
    const int column = rarely(work.thread) % 8 * 16, from = column + (GROUPED ? problem.tail_column(k_block) : 0);
    const u8* first = work.tile.weights_at(problem, GROUPED ? problem.whole_k_blocks : k_block, 0) + from;
#pragma unroll 1
    for (int row = own_row(); row < rows; row += ROW_STEP) {
      cp_async_16(true, shared_address(stages.weights[stage]) + weight_place(row, column),
                  first + i64(work.tile.first_row + matrix_row(problem, row)) * problem.tail_bytes,
                  from < 0 || from >= problem.tail_bytes);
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
