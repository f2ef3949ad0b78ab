// The decode kernel's two producers: one thread loads the weights by TMA, and whole warps quantize the tokens.
#pragma once
#include "common/pipeline.cuh"
#include "quantize/token_fragment.cuh"
#include "sm90/decode_tile.cuh"

// Rows past the end of the weights keep whatever shared memory held. They reach only results that are never stored.
INLINE void produce_weights(const Arguments& arguments, Shared& shared, const Scheduler& scheduler) {
  const Problem& problem = arguments.problem;
  PipelineState<STAGES> pipe;
  scheduler.for_each_tile([&](int index) {
    const Tile tile = scheduler.tile(index);
    const u64 policy = cache_policy(tile.token_tiles == 1);
    const int first_row = tile.first_row / SLABS, first_scale = first_row / PACKED_ROWS;
    const u32 scale_bytes = SCALE_ROWS ? weight_scale_bytes(problem, first_scale, WEIGHT_SCALES) : 0;
    const u32 bytes = problem.rows_within(tile.first_row, BLOCK_N) * BLOCK_K;
    for (int k_block = first_k_block(scheduler); k_block < problem.k_blocks; k_block += K_SPLITS, pipe.advance()) {
      Stage& stage = shared.stages[pipe.stage];
      u8* to = shared.weights[pipe.stage];
      stage.empty.wait(pipe.phase ^ 1);
      if (k_block < problem.whole_k_blocks) {
        stage.full.arrive_expecting(bytes + scale_bytes);
        load_slabs(to, tile.weights_at(problem, k_block, first_row), bytes, i64(problem.n) * BLOCK_K, stage.full,
                   policy);
      } else {
        stage.full.arrive_expecting(BLOCK_N * BLOCK_K + scale_bytes);
        load_tail<false>(to, arguments.tail, problem, tile, k_block, tile.first_row, stage.full, 0);
      }
      const float* scales = tile.weight_scales_at(problem, k_block, first_scale);
      if (SCALE_ROWS)
        load_slabs(stage.weight_scales, scales, scale_bytes, 4 * problem.weight_scale_stride, stage.full, policy);
    }
  });
  if (!(PASSES_ROUTING_ON && is_first_block())) release_next_kernel();  // DRAM is about to fall idle
}

// This lane's part of one token's K block.
INLINE void write_token(Shared& shared, int stage, int row, const uint2 (&codes)[2], float scale) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const u32 place = swizzle(row * BLOCK_K + TokenFragment<u8>::column(half));
    *reinterpret_cast<uint2*>(shared.tokens[stage] + place) = codes[half];
  }
  if (lane_index() % FRAGMENT_LANES == 0) shared.stages[stage].token_scales[row] = scale;
}

// Hands this lane's part of the tokens to the tensor cores.
INLINE void publish_tokens(Stage& stage) {
  fence_proxy_async();
  stage.full.arrive();
}

// One warp's eight tokens of one K block, on their way from global to shared memory. They take two passes of four.
template <class T>
struct Part {
  TokenFragment<T> fragments[2];
  float scales[2];

  static INLINE int row(int pass) { return pass * TOKENS_PER_WARP + lane_index() / FRAGMENT_LANES; }

  // `tokens` are this lane's rows of the input in the two passes.
  INLINE void load(const Problem& problem, const int (&tokens)[2], int k_block) {
#pragma unroll
    for (int pass = 0; pass < 2; ++pass) {
      fragments[pass].template load<ALIGNED>(problem.tokens, tokens[pass], k_block);
      if constexpr (same<T, CODE>) {
        scales[pass] =
            problem.token_scales[min(k_block, problem.k_blocks - 1) * problem.token_scale_k_stride +
                                 min(tokens[pass], problem.tokens.rows - 1) * problem.token_scale_row_stride];
      }
    }
  }

  INLINE void encode(uint2 (&codes)[2][2], float (&chosen)[2]) const {
#pragma unroll
    for (int pass = 0; pass < 2; ++pass) {
      if constexpr (same<T, CODE>) {
        const auto& words = fragments[pass].words;
        codes[pass][0] = {words[0][0], words[0][1]}, codes[pass][1] = {words[1][0], words[1][1]};
        chosen[pass] = scales[pass];
      } else {
        chosen[pass] = fragments[pass].template quantize<CODE>(codes[pass]);
      }
    }
  }

  // Quantizes the tokens, waits for the stage to be free, and writes them to its rows from `first`.
  INLINE void write(Shared& shared, PipelineState<STAGES> pipe, int first) const {
    uint2 codes[2][2];
    float chosen[2];
    encode(codes, chosen);

    Stage& stage = shared.stages[pipe.stage];
    stage.empty.wait(pipe.phase ^ 1);
#pragma unroll
    for (int pass = 0; pass < 2; ++pass) write_token(shared, pipe.stage, first + row(pass), codes[pass], chosen[pass]);
    publish_tokens(stage);
  }
};

// The token warps form teams of PARTS warps, and the teams take K blocks in turn. With more teams than stages, a warp
// could mistake an earlier phase of a barrier for its own.
constexpr int TEAMS = min_of(TOKEN_WARPS / PARTS, STAGES);
static_assert(TEAMS >= 1);

INLINE void produce_tokens(const Problem& problem, Shared& shared, const Scheduler& scheduler, int warp) {
  constexpr int STEP = TEAMS * K_SPLITS;
  constexpr bool LOOK_AHEAD = sizeof(INPUT) <= 2 && ALIGNED;  // otherwise two parts do not fit the registers
  const int team = warp / PARTS, first = warp % PARTS * 8;
  if (team >= TEAMS) return;
  PipelineState<STAGES> pipe{team};
  int k_block = first_k_block(scheduler) + team * K_SPLITS;
  scheduler.for_each_tile([&](int index) {
    const Tile tile = scheduler.tile(index);
    Part<INPUT> part, next;
    const int tokens[2] = {scheduler.input_row(tile, first + part.row(0)),
                           scheduler.input_row(tile, first + part.row(1))};
    if constexpr (GROUPED) wait_for_previous_kernel();
    if constexpr (LOOK_AHEAD) next.load(problem, tokens, k_block);
    for (; k_block < problem.k_blocks; k_block += STEP, pipe.advance(TEAMS)) {
      if constexpr (LOOK_AHEAD) {
        part = next;
        next.load(problem, tokens, k_block + STEP);
      } else {
        part.load(problem, tokens, k_block);
      }
      part.write(shared, pipe, first);
    }
    k_block -= problem.k_blocks;  // the teams keep their turns from one tile to the next
  });
}

// The same if NORMS. Tokens that no warp writes keep whatever the stage held, and reach only results that are never
// stored.
template <class T>
INLINE void produce_normed_tokens(const Problem& problem, Shared& shared, const Scheduler& scheduler, int warp) {
  const int bits = norms_in_pairs(problem), team = warp >> bits, teams = min(TOKEN_WARPS >> bits, STAGES);
  const int step = teams * K_SPLITS, row = (warp - (team << bits)) * TOKENS_PER_WARP + lane_index() / FRAGMENT_LANES;
  const int token = blockIdx.y * BLOCK_M + row;
  const bool stores_sum = blockIdx.x < SPLITS;
  if (team >= teams) return;
  PipelineState<STAGES> pipe{team};
  int k_block = first_k_block(scheduler) + team * K_SPLITS;
  NormInputs<T> inputs;
  inputs.load(problem.tokens, problem.norm, token, k_block);
  for (; k_block < problem.k_blocks; k_block += step, pipe.advance(teams)) {
    if (stores_sum) inputs.sum().store(problem.norm.sum, problem.tokens, token, k_block);
    float squares;
    const TokenFragment<f32> weighted = inputs.weighted(problem.norm, squares);
    inputs.load(problem.tokens, problem.norm, token, k_block + step);
    uint2 codes[2];
    const float scale = weighted.quantize<CODE>(codes);

    Stage& stage = shared.stages[pipe.stage];
    stage.empty.wait(pipe.phase ^ 1);
    write_token(shared, pipe.stage, row, codes, scale);
    if (lane_index() % FRAGMENT_LANES == 0) stage.token_scales[NORMS * BLOCK_M + row] = squares;
    publish_tokens(stage);
  }
}
