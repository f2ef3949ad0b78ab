// The product for many tokens, which arrive as codes.
//
//                    PASSES x WIDTH weight rows       A cluster is SHARERS tiles, one above the other, by SPLITS
//                    +----------+----------+          shares of K. Its tiles need the same weights, so each block
//     consumer 0     |  pass 0  |  pass 1  |  64      loads a slice of them for all.
//                    +----------+----------+  tokens
//     consumer 1     |  pass 0  |  pass 1  |  each    Without a split, clusters stay resident and take tiles in
//                    +----------+----------+          turn. With one, a cluster has a single turn.
//
//   consumer warpgroups   a pass is four wgmmas over one group of K into scratch registers; then one FMA a value adds
//                         them, scaled, to FP32 totals, while the tensor cores serve the other warpgroup
//   last warpgroup        one thread starts every copy; the warpgroup gives its registers to the consumers
//
// full[stage] completes on the bytes of the codes and their scales.
// empty[stage] completes on every consumer warp of the blocks that share weights, since a load overwrites them all.
//
// Macros: those of problem.cuh; CONSUMERS, PASSES, WIDTH, SHARERS, SPLITS, SHARED_BYTES;
// BOX_COLUMNS of output that leave in one copy, or 0 to store from registers; PAIRS, if N is even.
#include "hopper/split_sum.cuh"
#include "hopper/store_strip.cuh"
#include "ptx/wgmma.cuh"
#include "tile_order.cuh"

constexpr int TILE_M = CONSUMERS * 64, TILE_N = PASSES * WIDTH, WEIGHT_SLICE = TILE_N / SHARERS;
constexpr int VALUES = TILE_N / 2, WARPS = 4 * CONSUMERS, CLUSTER = SHARERS * SPLITS;
static_assert(WIDTH % 16 == 0 && TILE_N % (8 * SHARERS) == 0, "slices hold whole swizzle patterns");

// Passes start at multiples of WIDTH, so runs of this many of their weight rows always share a scale.
constexpr int SCALE_RUN = gcd(WIDTH, SCALE_ROWS);

// A copy starts and ends on 16 bytes, so it may bring a few scales of the tiles on either side.
constexpr bool SCALES_ALIGNED = TILE_N / PACKED_ROWS % 4 == 0;
constexpr int WEIGHT_SCALES = SCALES_ALIGNED ? TILE_N / PACKED_ROWS : 4 * ceil_div(TILE_N / PACKED_ROWS + 3, 4);

// A block asks for no more registers than it needs, so that the next layer's quantizer can start beside it.
constexpr int COPIER_REGISTERS = 40, WARPGROUPS = CONSUMERS + 1;
constexpr int WANTED_REGISTERS = least(240, VALUES + WIDTH / 2 + (SCALE_ROWS == 1 ? 64 : 48));
constexpr int BLOCK_REGISTERS =
    8 * least(ceil_div(CONSUMERS * WANTED_REGISTERS + COPIER_REGISTERS, 8 * WARPGROUPS), 512 / 8 / WARPGROUPS);
constexpr int CONSUMER_REGISTERS = (WARPGROUPS * BLOCK_REGISTERS - COPIER_REGISTERS) / CONSUMERS / 8 * 8;

struct Arguments {
  Problem problem;
  TensorMap tokens;
  TensorMap last_tokens;  // boxes as tall as the last tile: the copy engine is slow to fill an overhang with zeros
  TensorMap out;
};

struct alignas(16) Stage {
  float token_scales[TILE_M];
  float weight_scales[WEIGHT_SCALES];
  Barrier full, empty;
};

using Splits = SplitSum<SPLITS, WARPS, VALUES>;
using Out = Outbox<BOX_COLUMNS, WIDTH>;
constexpr int STAGE_BYTES = (TILE_M + TILE_N) * GROUP + sizeof(Stage);
constexpr int STAGES = (SHARED_BYTES - WARPS * sizeof(Out) - sizeof(Splits) - 32) / STAGE_BYTES;

struct Shared {
  u8 tokens[STAGES][TILE_M * GROUP];
  u8 weights[STAGES][TILE_N * GROUP];
  Out outboxes[WARPS];
  Stage stages[STAGES];
  Splits splits;
};
static_assert(STAGES >= 3 && sizeof(Shared) <= SHARED_BYTES);

// This block's place in its cluster, and the tiles that it takes.
struct Schedule {
  int sharer, split, down, across, band;

  INLINE explicit Schedule(const Problem& problem)
      : sharer(blockIdx.x % SHARERS),
        split(blockIdx.x / SHARERS % SPLITS),
        down(ceil_div(problem.tokens.rows, TILE_M * SHARERS)),
        across(ceil_div(problem.n, TILE_N)),
        band(problem.band) {}

  // A tile's first token and first weight row.
  INLINE int2 corner(u32 turn) const {
    const int2 tile = tile_of_turn(turn, down, across, band);
    return {(tile.x * SHARERS + sharer) * TILE_M, tile.y * TILE_N};
  }

  template <class Visit>
  INLINE void for_each_tile(Visit visit) const {
#pragma unroll 1
    for (int turn = blockIdx.x / CLUSTER; turn < down * across; turn += gridDim.x / CLUSTER) {
      const int2 first = corner(turn);
      visit(first.x, first.y);
      if constexpr (SPLITS > 1) break;
    }
  }
};

INLINE void copy_tiles(const Arguments& arguments, Shared& shared, const Schedule& schedule) {
  const Problem& problem = arguments.problem;
  const u64 weight_policy = cache_policy(schedule.down == 1), keep = cache_policy(false);
  const int slice = schedule.sharer * WEIGHT_SLICE;
  const u16 ranks = ((1 << SHARERS) - 1) << schedule.split * SHARERS;

  Cursor<STAGES> at;
  schedule.for_each_tile([&](int first_token, int first_row) {
    const int tokens = max(0, min(TILE_M, problem.tokens.rows - first_token));
    // Not `tokens < TILE_M`: ptxas 13.0 folds that test into the clamp above, and the result picks the wrong map.
    const bool last = u32(first_token) / TILE_M == u32(problem.tokens.rows) / TILE_M;
    const TensorMap& token_map = last ? arguments.last_tokens : arguments.tokens;
    const int first_scale = first_row / PACKED_ROWS & ~3;
    const u32 weight_scale_bytes = problem.weight_scale_bytes(first_scale, WEIGHT_SCALES);
    const u32 token_scale_bytes = 16 * ceil_div(tokens, 4);
    const u32 other_bytes = tokens * GROUP + token_scale_bytes + weight_scale_bytes;
#pragma unroll 1
    for (int group = schedule.split; group < problem.groups; group += SPLITS, at.advance()) {
      Stage& stage = shared.stages[at.stage];
      stage.empty.wait(at.lap ^ 1);
      stage.full.arrive_expecting(problem.weight_bytes(group, first_row, TILE_N) + other_bytes);
      problem.load_weights<(SHARERS > 1)>(shared.weights[at.stage] + slice * GROUP, group, first_row + slice,
                                          WEIGHT_SLICE, stage.full, weight_policy, ranks);
      const float* weight_scales = problem.weight_scales_at(group, first_scale);
      load_bytes<false>(stage.weight_scales, weight_scales, weight_scale_bytes, stage.full, keep, 0);
      if (tokens > 0) {
        const float* token_scales = problem.token_scales + group * problem.token_scale_group_stride + first_token;
        load_box<false>(shared.tokens[at.stage], token_map, group * GROUP, first_token, stage.full, 0);
        load_bytes<false>(stage.token_scales, token_scales, token_scale_bytes, stage.full, keep, 0);
      }
    }
  });
  release_next_kernel();
  if constexpr (SHARERS > 1) {  // other blocks still arrive at these barriers, so this one must outlive that
#pragma unroll 1
    for (int i = 0; i < STAGES; ++i, at.advance()) shared.stages[at.stage].empty.wait(at.lap ^ 1);
  }
}

// One warp's product over its share of K.
//
// While a warpgroup adds a pass to its totals, the tensor cores have only the other's pass to work on, and idle if
// this one is late with its next. So all else that a pass needs is done in the shadow of the group's last wgmmas:
// waiting for the next stage, reading scales and working out descriptors.
struct Multiplier {
  static constexpr int RUNS = SCALE_ROWS == 1 ? 1 : WIDTH / SCALE_RUN;

  Shared& shared;
  const int warp, first_sharer;
  Cursor<STAGES> at;
  int scale_skip;                 // scales at the start of a stage that belong to the tile before
  float scales[PASSES][RUNS][2];  // for this lane's two tokens: their scale, times the weights' if a run shares one
  u32 tokens, weights;

  INLINE void read_scales(const Stage& stage, int pass) {
#pragma unroll
    for (int i = 0; i < 2 * RUNS; ++i) {
      float& scale = scales[pass][i / 2][i % 2];
      scale = stage.token_scales[warp * 16 + lane_index() / 4 + i % 2 * 8];
      if (SCALE_ROWS > 1) scale *= stage.weight_scales[scale_skip + (pass * WIDTH + i / 2 * SCALE_RUN) / PACKED_ROWS];
    }
  }

  // Readies the stage at the cursor for all but its last pass.
  INLINE void enter_stage() {
    tokens = describe_tile(shared.tokens[at.stage] + warp / 4 * 64 * GROUP);
    weights = describe_tile(shared.weights[at.stage]);
    asm volatile("" : "+r"(tokens), "+r"(weights));  // or the compiler works them out at the top of the loop
#pragma unroll
    for (int pass = 0; pass < PASSES - 1; ++pass) read_scales(shared.stages[at.stage], pass);
  }

  INLINE void start(Sum<CODE> (&sums)[WIDTH / 2], int pass) {
    pin(sums);
    wgmma_begin();
#pragma unroll
    for (int k = 0; k < GROUP; k += 32) wgmma(sums, tokens + k / 16, weights + (pass * WIDTH * GROUP + k) / 16, k);
    wgmma_commit();
  }

  INLINE void free(Stage& stage, Reads reads) {
    __syncwarp();
    if constexpr (SHARERS == 1) {
      if (lane_index() == 0) stage.empty.arrive(reads);
    } else {
      if (lane_index() < SHARERS) stage.empty.arrive_at(first_sharer + lane_index(), reads);
    }
  }

  // Waits for a pass and adds it to `totals`. After the group's last, frees the stage.
  INLINE void finish(Sum<CODE> (&sums)[WIDTH / 2], int pass, Stage& stage, float* totals) {
    constexpr int AHEAD = 2;  // scales of single rows are read this many 16-column steps before their use
    const float4* row_scales = reinterpret_cast<float4*>(stage.weight_scales + pass * WIDTH) + lane_index() % 4;
    float4 own[WIDTH / 16];
#pragma unroll
    for (int j = 0; SCALE_ROWS == 1 && j < AHEAD; ++j) own[j] = row_scales[4 * j];
    Reads reads;  // earlier passes have used up theirs
#pragma unroll
    for (int i = 0; i < 2 * RUNS; ++i) reads.add(scales[pass][i / 2][i % 2]);
    wgmma_wait<0>();
    pin(sums);
    if (pass == PASSES - 1 && SCALE_ROWS > 1) free(stage, reads);
#pragma unroll
    for (int j = 0; j < WIDTH / 16; ++j) {
      if (SCALE_ROWS == 1 && j + AHEAD < WIDTH / 16) own[j + AHEAD] = row_scales[4 * (j + AHEAD)];
      if (SCALE_ROWS == 1) reads.add(own[j].x);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float scale = scales[pass][16 * j * RUNS / WIDTH][i / 2 % 2];
        if constexpr (SCALE_ROWS == 1) scale *= i < 4 ? (i % 2 ? own[j].y : own[j].x) : (i % 2 ? own[j].w : own[j].z);
        totals[8 * j + i] = fmaf(float(sums[8 * j + i]), scale, totals[8 * j + i]);
      }
    }
    if (pass == PASSES - 1 && SCALE_ROWS == 1) free(stage, reads);
  }

  INLINE void multiply(float (&totals)[VALUES], int first_row, int groups) {
    scale_skip = SCALES_ALIGNED ? 0 : first_row / PACKED_ROWS % 4;
    shared.stages[at.stage].full.wait(at.lap);
    enter_stage();
#pragma unroll 1
    for (; groups > 0; --groups) {
      Stage& stage = shared.stages[at.stage];
#pragma unroll
      for (int pass = 0; pass < PASSES; ++pass) {
        Sum<CODE> sums[WIDTH / 2];
        start(sums, pass);
        if (pass == PASSES - 1) {
          at.advance();
          if (groups > 1) shared.stages[at.stage].full.wait(at.lap);
          read_scales(stage, pass);
          enter_stage();  // unused after the last group, but inside the branch it costs 3%
        }
        finish(sums, pass, stage, totals + pass * WIDTH / 2);
      }
    }
  }
};

INLINE void consume(const Arguments& arguments, Shared& shared, const Schedule& schedule, int warp) {
  const Problem& problem = arguments.problem;
  Multiplier multiplier{shared, warp, schedule.split * SHARERS};
  schedule.for_each_tile([&](int first_token, int first_row) {
    float totals[VALUES] = {};
    multiplier.multiply(totals, first_row, ceil_div(problem.groups - schedule.split, SPLITS));
    if (!shared.splits.add(totals, warp, schedule.split, schedule.sharer, SHARERS)) return;
    shared.outboxes[warp].store<TILE_N>(problem, arguments.out, totals, first_token + 16 * warp, first_row);
  });
  shared.outboxes[warp].drain();
}

extern "C" __global__ __maxnreg__(BLOCK_REGISTERS) void hopper_prefill(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Problem& problem = arguments.problem;
  const Schedule schedule(problem);
  const int warp = warp_index();

  if (warp == 0) {
    for (int i = lane_index(); i < STAGES; i += 32) {
      shared.stages[i].full.init(1);
      shared.stages[i].empty.init(WARPS * SHARERS);
    }
    if (lane_index() == 0) shared.splits.init();
    publish_barriers();
  } else if (warp == 1 && elect_one()) {
    prefetch_map(arguments.tokens);
    prefetch_map(arguments.last_tokens);
    if constexpr (BOX_COLUMNS > 0) prefetch_map(arguments.out);
  }
  __syncthreads();
  if constexpr (CLUSTER > 1) {
    cluster_arrive();
    cluster_wait();
  }

  if (warp < WARPS) {
    grow_registers<CONSUMER_REGISTERS>();
    wait_for_previous_kernel();
    consume(arguments, shared, schedule, warp);
  } else {
    shrink_registers<COPIER_REGISTERS>();
    if (warp == WARPS) {
      wait_for_previous_kernel();
      if (elect_one()) copy_tiles(arguments, shared, schedule);
    } else if (warp == WARPS + 1) {
      const int2 first = schedule.corner(blockIdx.x / CLUSTER);
      if (first.x == 0) problem.prefetch_weights(schedule.split, SPLITS, first.y, TILE_N);
    }
  }
}
