// The product for few tokens, whose time is that of reading the weights once.
//
// wgmma's rows come in 64s and its columns in 8s, so here the weights take the rows and the tokens the columns:
//
//                        TOKENS              A cluster of SPLITS blocks shares one tile. Block s takes groups
//                      +--------+            s, s + SPLITS, ... of K, so the whole grid reads the packed weight
//     64 weight rows   | slab 0 |            from front to back.
//     64 weight rows   | slab 1 |
//                      +--------+
//
//   warps 0-3    multiply a group, then add it, scaled, to FP32 totals; at the end they add up the splits and store
//   warp 4       copies the weights and their scales
//   the others   read tokens, eight at a time; quantize them unless they are codes already; and write them to the stage
//
// full[stage] completes on the weights' bytes, those of their scales, and one arrival per eight tokens.
// empty[stage] completes on the four multiplying warps.
//
// A block takes at most half an SM, so the next layer's blocks start beside it and keep DRAM busy across the boundary.
//
// Macros: those of problem.cuh; ALIGNED, TOKENS, SLABS, SPLITS, TOKEN_WARPS, BLOCKS_AN_SM, SHARED_BYTES.
#include "hopper/problem.cuh"
#include "hopper/split_sum.cuh"
#include "ptx/wgmma.cuh"

constexpr int ROWS = 64 * SLABS, PARTS = TOKENS / 8, VALUES = SLABS * TOKENS / 2;
constexpr int THREADS = 32 * (5 + TOKEN_WARPS);
constexpr int WEIGHT_SCALES = ROWS / PACKED_ROWS;

struct alignas(16) Stage {
  float token_scales[TOKENS];
  float weight_scales[WEIGHT_SCALES];
  Barrier full, empty;
};

using Splits = SplitSum<SPLITS, 4, VALUES>;
constexpr int STAGES = (SHARED_BYTES - sizeof(Splits) - 16) / ((ROWS + TOKENS) * GROUP + sizeof(Stage));

struct Shared {
  u8 weights[STAGES][ROWS * GROUP];
  u8 tokens[STAGES][TOKENS * GROUP];
  Stage stages[STAGES];
  Splits splits;
};
static_assert(STAGES >= 2 && sizeof(Shared) <= SHARED_BYTES);

// Groups that the token warps work on at once. With more than STAGES, a warp could mistake an earlier lap for its own.
constexpr int CREWS = least(TOKEN_WARPS / PARTS, STAGES);
static_assert(CREWS >= 1);

struct Work {
  int split, first_row, first_token;
};

INLINE void copy_weights(const Problem& problem, Shared& shared, Work work) {
  const u64 policy = cache_policy(gridDim.y == 1);
  const int first_scale = work.first_row / PACKED_ROWS;
  const u32 scale_bytes = problem.weight_scale_bytes(first_scale, WEIGHT_SCALES);
  const u32 bytes = problem.rows_within(work.first_row, ROWS) * GROUP;
  Cursor<STAGES> at;
  for (int group = work.split; group < problem.groups; group += SPLITS, at.advance()) {
    Stage& stage = shared.stages[at.stage];
    stage.empty.wait(at.lap ^ 1);
    if (group < problem.whole_groups) {
      stage.full.arrive_expecting(bytes + scale_bytes);
      load_bytes<false>(shared.weights[at.stage], problem.weights_at(group, work.first_row), bytes, stage.full,
                        policy, 0);
    } else {
      stage.full.arrive_expecting(ROWS * GROUP + scale_bytes);
      load_box<false>(shared.weights[at.stage], problem.tail, 0, work.first_row, stage.full, 0);
    }
    load_bytes<false>(stage.weight_scales, problem.weight_scales_at(group, first_scale), scale_bytes, stage.full, policy, 0);
  }
  release_next_kernel();  // DRAM is about to fall idle
}

// One warp's eight tokens of one group, on their way from global to shared memory.
template <class T>
struct Part {
  GroupShare<T> shares[2];
  float scales[2];

  static INLINE int row(int pass) { return pass * GROUPS_A_WARP + lane_index() / GROUP_LANES; }

  INLINE void load(const Problem& problem, int first_token, int group) {
#pragma unroll
    for (int pass = 0; pass < 2; ++pass) {
      shares[pass].template load<ALIGNED>(problem.tokens, first_token + row(pass), group);
      if constexpr (same<T, CODE>) {
        scales[pass] = *problem.token_scale_at(min(group, problem.groups - 1), first_token + row(pass));
      }
    }
  }

  INLINE void encode(uint2 (&codes)[2][2], float (&chosen)[2]) const {
#pragma unroll
    for (int pass = 0; pass < 2; ++pass) {
      if constexpr (same<T, CODE>) {
        const auto& words = shares[pass].words;
        codes[pass][0] = {words[0][0], words[0][1]}, codes[pass][1] = {words[1][0], words[1][1]};
        chosen[pass] = scales[pass];
      } else {
        chosen[pass] = shares[pass].template quantize<CODE>(codes[pass]);
      }
    }
  }
};

INLINE void fill_tokens(const Problem& problem, Shared& shared, Work work, int warp) {
  constexpr int STEP = CREWS * SPLITS;
  constexpr bool LOOK_AHEAD = sizeof(INPUT) <= 2 && ALIGNED;  // otherwise two parts do not fit the registers
  const int crew = warp / PARTS, first = warp % PARTS * 8, first_token = work.first_token + first;
  if (crew >= CREWS) return;
  Cursor<STAGES> at{crew};
  int group = work.split + crew * SPLITS;
  Part<INPUT> part, next;
  if constexpr (LOOK_AHEAD) next.load(problem, first_token, group);
  for (; group < problem.groups; group += STEP, at.advance(CREWS)) {
    if constexpr (LOOK_AHEAD) {
      part = next;
      next.load(problem, first_token, group + STEP);
    } else {
      part.load(problem, first_token, group);
    }
    uint2 codes[2][2];
    float scales[2];
    part.encode(codes, scales);

    Stage& stage = shared.stages[at.stage];
    stage.empty.wait(at.lap ^ 1);
#pragma unroll
    for (int pass = 0; pass < 2; ++pass) {
      const int row = first + part.row(pass);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const u32 place = swizzle(row * GROUP + GroupShare<INPUT>::column(half));
        *reinterpret_cast<uint2*>(shared.tokens[at.stage] + place) = codes[pass][half];
      }
      if (lane_index() % GROUP_LANES == 0) stage.token_scales[row] = scales[pass];
    }
    publish_shared();
    __syncwarp();
    if (lane_index() == 0) stage.full.arrive();
  }
}

INLINE void multiply(const Problem& problem, Shared& shared, Work work, int warp) {
  const int lane = lane_index();
  auto row = [&](int slab, int h) { return slab * 64 + warp * 16 + h * 8 + lane / 4; };
  float totals[VALUES] = {}, factors[SLABS][2], biases[SLABS][2];
#pragma unroll
  for (int i = 0; i < 2 * SLABS; ++i) {
    const int column = work.first_row + row(i / 2, i % 2);
    factors[i / 2][i % 2] = FACTORS ? problem.factors()[column] : 1.0f;
    biases[i / 2][i % 2] = problem.bias_at(column);
  }

  Cursor<STAGES> at;
  for (int group = work.split; group < problem.groups; group += SPLITS, at.advance()) {
    Stage& stage = shared.stages[at.stage];
    at.stage = __shfl_sync(~0u, at.stage, 0);  // moves the descriptors into uniform registers
    const u32 weights = describe_tile(shared.weights[at.stage]);
    const u32 tokens = describe_tile(shared.tokens[at.stage]);
    Sum<CODE> sums[SLABS][TOKENS / 2];
    stage.full.wait(at.lap);
    wgmma_begin();
#pragma unroll
    for (int k = 0; k < GROUP; k += 32) {
#pragma unroll
      for (int slab = 0; slab < SLABS; ++slab) {
        wgmma(sums[slab], weights + (slab * 64 * GROUP + k) / 16, tokens + k / 16, k);
      }
    }
    wgmma_commit();

    float weight_scales[SLABS][2];
    float2 token_scales[PARTS];
    Reads reads;
#pragma unroll
    for (int i = 0; i < 2 * SLABS; ++i) {
      weight_scales[i / 2][i % 2] = stage.weight_scales[scale_place(row(i / 2, SCALE_ROWS == 1 ? i % 2 : 0))];
      reads.add(weight_scales[i / 2][i % 2]);
    }
#pragma unroll
    for (int j = 0; j < PARTS; ++j) {
      token_scales[j] = reinterpret_cast<float2*>(stage.token_scales)[4 * j + lane % 4];
      reads.add(token_scales[j].x);
    }
    wgmma_wait<0>();
    __syncwarp();
    if (lane == 0) stage.empty.arrive(reads);

#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) {
      pin(sums[slab]);
#pragma unroll
      for (int i = 0; i < TOKENS / 2; ++i) {
        const float scale = (i % 2 ? token_scales[i / 4].y : token_scales[i / 4].x) * weight_scales[slab][i / 2 % 2];
        float& total = totals[slab * TOKENS / 2 + i];
        total = fmaf(float(sums[slab][i]), scale, total);
      }
    }
  }

  if constexpr (SPLITS > 1) cluster_wait();  // every block has started, and its inbox is ready
  if (!shared.splits.add(totals, warp, work.split, 0, 1)) return;
#pragma unroll
  for (int v = 0; v < VALUES; ++v) {
    const int slab = v / (TOKENS / 2), i = v % (TOKENS / 2), h = i / 2 % 2;
    if (SPLITS > 2 && v % 8 == 0) __syncwarp();  // or all addresses are worked out at once, and spill
    const int token = work.first_token + i / 4 * 8 + lane % 4 * 2 + i % 2;
    problem.store(token, work.first_row + row(slab, h), finished(totals[v], factors[slab][h], biases[slab][h]));
  }
}

extern "C" __global__ __launch_bounds__(THREADS, BLOCKS_AN_SM) void hopper_decode(
    const __grid_constant__ Problem problem) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int warp = warp_index();
  const Work work = {int(blockIdx.x % SPLITS), int(blockIdx.x / SPLITS * ROWS), int(blockIdx.y * TOKENS)};

  if (warp == 4 && blockIdx.y == 0) problem.prefetch_weights(work.split, SPLITS, work.first_row, ROWS);
  if (warp == 0) {
    for (int i = lane_index(); i < STAGES; i += 32) {
      shared.stages[i].full.init(1 + PARTS);
      shared.stages[i].empty.init(4);
    }
    if (lane_index() == 0) shared.splits.init();
    publish_barriers();
  }
  __syncthreads();
  if constexpr (SPLITS > 1) cluster_arrive();
  wait_for_previous_kernel();

  if (warp < 4) {
    multiply(problem, shared, work, warp);
  } else if (warp == 4) {
    if (elect_one()) copy_weights(problem, shared, work);
  } else {
    fill_tokens(problem, shared, work, warp - 5);
  }
}
