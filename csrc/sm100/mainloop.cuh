// The tcgen05 kernel's main loop: one warp issues the MMAs, and the epilogue warps take the sums from tensor memory.
#pragma once
#include "ptx/tcgen05.cuh"
#include "sm100/tile.cuh"

constexpr int DEPTH = 32;  // of K, in one MMA
constexpr int CHUNK = 8;   // columns a load; ptxas keeps a few in flight

// Queues one K block's MMAs into `sums`, which start afresh unless `add`.
INLINE void multiply_stage(Shared& shared, int stage, u32 sums, bool add, u32 tensor_memory) {
  const u32 token_exponents = tensor_memory + tensor_place(0, BUFFERS * COLUMNS + stage * EXPONENT_COLUMNS);
  const u32 weight_exponents = token_exponents + TOKEN_WORDS / 32;
  if constexpr (MX) {
    fence_proxy_async();  // the exponents came as ordinary writes
    const u64 first = describe_exponents(shared_address(shared.scales));
#pragma unroll
    for (int column = 0; column < EXPONENT_COLUMNS; column += 4) {
      copy_to_tensor_memory(token_exponents + column, moved(first, stage * (sizeof(Scales) / 16) + column * 8));
    }
  }
#pragma unroll
  for (int step = 0; step < BLOCK_K / DEPTH; ++step) {
    auto operand = [&](auto& stages) {
      return moved(describe_codes(shared_address(stages)), stage * (sizeof(stages[0]) / 16) + step * DEPTH / 16);
    };
    const u64 tokens = operand(shared.tokens), weights = operand(shared.weights);
    const u64 a = SWAPPED ? weights : tokens, b = SWAPPED ? tokens : weights;
    if constexpr (MX) {
      tcgen05_mma(sums, a, b, describe_scaled_mma(COLUMNS, step), SWAPPED ? weight_exponents : token_exponents,
                  SWAPPED ? token_exponents : weight_exponents, add || step > 0);
    } else if constexpr (INTEGERS) {
      tcgen05_integer_mma(sums, a, b, describe_integer_mma(COLUMNS), add || step > 0);
    } else {
      tcgen05_mma(sums, a, b, describe_mma(COLUMNS), add || step > 0);
    }
  }
}

INLINE void issue_mmas(const Problem& problem, Shared& shared, const Scheduler& scheduler, u32 tensor_memory) {
  PipelineState<STAGES> pipe;
  PipelineState<BUFFERS> buffer;
  const int k_blocks = own_k_blocks(problem, scheduler);
  const int in_one_sum = PROMOTES ? 1 : k_blocks;
  scheduler.for_each_tile([&](int) {
#pragma unroll 1
    for (int left = PROMOTES ? k_blocks : 1; left > 0; --left, buffer.advance()) {
      shared.drained[buffer.stage].wait(buffer.phase ^ 1);
#pragma unroll 1
      for (int i = 0; i < in_one_sum; ++i, pipe.advance()) {
        shared.full[pipe.stage].wait(pipe.phase);
        tensor_fence_after_barrier();
        multiply_stage(shared, pipe.stage, tensor_memory + tensor_place(0, buffer.stage * COLUMNS), i > 0,
                       tensor_memory);
        tcgen05_commit(shared.empty[pipe.stage]);
      }
      tcgen05_commit(shared.summed[buffer.stage]);
    }
  });
}

// Where an epilogue thread's values lie in the tile.
struct Strip {
  int lane, first_column;

  INLINE explicit Strip(int warp) : lane(warp % 4 * 32 + lane_index()), first_column(warp / 4 * PIECE) {}

  // From the first column to that of value `i`.
  static constexpr int offset(int i) { return i / PIECE * SLAB + i % PIECE; }
};

// An epilogue warp's side of the main loop.
struct Accumulators {
  Shared& shared;
  const Strip strip;
  const u32 first_sums;  // this warp's corner of the first buffer
  PipelineState<STAGES> pipe;
  PipelineState<BUFFERS> buffer;

  // Calls `take` with each value's number and its sum from the next buffer, and then hands the buffer back.
  template <class Take>
  INLINE void drain(Take take) {
    shared.summed[buffer.stage].wait(buffer.phase);
    __syncwarp();
    tensor_fence_after_barrier();
#pragma unroll
    for (int first = 0; first < STRIP; first += CHUNK) {
      float sums[CHUNK];
      load_tensor_memory(sums, first_sums + tensor_place(0, buffer.stage * COLUMNS + Strip::offset(first)));
      wait_for_tensor_load(sums);
      if (first + CHUNK == STRIP) {
        tensor_fence_before_barrier();
        __syncwarp();
        if (lane_index() == 0) shared.drained[buffer.stage].arrive();
      }
#pragma unroll
      for (int i = 0; i < CHUNK; ++i) take(first + i, INTEGERS ? float(__float_as_int(sums[i])) : sums[i]);
    }
    buffer.advance();
  }

  INLINE void free_stage(Reads reads) {
    __syncwarp();
    if (lane_index() == 0) shared.empty[pipe.stage].arrive(reads);
    pipe.advance();
  }

  // Every config multiplies the two scales first, so all round alike.
  INLINE void promote(float (&totals)[STRIP]) {
    constexpr int RUN = SWAPPED ? 1 : SCALE_RUN;  // columns that share a scale
    shared.full[pipe.stage].wait(pipe.phase);
    const Scales& scales = shared.scales[pipe.stage];
    const float of_lane = !SWAPPED       ? __uint_as_float(scales.tokens[strip.lane])
                          : SHARING_ROWS ? __uint_as_float(scales.weights[strip.lane / SCALE_RUN])
                                         : 1.0f;
    const u32* of_columns = (SWAPPED ? scales.tokens : scales.weights) + strip.first_column / RUN;
    auto scale = [&](int i) {
      return SWAPPED || SHARING_ROWS ? of_lane * __uint_as_float(of_columns[Strip::offset(i) / RUN]) : of_lane;
    };
    Reads reads;
    if constexpr (STRIP / RUN <= 16) {  // few enough for registers, which frees the stage sooner
      float held[STRIP / RUN];
#pragma unroll
      for (int i = 0; i < STRIP / RUN; ++i) reads.add(held[i] = scale(i * RUN));
      free_stage(reads);
      drain([&](int i, float sum) { totals[i] = fmaf(sum, held[i / RUN], totals[i]); });
    } else {
      drain([&](int i, float sum) { totals[i] = fmaf(sum, scale(i), totals[i]); });
#pragma unroll
      for (int i = 0; i < STRIP; i += 4) reads.add(totals[i]);  // one for each vector of scales
      free_stage(reads);
    }
  }

  // `totals` come as zeros.
  INLINE void sum(float (&totals)[STRIP], int k_blocks) {
    if constexpr (PROMOTES) {
#pragma unroll 1
      for (; k_blocks > 0; --k_blocks) promote(totals);
    } else {
      drain([&](int i, float sum) { totals[i] = sum; });
    }
  }
};
