// Blackwell's tensor memory, and the MMAs that write to it. For sm_100a, sm_110a and their families.
//
// A whole warp calls each of these. MMAs and copies are only queued; sm100/descriptors.cuh encodes their
// operands.
#pragma once
#include "ptx/grid.cuh"

// Writes the address of the columns to `address`, in shared memory. The same warp must free them.
INLINE void allocate_tensor_memory(u32& address, u32 columns) {
  asm volatile("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], %1;"
               :
               : "r"(shared_address(&address)), "r"(columns)
               : "memory");
  asm volatile("tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;" : : : "memory");
}

INLINE void free_tensor_memory(u32 address, u32 columns) {
  asm volatile("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, %1;" : : "r"(address), "r"(columns) : "memory");
}

// A barrier orders these instructions between threads only with a fence on each side of it.
INLINE void tensor_fence_before_barrier() { asm volatile("tcgen05.fence::before_thread_sync;" : : : "memory"); }
INLINE void tensor_fence_after_barrier() { asm volatile("tcgen05.fence::after_thread_sync;" : : : "memory"); }

// d = a times b transposed, over 32 of K, plus d if `add`. Row i of a makes lane i of d.
INLINE void tcgen05_mma(u32 d, u64 a, u64 b, u32 instruction, bool add) {
  if (!elect_one()) return;
  asm volatile(
      "{ .reg .pred add; setp.ne.b32 add, %4, 0;\n"
      "tcgen05.mma.cta_group::1.kind::f8f6f4 [%0], %1, %2, %3, add; }"
      :
      : "r"(d), "l"(a), "l"(b), "r"(instruction), "r"(int(add))
      : "memory");
}

// The same for INT8, with exact sums. Only sm_100a, sm_101a and sm_110a have it.
INLINE void tcgen05_integer_mma(u32 d, u64 a, u64 b, u32 instruction, bool add) {
  if (!elect_one()) return;
  asm volatile(
      "{ .reg .pred add; setp.ne.b32 add, %4, 0;\n"
      "tcgen05.mma.cta_group::1.kind::i8 [%0], %1, %2, %3, add; }"
      :
      : "r"(d), "l"(a), "l"(b), "r"(instruction), "r"(int(add))
      : "memory");
}

// For FP8, with each row of a and of b times an E8M0 scale from tensor memory.
INLINE void tcgen05_mma(u32 d, u64 a, u64 b, u32 instruction, u32 a_scales, u32 b_scales, bool add) {
  if (!elect_one()) return;
  asm volatile(
      "{ .reg .pred add; setp.ne.b32 add, %6, 0;\n"
      "tcgen05.mma.cta_group::1.kind::mxf8f6f4.block_scale [%0], %1, %2, %3, [%4], [%5], add; }"
      :
      : "r"(d), "l"(a), "l"(b), "r"(instruction), "r"(a_scales), "r"(b_scales), "r"(int(add))
      : "memory");
}

// Copies 32 rows of four words to four columns of each quarter of the lanes. Later MMAs wait for it.
INLINE void copy_to_tensor_memory(u32 to, u64 from) {
  if (elect_one()) asm volatile("tcgen05.cp.cta_group::1.32x128b.warpx4 [%0], %1;" : : "r"(to), "l"(from) : "memory");
}

// Arrives once, when all that this warp has queued is done.
INLINE void tcgen05_commit(Barrier& barrier) {
  if (!elect_one()) return;
  asm volatile("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];"
               :
               : "r"(shared_address(&barrier))
               : "memory");
}

#define EIGHT_SUMS(C) C(d[0]), C(d[1]), C(d[2]), C(d[3]), C(d[4]), C(d[5]), C(d[6]), C(d[7])

// Thread i of the warp starts to read eight columns of the lane i after `from`'s. Warp w reaches only quarter w % 4.
INLINE void load_tensor_memory(float (&d)[8], u32 from) {
  asm volatile("tcgen05.ld.sync.aligned.32x32b.x8.b32 {%0, %1, %2, %3, %4, %5, %6, %7}, [%8];"
               : EIGHT_SUMS("=f")
               : "r"(from)
               : "memory");
}

// Naming `d` keeps the compiler from using it sooner.
INLINE void wait_for_tensor_load(float (&d)[8]) {
  asm volatile("tcgen05.wait::ld.sync.aligned;" : EIGHT_SUMS("+f") : : "memory");
}
