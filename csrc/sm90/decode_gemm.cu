// The product for few tokens, whose time is that of reading the weights once.
//
// wgmma's rows come in 64s and its columns in 8s, so here the weights take the rows and the tokens the columns:
//
//                        BLOCK_M              A cluster of SPLITS blocks shares one tile. Block s takes groups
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
// Macros: those of problem.cuh; ALIGNED, BLOCK_M, WGMMAS, SPLITS, TOKEN_WARPS, BLOCKS_PER_SM, SHARED_BYTES.
#include "sm90/problem.cuh"
#include "sm90/split_k.cuh"
#include "ptx/wgmma.cuh"

constexpr int BLOCK_N = 64 * WGMMAS, PARTS = BLOCK_M / 8, VALUES = WGMMAS * BLOCK_M / 2;
constexpr int THREADS = 32 * (5 + TOKEN_WARPS);
constexpr int WEIGHT_SCALES = BLOCK_N / PACKED_ROWS;

struct alignas(16) Stage {
  float token_scales[BLOCK_M];
  float weight_scales[WEIGHT_SCALES];
  Barrier full, empty;
};

using SplitK = SplitKReduction<SPLITS, 4, VALUES>;
constexpr int STAGES = (SHARED_BYTES - sizeof(SplitK) - 16) / ((BLOCK_N + BLOCK_M) * BLOCK_K + sizeof(Stage));

struct Shared {
  u8 weights[STAGES][BLOCK_N * BLOCK_K];
  u8 tokens[STAGES][BLOCK_M * BLOCK_K];
  Stage stages[STAGES];
  SplitK splits;
};
static_assert(STAGES >= 2 && sizeof(Shared) <= SHARED_BYTES);

// Groups that the token warps work on at once. With more than STAGES, a warp could mistake an earlier lap for its own.
constexpr int TEAMS = min_of(TOKEN_WARPS / PARTS, STAGES);
static_assert(TEAMS >= 1);

struct Work {
  int split, first_row, first_token;
};

INLINE void produce_weights(const Problem& problem, Shared& shared, Work work) {
  const u64 policy = cache_policy(gridDim.y == 1);
  const int first_scale = work.first_row / PACKED_ROWS;
  const u32 scale_bytes = problem.weight_scale_bytes(first_scale, WEIGHT_SCALES);
  const u32 bytes = problem.rows_within(work.first_row, BLOCK_N) * BLOCK_K;
  PipelineState<STAGES> pipe;
  for (int k_block = work.split; k_block < problem.k_blocks; k_block += SPLITS, pipe.advance()) {
    Stage& stage = shared.stages[pipe.stage];
    stage.empty.wait(pipe.phase ^ 1);
    if (k_block < problem.whole_k_blocks) {
      stage.full.arrive_expecting(bytes + scale_bytes);
      bulk_load<false>(shared.weights[pipe.stage], problem.weights_at(k_block, work.first_row), bytes, stage.full,
                        policy, 0);
    } else {
      stage.full.arrive_expecting(BLOCK_N * BLOCK_K + scale_bytes);
      tma_load_2d<false>(shared.weights[pipe.stage], problem.tail, 0, work.first_row, stage.full, 0);
    }
    bulk_load<false>(stage.weight_scales, problem.weight_scales_at(k_block, first_scale), scale_bytes, stage.full, policy, 0);
  }
  release_next_kernel();  // DRAM is about to fall idle
}

// One warp's eight tokens of one group, on their way from global to shared memory.
template <class T>
struct Part {
  TokenFragment<T> fragments[2];
  float scales[2];

  static INLINE int row(int pass) { return pass * TOKENS_PER_WARP + lane_index() / FRAGMENT_LANES; }

  INLINE void load(const Problem& problem, int first_token, int k_block) {
#pragma unroll
    for (int pass = 0; pass < 2; ++pass) {
      fragments[pass].template load<ALIGNED>(problem.tokens, first_token + row(pass), k_block);
      if constexpr (same<T, CODE>) {
        scales[pass] = *problem.token_scale_at(min(k_block, problem.k_blocks - 1), first_token + row(pass));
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
};

INLINE void produce_tokens(const Problem& problem, Shared& shared, Work work, int warp) {
  constexpr int STEP = TEAMS * SPLITS;
  constexpr bool LOOK_AHEAD = sizeof(INPUT) <= 2 && ALIGNED;  // otherwise two parts do not fit the registers
  const int team = warp / PARTS, first = warp % PARTS * 8, first_token = work.first_token + first;
  if (team >= TEAMS) return;
  PipelineState<STAGES> pipe{team};
  int k_block = work.split + team * SPLITS;
  Part<INPUT> part, next;
  if constexpr (LOOK_AHEAD) next.load(problem, first_token, k_block);
  for (; k_block < problem.k_blocks; k_block += STEP, pipe.advance(TEAMS)) {
    if constexpr (LOOK_AHEAD) {
      part = next;
      next.load(problem, first_token, k_block + STEP);
    } else {
      part.load(problem, first_token, k_block);
    }
    uint2 codes[2][2];
    float scales[2];
    part.encode(codes, scales);

    Stage& stage = shared.stages[pipe.stage];
    stage.empty.wait(pipe.phase ^ 1);
#pragma unroll
    for (int pass = 0; pass < 2; ++pass) {
      const int row = first + part.row(pass);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const u32 place = swizzle(row * BLOCK_K + TokenFragment<INPUT>::column(half));
        *reinterpret_cast<uint2*>(shared.tokens[pipe.stage] + place) = codes[pass][half];
      }
      if (lane_index() % FRAGMENT_LANES == 0) stage.token_scales[row] = scales[pass];
    }
    fence_proxy_async();
    __syncwarp();
    if (lane_index() == 0) stage.full.arrive();
  }
}

INLINE void multiply(const Problem& problem, Shared& shared, Work work, int warp) {
  const int lane = lane_index();
  auto row = [&](int wgmma_index, int h) { return wgmma_index * 64 + warp * 16 + h * 8 + lane / 4; };
  float totals[VALUES] = {}, factors[WGMMAS][2], biases[WGMMAS][2];
#pragma unroll
  for (int i = 0; i < 2 * WGMMAS; ++i) {
    const int column = work.first_row + row(i / 2, i % 2);
    factors[i / 2][i % 2] = FACTORS ? problem.factors()[column] : 1.0f;
    biases[i / 2][i % 2] = problem.bias_at(column);
  }

  PipelineState<STAGES> pipe;
  for (int k_block = work.split; k_block < problem.k_blocks; k_block += SPLITS, pipe.advance()) {
    Stage& stage = shared.stages[pipe.stage];
    pipe.stage = __shfl_sync(~0u, pipe.stage, 0);  // moves the descriptors into uniform registers
    const u32 weights = describe_tile(shared.weights[pipe.stage]);
    const u32 tokens = describe_tile(shared.tokens[pipe.stage]);
    Sum<CODE> sums[WGMMAS][BLOCK_M / 2];
    stage.full.wait(pipe.phase);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < BLOCK_K; k += 32) {
#pragma unroll
      for (int wgmma_index = 0; wgmma_index < WGMMAS; ++wgmma_index) {
        wgmma(sums[wgmma_index], weights + (wgmma_index * 64 * BLOCK_K + k) / 16, tokens + k / 16, k);
      }
    }
    wgmma_commit();

    float weight_scales[WGMMAS][2];
    float2 token_scales[PARTS];
    Reads reads;
#pragma unroll
    for (int i = 0; i < 2 * WGMMAS; ++i) {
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
    for (int wgmma_index = 0; wgmma_index < WGMMAS; ++wgmma_index) {
      fence_registers(sums[wgmma_index]);
#pragma unroll
      for (int i = 0; i < BLOCK_M / 2; ++i) {
        const float scale = (i % 2 ? token_scales[i / 4].y : token_scales[i / 4].x) * weight_scales[wgmma_index][i / 2 % 2];
        float& total = totals[wgmma_index * BLOCK_M / 2 + i];
        total = fmaf(float(sums[wgmma_index][i]), scale, total);
      }
    }
  }

  if constexpr (SPLITS > 1) cluster_wait();  // every block has started, and its inbox is ready
  if (!shared.splits.add(totals, warp, work.split, 0, 1)) return;
#pragma unroll
  for (int v = 0; v < VALUES; ++v) {
    const int wgmma_index = v / (BLOCK_M / 2), i = v % (BLOCK_M / 2), h = i / 2 % 2;
    if (SPLITS > 2 && v % 8 == 0) __syncwarp();  // or all addresses are worked out at once, and spill
    const int token = work.first_token + i / 4 * 8 + lane % 4 * 2 + i % 2;
    problem.store(token, work.first_row + row(wgmma_index, h), finished(totals[v], factors[wgmma_index][h], biases[wgmma_index][h]));
  }
}

extern "C" __global__ __launch_bounds__(THREADS, BLOCKS_PER_SM) void sm90_decode_gemm(
    const __grid_constant__ Problem problem) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int warp = warp_index();
  const Work work = {int(blockIdx.x % SPLITS), int(blockIdx.x / SPLITS * BLOCK_N), int(blockIdx.y * BLOCK_M)};

  if (warp == 4 && blockIdx.y == 0) problem.prefetch_weights(work.split, SPLITS, work.first_row, BLOCK_N);
  if (warp == 0) {
    for (int i = lane_index(); i < STAGES; i += 32) {
      shared.stages[i].full.init(1 + PARTS);
      shared.stages[i].empty.init(4);
    }
    if (lane_index() == 0) shared.splits.init();
    fence_barrier_init();
  }
  __syncthreads();
  if constexpr (SPLITS > 1) cluster_arrive();
  wait_for_previous_kernel();

  if (warp < 4) {
    multiply(problem, shared, work, warp);
  } else if (warp == 4) {
    if (elect_one()) produce_weights(problem, shared, work);
  } else {
    produce_tokens(problem, shared, work, warp - 5);
  }
}
