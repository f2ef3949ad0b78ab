// Filling a crew's stages. Rows and tokens past the end keep whatever shared memory held: they reach only results that
// are never stored. Columns past the end of K become zeros.
#pragma once
#include "mma/tile.cuh"
#include "ptx/thread_copy.cuh"

// One thread's share of the copies, which walk through the crew's groups of K. Past the last it copies nothing.
struct Feed {
  static constexpr int TOKEN_CHUNKS = TOKEN_BYTES / 16, ROW_STEP = CREW / 8, TOKEN_STEP = CREW / TOKEN_CHUNKS;

  const Problem& problem;
  const Work& work;
  Ring& ring;
  int group, rows, count;  // the rows and tokens of the tile that exist
  int easy_groups;         // in which every copy is whole
  u32 weights_to, tokens_to;
  const u8* weights;
  const INPUT* tokens;
  const u32* weight_scales;
  const float* token_scales;

  INLINE u32 own_row() const { return work.thread / 8; }
  INLINE u32 own_token() const { return work.thread / TOKEN_CHUNKS; }
  INLINE u32 own_byte() const { return work.thread % TOKEN_CHUNKS * 16; }
  INLINE int own_column() const { return group * GROUP - problem.tokens.offset + int(own_byte() / sizeof(INPUT)); }

  INLINE Feed(const Problem& problem, const Work& work, Ring& ring) : problem(problem), work(work), ring(ring) {
    group = work.split;
    rows = min(ROWS, problem.n - work.first_row), count = min(TOKENS, problem.tokens.rows - work.first_token);
    easy_groups = rows == ROWS && (FUSED || (count == TOKENS && !problem.tokens.offset)) ? problem.whole_groups : 0;
    weights_to = kept(weight_place(own_row(), (work.thread ^ own_row()) % 8 * 16));
    tokens_to = kept(token_place(own_token(), own_byte()));
    weights = problem.weights + (i64(group) * problem.n + work.first_row) * GROUP + work.thread * 16;
    tokens = problem.tokens.values + (work.first_token + own_token()) * problem.tokens.stride + own_column();
    weight_scales = problem.weight_scales + i64(group) * ceil_div(problem.n, SCALE_ROWS) +
                    (work.first_row + work.thread * SCALE_RUN) / SCALE_ROWS;
    token_scales = problem.token_scales + group * problem.token_scale_group_stride +
                   (work.first_token + work.thread * TOKEN_RUN) / TOKEN_SCALE_ROWS * problem.token_scale_row_stride;
  }

  INLINE void start(int stage) const {
    if (group < easy_groups) {
      copy<false>(stage);
    } else if (group < problem.groups) {
      copy<true>(stage);
    }
  }

  // Ends the group's copies, and moves on to the crew's next group.
  INLINE void commit() {
    commit_copies();
    group += SPLITS;
    weights += i64(problem.n) * (SPLITS * GROUP), tokens += SPLITS * GROUP;
    weight_scales += SPLITS * ceil_div(problem.n, SCALE_ROWS);
    token_scales += SPLITS * problem.token_scale_group_stride;
  }

  // Only a tile or a group at an EDGE pays for the checks.
  template <bool EDGE>
  INLINE void copy(int stage) const {
    const int row_count = EDGE ? rows : ROWS, token_count = EDGE ? count : TOKENS;
    if (EDGE && group == problem.whole_groups) {
      copy_short_group(stage);
    } else {
      const u32 first = shared_address(ring.weights[stage]) + weights_to;
#pragma unroll
      for (int row = 0; row < ROWS; row += ROW_STEP) {
        const u32 to = (first ^ weight_place(row, row % 8 * 16) % 128) + row * GROUP;
        copy_chunk(int(own_row()) < row_count - row, to, weights + row * GROUP);
      }
    }
#pragma unroll
    for (int first = 0; first < WEIGHT_SCALES; first += CREW) {
      copy_scale(int(work.thread) < ceil_div(row_count, SCALE_RUN) - first,
                 shared_address(ring.weight_scales[stage] + first + work.thread),
                 weight_scales + first * SCALE_RUN / SCALE_ROWS);
    }
    if constexpr (FUSED) return;

    const u32 first = shared_address(ring.tokens[stage]) + tokens_to;
    const bool outside = EDGE && u32(own_column()) >= u32(problem.tokens.columns);
    const INPUT* from = tokens;
#pragma unroll
    for (int token = 0; token < TOKENS; token += TOKEN_STEP, from += TOKEN_STEP * problem.tokens.stride) {
      const u32 to = (first ^ token_place(token, 0) % 128) + token * TOKEN_BYTES;
      copy_chunk(int(own_token()) < token_count - token, to, from, outside);
    }
#pragma unroll
    for (int first = 0; first < (SCALED_INPUT ? TOKEN_SCALES : 0); first += CREW) {
      copy_scale(int(work.thread) < ceil_div(token_count, TOKEN_RUN) - first,
                 shared_address(ring.token_scales[stage] + first + work.thread),
                 token_scales + first * TOKEN_RUN / TOKEN_SCALE_ROWS * problem.token_scale_row_stride);
    }
  }

  INLINE void copy_short_group(int stage) const {
    const int column = work.thread % 8 * 16;
    const u8* first = problem.weights + i64(group) * problem.n * GROUP + column;
#pragma unroll 1
    for (int row = own_row(); row < rows; row += ROW_STEP) {
      copy_chunk(true, shared_address(ring.weights[stage]) + weight_place(row, column),
                 first + i64(work.first_row + row) * problem.tail_bytes, column >= problem.tail_bytes);
    }
  }
};

// A warp's share of one group of unquantized tokens, held in registers from the turn before their use.
struct RawTokens {
  static constexpr int STEP = CREW_WARPS * GROUPS_A_WARP, PASSES = ceil_div(TOKENS, STEP);
  GroupShare<INPUT> shares[PASSES];

  template <class Visit>
  static INLINE void for_each_pass(const Problem& problem, const Work& work, Visit visit) {
    const int count = min(TOKENS, problem.tokens.rows - work.first_token);
    const int first = CREW_WARPS == 1 ? 0 : warp_index() % CREW_WARPS * GROUPS_A_WARP;
#pragma unroll
    for (int pass = 0; pass < PASSES; ++pass) {
      if (first + pass * STEP < count) visit(pass, first + pass * STEP + lane_index() / GROUP_LANES);
    }
  }

  INLINE void load(const Problem& problem, const Work& work, int group) {
    for_each_pass(problem, work, [&](int pass, int token) {
      shares[pass].load<ALIGNED>(problem.tokens, work.first_token + token, group);
    });
  }

  INLINE void quantize_into(const Problem& problem, const Work& work, Ring& ring) const {
    for_each_pass(problem, work, [&](int pass, int token) {
      uint2 codes[2];
      const float scale =
          MX_TOKENS ? shares[pass].quantize_runs(codes) : shares[pass].quantize<Choose<FUSED, CODE, s8>>(codes);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        *reinterpret_cast<uint2*>(ring.tokens[0] + token_place(token, shares[pass].column(half))) = codes[half];
      }
      if (lane_index() % GROUP_LANES == 0) ring.token_scales[0][token] = scale;
    });
  }
};
