// The FP8 product on tcgen05, for tokens that arrive as codes. Blocks stay resident and take tiles in turn.
//
//                    COLUMNS weight rows
//                 +--------+--------+              The tensor cores sum into a ring of BUFFERS tiles in tensor memory.
//        32       | warp 0 | warp 4 |              With FP32 scales a buffer takes one group of K, and is scaled into
//      tokens     +--------+--------+              registers while the next one fills. With MX the tensor cores apply
//                 :  four times this tall          the scales, and a buffer takes all of K.
//
//   finishing warps   each thread holds one token's FP32 totals for a strip of half the rows, and stores them
//   copier            one lane starts the copies of codes; all lanes copy scales, word by word and in any layout
//   issuer            owns the tensor memory, and queues the products
//
// full[stage]      completes on the bytes of the codes, and on each lane of the copier once its scales have landed
// empty[stage]     on the products that read it and, with FP32 scales, on every finishing warp
// summed[buffer]   on the products that wrote it
// drained[buffer]  on every finishing warp
//
// Rows and tokens past the end keep whatever shared memory held: they reach only results that are never stored.
//
// Macros: INPUT, OUTPUT, BIAS; ACCUMULATE; ALIGNED_OUT; SCALE_ROWS; MX, if both operands' scales are E8M0;
// COLUMNS; SHARED_BYTES.
#include "blackwell/descriptors.cuh"
#include "mma/problem.cuh"
#include "ptx/copy.cuh"
#include "ptx/tcgen05.cuh"
#include "ptx/thread_copy.cuh"
#include "ring.cuh"
#include "tile_order.cuh"

constexpr int TOKENS = TENSOR_LANES, STRIP = COLUMNS / 2, DEPTH = 32;
constexpr int CHUNK = 8;  // columns a load; ptxas keeps a few in flight
constexpr int WARPS = 8, COPIER = WARPS, ISSUER = WARPS + 1;
static_assert(COLUMNS % 64 == 0 && COLUMNS <= 256);

// Strips start at multiples of their width, so runs of this many of their rows always share a scale.
constexpr int SCALE_RUN = gcd(STRIP, SCALE_ROWS);
constexpr int WEIGHT_SCALES = MX ? 128 * ceil_div(COLUMNS, 128) : COLUMNS / SCALE_RUN;

struct Arguments {
  TensorMap tokens;  // in boxes of up to TOKENS rows
  TensorMap tail;    // the weights' last, short group
  Problem problem;
};

struct alignas(128) Scales {
  u32 tokens[TOKENS], weights[WEIGHT_SCALES];
};

constexpr int STAGES = least(8, (SHARED_BYTES - 256) / ((TOKENS + COLUMNS) * GROUP + sizeof(Scales)));

// Each stage's exponents have columns of their own, since a copy need not wait for the products before it.
constexpr int EXPONENT_COLUMNS = MX ? (TOKENS + WEIGHT_SCALES) / 32 : 0;
constexpr int BUFFERS = least(4, (TENSOR_COLUMNS - STAGES * EXPONENT_COLUMNS) / COLUMNS);

struct Shared {
  u8 tokens[STAGES][TOKENS * GROUP];
  u8 weights[STAGES][COLUMNS * GROUP];
  Scales scales[STAGES];
  Barrier full[STAGES], empty[STAGES], summed[BUFFERS], drained[BUFFERS];
  u32 tensor_memory;
};
static_assert(STAGES >= 4 && BUFFERS >= (MX ? 1 : 2) && sizeof(Shared) <= SHARED_BYTES);
static_assert(2 * sizeof(Shared) > 228 * 1024, "a second block on the SM would wait for the tensor memory");

template <class Visit>
INLINE void for_each_turn(const Problem& problem, Visit visit) {
  const int tiles = ceil_div(problem.tokens.rows, TOKENS) * ceil_div(problem.n, COLUMNS);
#pragma unroll 1
  for (int turn = blockIdx.x; turn < tiles; turn += gridDim.x) visit(turn);
}

struct Corner {
  int first_token, first_row;
};

INLINE Corner corner_of(const Problem& problem, int turn) {
  const int down = ceil_div(problem.tokens.rows, TOKENS), across = ceil_div(problem.n, COLUMNS);
  const int2 tile = tile_of_turn(turn, down, across, 1 << problem.band_bits);
  return {tile.x * TOKENS, tile.y * COLUMNS};
}

INLINE void copy_scales(const Problem& problem, Scales& to, int group, int first_token, int first_row) {
  const float* token_scales = problem.token_scales + group * problem.token_scale_group_stride;
#pragma unroll
  for (int first = 0; first < TOKENS; first += 32) {
    const int i = first + lane_index(), token = first_token + i;
    copy_scale(token < problem.tokens.rows, shared_address(to.tokens + (MX ? exponent_place(i) : i)),
               token_scales + (token >> problem.token_scale_bits) * problem.token_scale_row_stride);
  }
  const u32* weight_scales = problem.weight_scales + i64(group) * ceil_div(problem.n, SCALE_ROWS);
#pragma unroll
  for (int first = 0; first < COLUMNS / SCALE_RUN; first += 32) {
    const int i = first + lane_index(), row = first_row + i * SCALE_RUN;
    copy_scale(i < COLUMNS / SCALE_RUN && row < problem.n, shared_address(to.weights + (MX ? exponent_place(i) : i)),
               weight_scales + row / SCALE_ROWS);
  }
}

INLINE void copy_tiles(const Arguments& arguments, Shared& shared) {
  const Problem& problem = arguments.problem;
  const u64 policy = cache_policy(problem.tokens.rows <= TOKENS);
  const u32 token_bytes = min(TOKENS, problem.tokens.rows) * GROUP;
  Cursor<STAGES> at;
  for_each_turn(problem, [&](int turn) {
    const Corner corner = corner_of(problem, turn);
    const int first_token = corner.first_token, first_row = corner.first_row;
#pragma unroll 1
    for (int group = 0; group < problem.groups; ++group, at.advance()) {
      Barrier& full = shared.full[at.stage];
      shared.empty[at.stage].wait(at.lap ^ 1);
      if (elect_one()) {
        const bool whole = group < problem.whole_groups;
        const u32 weight_bytes = (whole ? min(COLUMNS, problem.n - first_row) : COLUMNS) * GROUP;
        full.arrive_expecting(token_bytes + weight_bytes);
        if (whole) {
          const u8* from = problem.weights + (i64(group) * problem.n + first_row) * GROUP;
          load_bytes<false>(shared.weights[at.stage], from, weight_bytes, full, policy, 0);
        } else {
          load_box<false>(shared.weights[at.stage], arguments.tail, 0, first_row, full, 0);
        }
        const int first_column = group * GROUP - problem.tokens.offset;
        load_box<false>(shared.tokens[at.stage], arguments.tokens, first_column, first_token, full, 0);
      }
      copy_scales(problem, shared.scales[at.stage], group, first_token, first_row);
      arrive_after_copies(full);
    }
  });
  commit_copies();
  wait_for_copies<0>();
}

// Queues one group's products into `sums`, which start afresh unless `add`.
INLINE void multiply_stage(Shared& shared, int stage, u32 sums, bool add, u32 tensor_memory) {
  const u32 token_exponents = tensor_memory + tensor_place(0, BUFFERS * COLUMNS + stage * EXPONENT_COLUMNS);
  if constexpr (MX) {
    publish_shared();  // the exponents came as ordinary writes
#pragma unroll
    for (int column = 0; column < EXPONENT_COLUMNS; column += 4) {
      const u32 from = shared_address(&shared.scales[stage]) + column * 32 * sizeof(u32);
      copy_to_tensor_memory(token_exponents + column, describe_exponents(from));
    }
  }
  const u64 tokens = describe_codes(shared_address(shared.tokens[stage]));
  const u64 weights = describe_codes(shared_address(shared.weights[stage]));
#pragma unroll
  for (int step = 0; step < GROUP / DEPTH; ++step) {
    const u64 a = tokens + step * DEPTH / 16, b = weights + step * DEPTH / 16;
    if constexpr (MX) {
      tensor_product(sums, a, b, describe_scaled_product(COLUMNS, step), token_exponents, token_exponents + TOKENS / 32,
                     add || step > 0);
    } else {
      tensor_product(sums, a, b, describe_product(COLUMNS), add || step > 0);
    }
  }
}

INLINE void issue_products(const Problem& problem, Shared& shared, u32 tensor_memory) {
  Cursor<STAGES> at;
  Cursor<BUFFERS> buffer;
  for_each_turn(problem, [&](int) {
#pragma unroll 1
    for (int group = 0; group < problem.groups; ++group, at.advance()) {
      const bool first = !MX || group == 0, last = !MX || group == problem.groups - 1;
      if (first) shared.drained[buffer.stage].wait(buffer.lap ^ 1);
      shared.full[at.stage].wait(at.lap);
      tensor_fence_after_barrier();
      multiply_stage(shared, at.stage, tensor_memory + tensor_place(0, buffer.stage * COLUMNS), !first, tensor_memory);
      arrive_after_products(shared.empty[at.stage]);
      if (last) arrive_after_products(shared.summed[buffer.stage]), buffer.advance();
    }
  });
}

struct Finisher {
  Shared& shared;
  const int token, strip;  // within the tile
  const u32 first_sums;    // this warp's corner of the first buffer
  Cursor<STAGES> at;
  Cursor<BUFFERS> buffer;

  // Calls `take` with each column's number and its sum from the next buffer, and then hands the buffer back.
  template <class Take>
  INLINE void drain(Take take) {
    shared.summed[buffer.stage].wait(buffer.lap);
    __syncwarp();
    tensor_fence_after_barrier();
#pragma unroll
    for (int first = 0; first < STRIP; first += CHUNK) {
      float sums[CHUNK];
      load_tensor_memory(sums, first_sums + tensor_place(0, buffer.stage * COLUMNS + first));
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
    if (lane_index() == 0) shared.empty[at.stage].arrive(reads);
    at.advance();
  }

  INLINE void add_group(float (&totals)[STRIP]) {
    shared.full[at.stage].wait(at.lap);
    const u32* weight_scales = shared.scales[at.stage].weights + strip / SCALE_RUN;
    const float scale = __uint_as_float(shared.scales[at.stage].tokens[token]);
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

  INLINE void finish_tile(const Problem& problem, int turn) {
    float totals[STRIP] = {};
    if constexpr (MX) {
      drain([&](int i, float sum) { totals[i] = sum; });
    } else {
#pragma unroll 1
      for (int group = 0; group < problem.groups; ++group) add_group(totals);
    }
    const Corner corner = corner_of(problem, turn);  // not sooner: the loop has no registers to spare
#pragma unroll
    for (int first = 0; first < STRIP; first += 8) {
      Columns<8>(problem, corner.first_row + strip + first).store(problem, corner.first_token + token, totals + first);
    }
  }
};

extern "C" __global__ __launch_bounds__(32 * (WARPS + 2), 1) void blackwell_product(
    const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) u8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const Problem& problem = arguments.problem;
  const int warp = warp_index(), lane = lane_index();

  if (warp == COPIER) {
    if (lane < STAGES) shared.full[lane].init(1 + 32), shared.empty[lane].init(1 + (MX ? 0 : WARPS));
    if (lane < BUFFERS) shared.summed[lane].init(1), shared.drained[lane].init(WARPS);
    publish_barriers();
  } else if (warp == ISSUER) {
    allocate_tensor_memory(shared.tensor_memory, TENSOR_COLUMNS);
  }
  tensor_fence_before_barrier();
  __syncthreads();
  tensor_fence_after_barrier();
  const u32 tensor_memory = shared.tensor_memory;
  wait_for_previous_kernel();

  if (warp == COPIER) {
    copy_tiles(arguments, shared);
  } else if (warp == ISSUER) {
    issue_products(problem, shared, tensor_memory);
  } else {
    const int quarter = warp % 4 * 32, strip = warp / 4 * STRIP;
    Finisher finisher{shared, quarter + lane, strip, tensor_memory + tensor_place(quarter, strip)};
    for_each_turn(problem, [&](int turn) { finisher.finish_tile(problem, turn); });
  }
  tensor_fence_before_barrier();
  __syncthreads();
  tensor_fence_after_barrier();
  if (warp == ISSUER) free_tensor_memory(tensor_memory, TENSOR_COLUMNS);
}
