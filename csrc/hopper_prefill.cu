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
//   last warpgroup        its warp 0 copies codes and its warp 1 scales; it gives its registers to the consumers
//
// full[stage] completes on the codes' bytes and the 32 lanes that copy scales.
// empty[stage] completes on every consumer warp of the blocks that share loads, since a load overwrites all of them.
//
// Macros: those of problem.cuh; CONSUMERS, SLABS, PASSES, WIDTH, CLUSTER_M, CLUSTER_N, SPLITS, SHARED_BYTES;
// TOKENS_IN_REGISTERS, to read a slab once for all passes; SCRATCHES, 2 to start a step before adding the last one;
// OUT_BOXES a warp, of BOX_COLUMNS each, or 0 to store from registers; PAIRS.
#include "hopper/split_sum.cuh"
#include "hopper/store_strip.cuh"
#include "ptx/wgmma.cuh"

constexpr int TILE_M = CONSUMERS * SLABS * 64, TILE_N = PASSES * WIDTH;
constexpr int STEPS = SLABS * PASSES, VALUES = STEPS * WIDTH / 2, WARPS = 4 * CONSUMERS;
constexpr int SHARERS = CLUSTER_M * CLUSTER_N, CLUSTER = SHARERS * SPLITS;
static_assert(TILE_M % (8 * CLUSTER_N) == 0 && TILE_N % (8 * CLUSTER_M) == 0, "slices hold whole swizzle patterns");
static_assert(!TOKENS_IN_REGISTERS || SLABS == 1);

// Tiles start at multiples of TILE_N, so this many of their weight rows always share a scale.
constexpr int SCALE_RUN = gcd(TILE_N, SCALE_ROWS), WEIGHT_SCALES = TILE_N / SCALE_RUN;

// A block asks for no more registers than it needs, so that the kernel that quantizes can run beside it.
constexpr int COPIER_REGISTERS = CONSUMERS == 3 ? 32 : 40;
constexpr int LIVE_REGISTERS = VALUES + SCRATCHES * WIDTH / 2 + 16 * TOKENS_IN_REGISTERS + (SCALE_ROWS == 1 ? 64 : 48);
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
  const u64 policy = cache_policy(schedule.down == 1 && !(problem.flags & 4));
  const int token_slice = schedule.cluster_n * TOKEN_SLICE, weight_slice = schedule.cluster_m * WEIGHT_SLICE;
  constexpr int ROW_OF_CLUSTER = ((1 << SHARERS) - 1) / ((1 << CLUSTER_M) - 1), COLUMN_OF_CLUSTER = (1 << CLUSTER_M) - 1;
  const u16 token_ranks = ROW_OF_CLUSTER << (schedule.split * SHARERS + schedule.cluster_m);
  const u16 weight_ranks = COLUMN_OF_CLUSTER << (schedule.split * SHARERS + schedule.cluster_n * CLUSTER_M);

  Cursor<STAGES> at;
  schedule.for_each_tile([&](int first_token, int first_row) {
#pragma unroll 1
    for (int group = schedule.split; group < problem.groups; group += SPLITS, at.advance()) {
      Stage& stage = shared.stages[at.stage];
      stage.empty.wait(at.lap ^ 1);
      stage.full.arrive_expecting(TILE_M * GROUP + problem.weight_bytes(group, first_row, TILE_N));
      problem.load_weights<(CLUSTER_M > 1)>(shared.weights[at.stage] + weight_slice * GROUP, group,
                                            first_row + weight_slice, WEIGHT_SLICE, stage.full, policy, weight_ranks);
      load_box<(CLUSTER_N > 1)>(shared.tokens[at.stage] + token_slice * GROUP, arguments.tokens, group * GROUP,
                                first_token + token_slice, stage.full, token_ranks);
    }
  });
  release_next_kernel();
  if constexpr (SHARERS > 1) {  // other blocks still arrive at these barriers, so this one must outlive that
#pragma unroll 1
    for (int i = 0; i < STAGES; ++i, at.advance()) shared.stages[at.stage].empty.wait(at.lap ^ 1);
  }
}

// Scales of single rows are stored so that a lane finds its four of each 16 side by side.
INLINE int weight_scale_place(int i) { return SCALE_RUN > 1 ? i : (i & ~14) | (i & 6) << 1 | (i & 8) >> 2; }

INLINE void copy_scales(const Problem& problem, Shared& shared, const Schedule& schedule) {
  const int lane = lane_index();
  Cursor<STAGES> at;
  schedule.for_each_tile([&](int first_token, int first_row) {
#pragma unroll 1
    for (int group = schedule.split; group < problem.groups; group += SPLITS, at.advance()) {
      Stage& stage = shared.stages[at.stage];
      stage.empty.wait(at.lap ^ 1);
#pragma unroll 2
      for (int first = 0; first < TILE_M; first += 32) {
        copy_word(&stage.token_scales[first + lane], problem.token_scale_at(group, first_token + first + lane));
      }
#pragma unroll 2
      for (int i = lane; i < WEIGHT_SCALES; i += 32) {
        copy_word(&stage.weight_scales[weight_scale_place(i)], problem.weight_scale_at(group, first_row + i * SCALE_RUN));
      }
      stage.full.arrive_after_copies();
    }
  });
  wait_for_words();
}

// Adds one group of K to a warp's totals, and frees its stage.
INLINE void multiply_group(Shared& shared, Cursor<STAGES> at, int warp, int first_sharer, float (&totals)[VALUES]) {
  const int index = at.stage;
  Stage& stage = shared.stages[index];
  const int lane = lane_index(), first_slab_row = warp / 4 * SLABS * 64, strip = first_slab_row + warp % 4 * 16;
  const u32 token_tile = shared_address(shared.tokens[index]);
  const u32 tokens = describe_tile(shared.tokens[index] + first_slab_row * GROUP);
  const u32 weights = describe_tile(shared.weights[index]);
  stage.full.wait(at.lap);

  RowOperand rows[GROUP / 32] = {};
  if constexpr (TOKENS_IN_REGISTERS) {
#pragma unroll
    for (int k = 0; k < GROUP; k += 32) {
      load_matrices(rows[k / 32].words, token_tile + (swizzle((strip + lane % 16) * GROUP + lane / 16 * 16) ^ k));
    }
  }

  Sum<CODE> sums[SCRATCHES][WIDTH / 2];
  auto start = [&](int step) {
    if constexpr (ORDERED) named_wait<256>(1 + warp / 4);
    pin(sums[step % SCRATCHES]);
    wgmma_begin();
#pragma unroll
    for (int k = 0; k < GROUP; k += 32) {
      rows[k / 32].tile = tokens + (step / PASSES * 64 * GROUP + k) / 16;
      wgmma<TOKENS_IN_REGISTERS>(sums[step % SCRATCHES], rows[k / 32], weights + (step % PASSES * WIDTH * GROUP + k) / 16, k);
    }
    wgmma_commit();
    if constexpr (ORDERED) named_arrive<256>(1 + (warp / 4 + 1) % CONSUMERS);
  };
  auto free_stage = [&] {
    __syncwarp();
    if constexpr (SHARERS == 1) {
      if (lane == 0) stage.empty.arrive();
    } else {
      if (lane < SHARERS) stage.empty.arrive_at(first_sharer + lane);
    }
  };

  if constexpr (SCRATCHES == 2) start(0);
#pragma unroll
  for (int step = 0; step < STEPS; ++step) {
    const bool last = step == STEPS - 1;
    if (step + SCRATCHES - 1 < STEPS) start(step + SCRATCHES - 1);

    const int first_column = step % PASSES * WIDTH;
    const float* token_scales = stage.token_scales + step / PASSES * 64 + strip + lane / 4;
    const float token_scale[2] = {token_scales[0], token_scales[8]};
    float scales[WIDTH / 16][2];  // by 16 columns and by row
    if constexpr (SCALE_RUN > 1) {
#pragma unroll
      for (int i = 0; i < WIDTH / 8; ++i) {
        scales[i / 2][i % 2] = token_scale[i % 2] * stage.weight_scales[(first_column + i / 2 * 16) / SCALE_RUN];
      }
    }
    if (SCRATCHES == 2 && !last) {
      wgmma_wait<1>();
    } else {
      wgmma_wait<0>();
    }
    auto& sum = sums[step % SCRATCHES];
    pin(sum);
    if (SCALE_RUN > 1 && last) free_stage();

#pragma unroll
    for (int j = 0; j < WIDTH / 16; ++j) {
      float4 four;
      if constexpr (SCALE_RUN == 1) four = reinterpret_cast<float4*>(stage.weight_scales + first_column)[4 * j + lane % 4];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int h = i / 2 % 2;
        const float own = i < 4 ? (i % 2 ? four.y : four.x) : (i % 2 ? four.w : four.z);
        float& total = totals[step * WIDTH / 2 + 8 * j + i];
        total = fmaf(float(sum[8 * j + i]), SCALE_RUN == 1 ? token_scale[h] * own : scales[j][h], total);
      }
    }
    if (SCALE_RUN == 1 && last) free_stage();
  }
}

template <int BOXES = OUT_BOXES>
INLINE void consume(const Arguments& arguments, Shared& shared, const Schedule& schedule, int warp) {
  const Problem& problem = arguments.problem;
  auto& outbox = reinterpret_cast<Outbox<BOX_COLUMNS, BOXES ? BOXES : 1>*>(shared.outboxes)[BOXES ? warp : 0];
  Cursor<STAGES> at;
  if (ORDERED && warp / 4 == CONSUMERS - 1) named_arrive<256>(1);
  schedule.for_each_tile([&](int first_token, int first_row) {
    float totals[VALUES] = {};
#pragma unroll 1
    for (int group = schedule.split; group < problem.groups; group += SPLITS, at.advance()) {
      multiply_group(shared, at, warp, schedule.split * SHARERS, totals);
    }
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
      shared.stages[i].full.init(1 + 32);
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
      wait_for_previous_kernel();
      copy_scales(problem, shared, schedule);
    } else if (warp == WARPS + 2) {
      const int2 first = schedule.corner(blockIdx.x / CLUSTER);
      if (first.x == 0) problem.prefetch_weights(schedule.split, SPLITS, first.y, TILE_N);
    }
  }
}
