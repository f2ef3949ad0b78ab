// The arguments of every GEMM kernel: out (M x N) = tokens (M x K) times weights (N x K) transposed, plus bias.
// fp8linear/kernels/arguments.py is the host's side of it.
//
// Packed codes are [whole K block][n][128 bytes], with the 16-byte chunk c of row r at place c ^ r % 8. That is the
// 128-byte swizzle, so any run of rows of one K block is one plain copy that lands as the tensor cores read it. A last,
// short K block (the tail) follows as a row-major matrix. Packed scales are [K block][weight_scale_stride].
//
// Macros: INPUT, OUTPUT, BIAS (types); ACCUMULATE, to add to the output; SCALE_ROWS, the weight rows that share a
// scale for each K block, or 0 if a row's only scale is its factor (epilogue.cuh), which then has a stride of 0.
#pragma once
#include "common/activation.cuh"
#include "common/tokens.cuh"
#include "moe/routing.cuh"

// What a grouped GEMM needs besides. Its weights, scales and biases are stacks, with one matrix for each expert.
struct Experts {
  Routing routing;
  Sorting sorting;
  i64 weight_stride, scale_stride;  // from one expert to the next
  float* out_scales;                // [K blocks][out_scale_stride], if the epilogue quantizes
  int out_scale_stride;
  int weight_offset;  // with this many columns before their first, the weights are all tail, of several K blocks
  int gathers;        // the input has a row for each token, and not for each position
  Activation activation;
};

// The residual sum and RMS norm before or after a layer, for a GEMM that does them itself; see sm90/norm.cuh.
struct Norm {
  const OUTPUT *residual, *gains;  // the first is laid out like what is added to it, as is `sum`
  OUTPUT* sum;
  float epsilon, gain_offset;
};

struct Problem {
  Tokens<INPUT> tokens;
  const float* token_scales;  // only for tokens that arrive as codes; against MX codes, four E8M0 bytes each
  i64 token_scale_row_stride, token_scale_k_stride;
  const u8* weights;
  const float* weight_scales;  // with MX, four E8M0 bytes each
  const BIAS* bias;
  OUTPUT* out;  // [tokens.rows][n]
  u8* workspace;
  int n, k_blocks, whole_k_blocks;
  int tail_bytes;  // in one row of the tail
  int weight_scale_stride;
  int token_scale_bits;   // 2^this tokens share their scales
  int band_bits;          // see scheduler.cuh
  int prefetch_k_blocks;  // how many of its K blocks a thread block pulls into L2 while the previous kernel finishes
  Experts experts;
  Norm norm;

  // For a grouped GEMM: where a K block that is not whole starts in the tail.
  INLINE int tail_column(int k_block) const { return (k_block - whole_k_blocks) * BLOCK_K - experts.weight_offset; }

  // How many of `count` weight rows from `first` exist.
  INLINE int rows_within(int first, int count) const { return max(0, min(count, n - first)); }
};

// One thread block's piece of the output, and the weights that produce it. Loads, main loops and epilogues know their
// work only through this, so they run under any scheduler.
struct Tile {
  int first_token, end_token;  // its rows of the output start at the first, and none reaches the end
  int first_row;               // of the weights, and so its first column of the output
  int token_tiles;             // how many tiles need these same weight rows
  int expert;
  const u8* weights;  // the whole packed matrix, as are the next two
  const float* weight_scales;
  const BIAS* bias;

  INLINE const u8* weights_at(const Problem& problem, int k_block, int row) const {
    return weights + (i64(k_block) * problem.n + row) * BLOCK_K;
  }

  INLINE const float* weight_scales_at(const Problem& problem, int k_block, int place) const {
    return weight_scales + i64(k_block) * problem.weight_scale_stride + place;
  }
};

static_assert(SCALE_ROWS <= 1 || (SCALE_ROWS >= 16 && gcd(SCALE_ROWS, BLOCK_K) == SCALE_ROWS));
static_assert(!ACCUMULATE || same<OUTPUT, f32>);
