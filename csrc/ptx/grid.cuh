// Programmatic dependent launch (PDL), clusters, and the division of a block's threads and registers.
#pragma once
#include "ptx/mbarrier.cuh"

// Until this returns, the stream's previous kernel may still be running: touch no global memory but to prefetch it.
// Before sm_90 kernels never overlap.
INLINE void wait_for_previous_kernel() {
  if constexpr (__CUDA_ARCH__ >= 900) asm volatile("griddepcontrol.wait;" : : : "memory");
}

// Lets the stream's next kernel start, once every block has said so. That kernel still waits for this one's results.
INLINE void release_next_kernel() {
  if constexpr (__CUDA_ARCH__ >= 900) asm volatile("griddepcontrol.launch_dependents;" : : : "memory");
}

INLINE bool is_first_block() { return blockIdx.x == 0 && blockIdx.y == 0; }

// The same, for a next kernel that reads, before its own wait, what earlier kernels wrote and this thread can already
// see. PTX orders that only by a fence before the release. One block's is enough, since the next kernel needs every
// block's release, but no thread of that block may release in another way before it.
INLINE void pass_on_to_next_kernel() {
  if constexpr (__CUDA_ARCH__ >= 900) {
    if (is_first_block()) asm volatile("fence.acq_rel.gpu;" : : : "memory");
  }
  release_next_kernel();
}

// A barrier for only some whole warps of the block. Name 0 is that of __syncthreads.
INLINE void sync_threads_at(int name, int threads) {
  asm volatile("bar.sync %0, %1;" : : "r"(name), "r"(threads) : "memory");
}

// A dependent launch gives its blocks to the first SMs that fall free, and a small grid then crowds onto a few of them.
// A Hopper SM has 64 barriers, so claiming all 16 of a block's keeps it to four such blocks, and costs nothing else.
INLINE void spread_over_sms() {
  if (__CUDA_ARCH__ == 900 && hidden_zero()) sync_threads_at(15, 32);
}

INLINE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" : : : "memory"); }
INLINE void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" : : : "memory"); }

// Writes 16 bytes to `place` in another block of the cluster, and counts them at that block's `barrier`.
INLINE void store_to_peer(u32 rank, const float4* place, float4 value, Barrier& barrier) {
  asm volatile(
      "{ .reg .b32 place, barrier;\n"
      "mapa.shared::cluster.u32 place, %1, %0;\n"
      "mapa.shared::cluster.u32 barrier, %2, %0;\n"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [place], {%3, %4, %5, %6}, [barrier]; }"
      :
      : "r"(rank), "r"(shared_address(place)), "r"(shared_address(&barrier)), "f"(value.x), "f"(value.y), "f"(value.z),
        "f"(value.w)
      : "memory");
}

// True in one lane of a converged warp, always the same one.
INLINE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

template <int REGISTERS>
INLINE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(REGISTERS));
}

template <int REGISTERS>
INLINE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(REGISTERS));
}
