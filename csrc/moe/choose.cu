// Chooses each token's experts from the router's logits, a warp for each token.
//
// Macros: those of moe/top_k.cuh.
#include "moe/top_k.cuh"
#include "ptx/grid.cuh"

using Arguments = Routing;  // whose ids and weights it writes

extern "C" __global__ __launch_bounds__(128) void moe_choose(const __grid_constant__ Arguments routing) {
  const int token = blockIdx.x * (blockDim.x / 32) + warp_index(), first = token * routing.top_k;
  prefetch_correction(routing);
  wait_for_previous_kernel();
  release_next_kernel();
  if (first >= routing.slots) return;
  choose_experts<LOGITS_PER_LANE>(routing, token, routing.top_k).store(routing, token);
}
