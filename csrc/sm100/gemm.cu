// Blackwell's FP8 GEMM on tcgen05, for tokens that arrive as codes. It is persistent and warp-specialised.
//
//                 BLOCK_N weight rows
//                 +--------+--------+          The tensor cores sum into a ring of BUFFERS accumulators in tensor
//        32       | warp 0 | warp 4 |          memory. With FP32 scales a buffer takes one K block, and is scaled into
//      tokens     +--------+--------+          registers while the next one fills. With MX the tensor cores apply the
//                 :  four times this tall      scales, and a buffer takes all of K.
//
//   epilogue warps   each thread holds one token's FP32 totals for a strip of half the weight rows, and stores them
//   producer warp    one lane loads the codes by TMA; all lanes copy scales, word by word and in any layout
//   MMA warp         owns the tensor memory, and issues the MMAs
//
// full[stage]      completes on the bytes of the codes, and on each lane of the producer once its scales have landed
// empty[stage]     on the MMAs that read it and, with FP32 scales, on every epilogue warp
// summed[buffer]   on the MMAs that wrote it
// drained[buffer]  on every epilogue warp
//
// Rows and tokens past the end keep whatever shared memory held. They reach only results that are never stored.
//
// Macros: those of common/epilogue.cuh; MX, if both operands' scales are E8M0; BLOCK_N; SHARED_BYTES.
#include "common/epilogue.cuh"
#include "common/pipeline.cuh"
#include "common/scheduler.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/tcgen05.cuh"
#include "ptx/tma.cuh"
#include "sm100/descriptors.cuh"

constexpr int BLOCK_M = TENSOR_LANES, STRIP = BLOCK_N / 2, DEPTH = 32;
constexpr int CHUNK = 8;  // columns a load; ptxas keeps a few in flight
constexpr int WARPS = 8, PRODUCER = WARPS, MMA_WARP = WARPS + 1;
static_assert(BLOCK_N % 64 == 0 && BLOCK_N <= 256);

// Strips start at multiples of their width, so runs of this many of their rows always share a scale.
constexpr int SCALE_RUN = gcd(STRIP, SCALE_ROWS);
constexpr int WEIGHT_SCALES = MX ? 128 * ceil_div(BLOCK_N, 128) : BLOCK_N / SCALE_RUN;

struct Arguments {
  TensorMap tokens;  // in boxes of up to BLOCK_M rows
  TensorMap tail;    // of the weights
  Problem problem;
};

struct alignas(128) Scales {
  u32 tokens[BLOCK_M], weights[WEIGHT_SCALES];
};

constexpr int STAGES = min_of(8, (SHARED_BYTES - 256) / ((BLOCK_M + BLOCK_N) * BLOCK_K + sizeof(Scales)));

// Each stage's exponents have columns of their own, since a copy need not wait for the MMAs before it.
constexpr int EXPONENT_COLUMNS = MX ? (BLOCK_M + WEIGHT_SCALES) / 32 : 0;
constexpr int BUFFERS = min_of(4, (TENSOR_COLUMNS - STAGES * EXPONENT_COLUMNS) / BLOCK_N);

struct Shared {
  u8 tokens[STAGES][BLOCK_M * BLOCK_K];
  u8 weights[STAGES][BLOCK_N * BLOCK_K];
  Scales scales[STAGES];
  Barrier full[STAGES], empty[STAGES], summed[BUFFERS], drained[BUFFERS];
  u32 tensor_memory;
};
static_assert(STAGES >= 4 && BUFFERS >= (MX ? 1 : 2) && sizeof(Shared) <= SHARED_BYTES);
static_assert(2 * sizeof(Shared) > 228 * 1024, "a second block on the SM would wait for the tensor memory");

using Scheduler = PersistentScheduler<DenseTiles<BLOCK_M, BLOCK_N>>;

INLINE void copy_scales(const Problem& problem, Scales& to, int k_block, const Tile& tile) {
  const float* token_scales = problem.token_scales + k_block * problem.token_scale_k_stride;
#pragma unroll
  for (int first = 0; first < BLOCK_M; first += 32) {
    const int i = first + lane_index(), token = tile.first_token + i;
    cp_async_4(token < tile.end_token, shared_address(to.tokens + (MX ? exponent_place(i) : i)),
               token_scales + (token >> problem.token_scale_bits) * problem.token_scale_row_stride);
  }
  const float* weight_scales = tile.weight_scales_at(problem, k_block, 0);
#pragma unroll
  for (int first = 0; first < BLOCK_N / SCALE_RUN; first += 32) {
    const int i = first + lane_index(), row = tile.first_row + i * SCALE_RUN;
    cp_async_4(i < BLOCK_N / SCALE_RUN && row < problem.n, shared_address(to.weights + (MX ? exponent_place(i) : i)),
               weight_scales + row / SCALE_ROWS);
  }
}

INLINE void produce(const Arguments& arguments, Shared& shared, const Scheduler& scheduler) {
  const Problem& problem = arguments.problem;
  const u32 token_bytes = min(BLOCK_M, problem.tokens.rows) * BLOCK_K;
  PipelineState<STAGES> pipe;
  scheduler.for_each_tile([&](int index) {
    const Tile tile = scheduler.tile(index);
    const int first_token = tile.first_token, first_row = tile.first_row;
    const u64 policy = cache_policy(tile.token_tiles == 1);
#pragma unroll 1
    for (int k_block = 0; k_block < problem.k_blocks; ++k_block, pipe.advance()) {
      Barrier& full = shared.full[pipe.stage];
      shared.empty[pipe.stage].wait(pipe.phase ^ 1);
      if (elect_one()) {
        const bool whole = k_block < problem.whole_k_blocks;
        const u32 weight_bytes = (whole ? min(BLOCK_N, problem.n - first_row) : BLOCK_N) * BLOCK_K;
        full.arrive_expecting(token_bytes + weight_bytes);
        if (whole) {
          const u8* from = tile.weights_at(problem, k_block, first_row);
          bulk_load<false>(shared.weights[pipe.stage], from, weight_bytes, full, policy, 0);
        } else {
          tma_load_2d<false>(shared.weights[pipe.stage], arguments.tail, 0, first_row, full, 0);
        }
        const int first_column = k_block * BLOCK_K - problem.tokens.offset;
        tma_load_2d<false>(shared.tokens[pipe.stage], arguments.tokens, first_column, first_token, full, 0);
      }
      copy_scales(problem, shared.scales[pipe.stage], k_block, tile);
      cp_async_arrive(full);
    }
  });
  cp_async_commit();
  cp_async_wait<0>();
}

// Queues one K block's MMAs into `sums`, which start afresh unless `add`.
INLINE void multiply_stage(Shared& shared, int stage, u32 sums, bool add, u32 tensor_memory) {
  const u32 token_exponents = tensor_memory + tensor_place(0, BUFFERS * BLOCK_N + stage * EXPONENT_COLUMNS);
  if constexpr (MX) {
    fence_proxy_async();  // the exponents came as ordinary writes
#pragma unroll
    for (int column = 0; column < EXPONENT_COLUMNS; column += 4) {
      const u32 from = shared_address(&shared.scales[stage]) + column * 32 * sizeof(u32);
      copy_to_tensor_memory(token_exponents + column, describe_exponents(from));
    }
  }
  const u64 tokens = describe_codes(shared_address(shared.tokens[stage]));
  const u64 weights = describe_codes(shared_address(shared.weights[stage]));
#pragma unroll
  for (int step = 0; step < BLOCK_K / DEPTH; ++step) {
    const u64 a = tokens + step * DEPTH / 16, b = weights + step * DEPTH / 16;
    if constexpr (MX) {
      tcgen05_mma(sums, a, b, describe_scaled_mma(BLOCK_N, step), token_exponents, token_exponents + BLOCK_M / 32,
                  add || step > 0);
    } else {
      tcgen05_mma(sums, a, b, describe_mma(BLOCK_N), add || step > 0);
    }
  }
}

INLINE void issue_mmas(const Problem& problem, Shared& shared, const Scheduler& scheduler, u32 tensor_memory) {
  PipelineState<STAGES> pipe;
  PipelineState<BUFFERS> buffer;
  scheduler.for_each_tile([&](int) {
#pragma unroll 1
    for (int k_block = 0; k_block < problem.k_blocks; ++k_block, pipe.advance()) {
      const bool first = !MX || k_block == 0, last = !MX || k_block == problem.k_blocks - 1;
      if (first) shared.drained[buffer.stage].wait(buffer.phase ^ 1);
      shared.full[pipe.stage].wait(pipe.phase);
      tensor_fence_after_barrier();
      multiply_stage(shared, pipe.stage, tensor_memory + tensor_place(0, buffer.stage * BLOCK_N), !first,
                     tensor_memory);
      tcgen05_commit(shared.empty[pipe.stage]);
      if (last) tcgen05_commit(shared.summed[buffer.stage]), buffer.advance();
    }
  });
}

struct EpilogueWarp {
  Shared& shared;
  const int token, strip;  // within the tile
  const u32 first_sums;    // this warp's corner of the first buffer
  PipelineState<STAGES> pipe;
  PipelineState<BUFFERS> buffer;

  // Calls `take` with each column's number and its sum from the next buffer, and then hands the buffer back.
  template <class Take>
  INLINE void drain(Take take) {
    shared.summed[buffer.stage].wait(buffer.phase);
    __syncwarp();
    tensor_fence_after_barrier();
#pragma unroll
    for (int first = 0; first < STRIP; first += CHUNK) {
      float sums[CHUNK];
      load_tensor_memory(sums, first_sums + tensor_place(0, buffer.stage * BLOCK_N + first));
      wait_for_tensor_load(sums);
      if (first + CHUNK == STRIP) {
        tensor_fence_before_barrier();
        __syncwarp();
        if (lane_index() == 0) shared.drained[buffer.stage].arrive();
      }
#pragma unroll
      for (int i = 0; i < CHUNK; ++i) take(first + i, sums[i]);
    }
    buffer.advance();
  }

  INLINE void free_stage(Reads reads) {
    __syncwarp();
    if (lane_index() == 0) shared.empty[pipe.stage].arrive(reads);
    pipe.advance();
  }

  INLINE void add_k_block(float (&totals)[STRIP]) {
    shared.full[pipe.stage].wait(pipe.phase);
    const u32* weight_scales = shared.scales[pipe.stage].weights + strip / SCALE_RUN;
    const float scale = __uint_as_float(shared.scales[pipe.stage].tokens[token]);
    Reads reads;
    if constexpr (SCALE_ROWS > 1) {
      float scales[STRIP / SCALE_RUN];
#pragma unroll
      for (int i = 0; i < STRIP / SCALE_RUN; ++i) reads.add(scales[i] = scale * __uint_as_float(weight_scales[i]));
      free_stage(reads);
      drain([&](int i, float sum) { totals[i] = fmaf(sum, scales[i / SCALE_RUN], totals[i]); });
    } else {
      drain([&](int i, float sum) { totals[i] = fmaf(sum * __uint_as_float(weight_scales[i]), scale, totals[i]); });
#pragma unroll
      for (int i = 0; i < STRIP; i += 4) reads.add(totals[i]);  // one for each vector of scales
      free_stage(reads);
    }
  }

  INLINE void finish_tile(const Problem& problem, const Scheduler& scheduler, int index) {
    float totals[STRIP] = {};
    if constexpr (MX) {
      drain([&](int i, float sum) { totals[i] = sum; });
    } else {
#pragma unroll 1
      for (int k_block = 0; k_block < problem.k_blocks; ++k_block) add_k_block(totals);
    }
    const Tile tile = scheduler.tile(index);  // not sooner: the loop has no registers to spare
#pragma unroll
    for (int first = 0; first < STRIP; first += 8) {
      const ColumnEpilogue<8> columns(problem, tile, tile.first_row + strip + first);
      columns.store(problem, tile, tile.first_token + token, totals + first);
    }
  }
};

extern "C" __global__ __launch_bounds__(32 * (WARPS + 2),
                                        1) void sm100_gemm(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Problem& problem = arguments.problem;
  const Scheduler scheduler(problem);
  const int warp = warp_index(), lane = lane_index();

  if (warp == PRODUCER) {
    if (lane < STAGES) shared.full[lane].init(1 + 32), shared.empty[lane].init(1 + (MX ? 0 : WARPS));
    if (lane < BUFFERS) shared.summed[lane].init(1), shared.drained[lane].init(WARPS);
    fence_barrier_init();
  } else if (warp == MMA_WARP) {
    allocate_tensor_memory(shared.tensor_memory, TENSOR_COLUMNS);
  }
  tensor_fence_before_barrier();
  __syncthreads();
  tensor_fence_after_barrier();
  const u32 tensor_memory = shared.tensor_memory;
  wait_for_previous_kernel();

  if (warp == PRODUCER) {
    produce(arguments, shared, scheduler);
  } else if (warp == MMA_WARP) {
    issue_mmas(problem, shared, scheduler, tensor_memory);
  } else {
    const int quarter = warp % 4 * 32, strip = warp / 4 * STRIP;
    EpilogueWarp epilogue{shared, quarter + lane, strip, tensor_memory + tensor_place(quarter, strip)};
    scheduler.for_each_tile([&](int index) { epilogue.finish_tile(problem, scheduler, index); });
  }
  tensor_fence_before_barrier();
  __syncthreads();
  tensor_fence_after_barrier();
  if (warp == MMA_WARP) free_tensor_memory(tensor_memory, TENSOR_COLUMNS);
}
