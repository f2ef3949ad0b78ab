// The product for many tokens, which arrive as codes.
//
//                    PASSES x WIDTH weight rows        One wgmma step covers a slab of 64 tokens by one pass.
//                    +----------+----------+
//     consumer 0     |  step 0  |  step 1  |  SLABS    A cluster is CLUSTER_M x CLUSTER_N tiles by SPLITS shares of K.
//                    +----------+----------+  x 64     Each block loads a slice of its tokens for its whole row of
//     consumer 1     |  step 0  |  step 1  |  tokens   the cluster, and a slice of its weights for its whole column.
//                    +----------+----------+
//
// Without a split, clusters stay resident and take tiles in turn. With one, a cluster has a single tile.
//
//   consumer warpgroups   per step: four wgmmas over one group of K into scratch registers, then one FMA a value adds
//                         them, scaled, to FP32 totals while the tensor cores serve the other warpgroup
//   last warpgroup        one thread starts all copies; it gives its registers to the consumers
//
// full[stage] completes on the bytes of the codes and their scales.
// empty[stage] completes on every consumer warp of the blocks that share loads, since a load overwrites all of them.
//
// Macros: those of problem.cuh; CONSUMERS, SLABS, PASSES, WIDTH, CLUSTER_M, CLUSTER_N, SPLITS, SHARED_BYTES;
// OUT_BOXES a warp, of BOX_COLUMNS each, or 0 to store from registers; PAIRS.
#include "hopper/split_sum.cuh"
#include "hopper/store_strip.cuh"
#include "ptx/wgmma.cuh"

constexpr int TILE_M = CONSUMERS * SLABS * 64, TILE_N = PASSES * WIDTH;
constexpr int STEPS = SLABS * PASSES, VALUES = STEPS * WIDTH / 2, WARPS = 4 * CONSUMERS;
constexpr int SHARERS = CLUSTER_M * CLUSTER_N, CLUSTER = SHARERS * SPLITS;
static_assert(TILE_M % (8 * CLUSTER_N) == 0 && TILE_N % (8 * CLUSTER_M) == 0, "slices hold whole swizzle patterns");

// Tiles start at multiples of TILE_N, so this many of their weight rows always share a scale.
constexpr int SCALE_RUN = gcd(TILE_N, SCALE_ROWS);

// A copy starts and ends on 16 bytes, so it may bring a few scales of the tiles on either side.
constexpr bool SCALES_ALIGNED = TILE_N / PACKED_ROWS % 4 == 0;
constexpr int WEIGHT_SCALES = SCALES_ALIGNED ? TILE_N / PACKED_ROWS : 4 * ceil_div(TILE_N / PACKED_ROWS + 3, 4);

// A block asks for no more registers than it needs, so that the kernel that quantizes can run beside it.
constexpr int COPIER_REGISTERS = CONSUMERS == 3 ? 32 : 40;
constexpr int LIVE_REGISTERS = VALUES + WIDTH / 2 + (SCALE_ROWS == 1 ? 64 : 48);
constexpr int BLOCK_REGISTERS = 8 * least(ceil_div(CONSUMERS * least(LIVE_REGISTERS, 240) + COPIER_REGISTERS, 8 * (CONSUMERS + 1)),
                                          512 / 8 / (CONSUMERS + 1));
constexpr int CONSUMER_REGISTERS = ((CONSUMERS + 1) * BLOCK_REGISTERS - COPIER_REGISTERS) / CONSUMERS / 8 * 8;

struct Arguments {
  Problem problem;
  TensorMap tokens, out;
};

struct alignas(16) Stage {
  float token_scales[TILE_M];
  float weight_scales[WEIGHT_SCALES];
  Barrier full, empty;
};

using Splits = SplitSum<SPLITS, WARPS, VALUES>;
using Out = Outbox<BOX_COLUMNS, OUT_BOXES ? OUT_BOXES : 1>;
constexpr int OUT_BYTES = OUT_BOXES ? WARPS * sizeof(Out) : 16;
constexpr int STAGES = (SHARED_BYTES - OUT_BYTES - sizeof(Splits) - 16) / ((TILE_M + TILE_N) * GROUP + sizeof(Stage));

struct Shared {
  u8 tokens[STAGES][TILE_M * GROUP];
  u8 weights[STAGES][TILE_N * GROUP];
  u8 outboxes[OUT_BYTES];
  Stage stages[STAGES];
  Splits splits;
};
static_assert(STAGES >= 2 && sizeof(Shared) <= SHARED_BYTES);

// This block's place in its cluster, and the tiles that it takes.
struct Schedule {
  int cluster_m, cluster_n, split, down, across, band;

  INLINE explicit Schedule(const Problem& problem)
      : cluster_m(blockIdx.x % CLUSTER_M),
        cluster_n(blockIdx.x / CLUSTER_M % CLUSTER_N),
        split(blockIdx.x / SHARERS % SPLITS),
        down(ceil_div(problem.tokens.rows, TILE_M * CLUSTER_M)),
        across(ceil_div(problem.n, TILE_N * CLUSTER_N)),
        band(problem.band) {}

  // Going down a band before going across keeps the tokens and weights that are in use at one time within L2.
  INLINE int2 corner(u32 turn) const {
    const u32 top = turn / (band * across) * band, within = turn - top * across, height = min(band, down - int(top));
    return {int((top + within % height) * CLUSTER_M + cluster_m) * TILE_M,
            int(within / height * CLUSTER_N + cluster_n) * TILE_N};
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

constexpr int TOKEN_SLICE = TILE_M / CLUSTER_N, WEIGHT_SLICE = TILE_N / CLUSTER_M;

INLINE void copy_codes(const Arguments& arguments, Shared& shared, const Schedule& schedule) {
  const Problem& problem = arguments.problem;
  const u64 policy = cache_policy(schedule.down == 1);
  const int token_slice = schedule.cluster_n * TOKEN_SLICE, weight_slice = schedule.cluster_m * WEIGHT_SLICE;
  constexpr int ROW_OF_CLUSTER = ((1 << SHARERS) - 1) / ((1 << CLUSTER_M) - 1), COLUMN_OF_CLUSTER = (1 << CLUSTER_M) - 1;
  const u16 token_ranks = ROW_OF_CLUSTER << (schedule.split * SHARERS + schedule.cluster_m);
  const u16 weight_ranks = COLUMN_OF_CLUSTER << (schedule.split * SHARERS + schedule.cluster_n * CLUSTER_M);

  Cursor<STAGES> at;
  const u64 keep = cache_policy(false);
  schedule.for_each_tile([&](int first_token, int first_row) {
    const int first_scale = first_row / PACKED_ROWS & ~3;
    const u32 weight_scale_bytes = problem.weight_scale_bytes(first_scale, WEIGHT_SCALES);
    const u32 token_scale_bytes = 16 * ceil_div(max(0, min(TILE_M, problem.tokens.rows - first_token)), 4);
    const u32 fixed_bytes = TILE_M * GROUP + token_scale_bytes + weight_scale_bytes;
#pragma unroll 1
    for (int group = schedule.split; group < problem.groups; group += SPLITS, at.advance()) {
      Stage& stage = shared.stages[at.stage];
      stage.empty.wait(at.lap ^ 1);
      stage.full.arrive_expecting(fixed_bytes + problem.weight_bytes(group, first_row, TILE_N));
      problem.load_weights<(CLUSTER_M > 1)>(shared.weights[at.stage] + weight_slice * GROUP, group,
                                            first_row + weight_slice, WEIGHT_SLICE, stage.full, policy, weight_ranks);
      load_box<(CLUSTER_N > 1)>(shared.tokens[at.stage] + token_slice * GROUP, arguments.tokens, group * GROUP,
                                first_token + token_slice, stage.full, token_ranks);
      if (weight_scale_bytes) {
        const float* from = problem.weight_scales_at(group, first_scale);
        load_bytes<false>(stage.weight_scales, from, weight_scale_bytes, stage.full, keep, 0);
      }
      if (token_scale_bytes) {
        const float* from = problem.token_scales + group * problem.token_scale_group_stride + first_token;
        load_bytes<false>(stage.token_scales, from, token_scale_bytes, stage.full, keep, 0);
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
// While a warpgroup adds a step to its totals, the tensor cores have only the other's step to work on, and idle if
// this one is late with its next. So all else that a step needs is done in the shadow of the group's last wgmmas:
// waiting for the next stage, and reading scales.
struct Multiplier {
  static constexpr int RUNS = WIDTH / gcd(WIDTH, SCALE_RUN == 1 ? WIDTH : SCALE_RUN);  // of columns, in a step

  Shared& shared;
  const int first_slab_row, strip, first_sharer;
  Cursor<STAGES> at;
  int scale_skip;                // scales at the start of a stage that belong to the tile before
  float scales[STEPS][RUNS][2];  // for this lane's two rows: the token's scale, times the weights' if they share one
  u32 tokens, weights;

  INLINE Multiplier(Shared& shared, int warp, int first_sharer)
      : shared(shared), first_slab_row(warp / 4 * SLABS * 64), strip(first_slab_row + warp % 4 * 16),
        first_sharer(first_sharer) {}

  INLINE void read_scales(const Stage& stage, int step) {
#pragma unroll
    for (int i = 0; i < 2 * RUNS; ++i) {
      const int column = (step % PASSES * WIDTH + i / 2 * (WIDTH / RUNS)) / SCALE_RUN * SCALE_RUN;
      const float token = stage.token_scales[step / PASSES * 64 + strip + lane_index() / 4 + i % 2 * 8];
      scales[step][i / 2][i % 2] = SCALE_RUN == 1 ? token : token * stage.weight_scales[scale_skip + column / PACKED_ROWS];
    }
  }

  // Readies the stage at the cursor, which is full, for all but its last step.
  INLINE void enter_stage() {
    tokens = describe_tile(shared.tokens[at.stage] + first_slab_row * GROUP);
    weights = describe_tile(shared.weights[at.stage]);
    asm volatile("" : "+r"(tokens), "+r"(weights));  // or the compiler works them out at the top of the loop
#pragma unroll
    for (int step = 0; step < STEPS - 1; ++step) read_scales(shared.stages[at.stage], step);
  }

  INLINE void start(Sum<CODE> (&sums)[WIDTH / 2], int step) {
    pin(sums);
    wgmma_begin();
#pragma unroll
    for (int k = 0; k < GROUP; k += 32) {
      wgmma(sums, tokens + (step / PASSES * 64 * GROUP + k) / 16, weights + (step % PASSES * WIDTH * GROUP + k) / 16, k);
    }
    wgmma_commit();
  }

  INLINE void free(Stage& stage) {
    __syncwarp();
    if constexpr (SHARERS == 1) {
      if (lane_index() == 0) stage.empty.arrive();
    } else {
      if (lane_index() < SHARERS) stage.empty.arrive_at(first_sharer + lane_index());
    }
  }

  INLINE void multiply(float (&totals)[VALUES], int first_row, int groups) {
    scale_skip = SCALES_ALIGNED ? 0 : first_row / PACKED_ROWS % 4;
    shared.stages[at.stage].full.wait(at.lap);
    enter_stage();
#pragma unroll 1
    for (; groups > 0; --groups) {
      Stage& stage = shared.stages[at.stage];
#pragma unroll
      for (int step = 0; step < STEPS; ++step) {
        const bool last = step == STEPS - 1;
        Sum<CODE> sums[WIDTH / 2];
        start(sums, step);
        if (last) {
          at.advance();
          if (groups > 1) shared.stages[at.stage].full.wait(at.lap);
          read_scales(stage, step);
          enter_stage();
        }
        const float4* own_scales = reinterpret_cast<float4*>(stage.weight_scales + step % PASSES * WIDTH) + lane_index() % 4;
        float4 own[WIDTH / 16];
        if constexpr (SCALE_RUN == 1) {
#pragma unroll
          for (int j = 0; j < least(EARLY, WIDTH / 16); ++j) own[j] = own_scales[4 * j];
        }
        wgmma_wait<0>();
        pin(sums);
        if (last && SCALE_RUN > 1) free(stage);

#pragma unroll
        for (int j = 0; j < WIDTH / 16; ++j) {
          if (SCALE_RUN == 1 && j + EARLY < WIDTH / 16) own[j + EARLY] = own_scales[4 * (j + EARLY)];
#pragma unroll
          for (int i = 0; i < 8; ++i) {
            float scale = scales[step][16 * j / (WIDTH / RUNS)][i / 2 % 2];
            if constexpr (SCALE_RUN == 1) scale *= i < 4 ? (i % 2 ? own[j].y : own[j].x) : (i % 2 ? own[j].w : own[j].z);
            float& total = totals[step * WIDTH / 2 + 8 * j + i];
            total = fmaf(float(sums[8 * j + i]), scale, total);
          }
        }
        if (last && SCALE_RUN == 1) free(stage);
      }
    }
  }
};

template <int BOXES = OUT_BOXES>
INLINE void consume(const Arguments& arguments, Shared& shared, const Schedule& schedule, int warp) {
  const Problem& problem = arguments.problem;
  auto& outbox = reinterpret_cast<Outbox<BOX_COLUMNS, BOXES ? BOXES : 1>*>(shared.outboxes)[BOXES ? warp : 0];
  Multiplier multiplier(shared, warp, schedule.split * SHARERS);
  schedule.for_each_tile([&](int first_token, int first_row) {
    float totals[VALUES] = {};
    multiplier.multiply(totals, first_row, ceil_div(problem.groups - schedule.split, SPLITS));
    if (!shared.splits.add(totals, warp, schedule.split, blockIdx.x % SHARERS, SHARERS)) return;

    const int strip = first_token + warp / 4 * SLABS * 64 + warp % 4 * 16;
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) {
      float* values = totals + slab * TILE_N / 2;
      if constexpr (HAS_BIAS) add_bias<TILE_N>(problem, values, first_row);
      if constexpr (BOXES == 0) store_directly<TILE_N, PAIRS>(problem, values, strip + slab * 64, first_row);
    }
    if constexpr (BOXES > 0) outbox.template store<SLABS, TILE_N>(arguments.out, totals, strip, first_row);
  });
  if constexpr (BOXES > 0) outbox.drain();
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
    if constexpr (OUT_BOXES > 0) prefetch_map(arguments.out);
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
      if (elect_one()) copy_codes(arguments, shared, schedule);
    } else if (warp == WARPS + 1) {
      const int2 first = schedule.corner(blockIdx.x / CLUSTER);
      if (first.x == 0) problem.prefetch_weights(schedule.split, SPLITS, first.y, TILE_N);
    }
  }
}
