// The norm before a small layer, as a launch of its own. A block takes one token.
//
// Macros: those of small/norm.cuh.
#include "ptx/grid.cuh"
#include "ptx/tma.cuh"
#include "small/norm.cuh"

using Arguments = Stream;

extern "C" __global__ __launch_bounds__(THREADS) void small_norm(const __grid_constant__ Arguments arguments) {
  spread_over_sms();
  if (blockIdx.x == 0 && threadIdx.x == 0) bulk_prefetch(arguments.gains, 2 * arguments.k);
  wait_for_previous_kernel();
  release_next_kernel();
  add_and_norm(arguments, blockIdx.x);
}
