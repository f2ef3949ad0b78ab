// cp.async: copies from global to shared memory that each thread issues and awaits for itself, from sm_80 on.
// `wanted` is a predicate of the instruction, and costs no branch.
#pragma once
#include "ptx/mbarrier.cuh"

// Copies 16 bytes, or with `zeros` reads nothing and writes zeros.
INLINE void cp_async_16(bool wanted, u32 to, const void* from, bool zeros = false) {
  asm volatile(
      "{ .reg .pred p, z; setp.ne.b32 p, %0, 0; setp.ne.b32 z, %3, 0;\n"
      "@p cp.async.cg.shared.global [%1], [%2], 16, z; }"
      :
      : "r"(int(wanted)), "r"(to), "l"(from), "r"(int(zeros))
      : "memory");
}

// The same, with a policy for L2. `to` must have no part that ptxas knows to be the same in all lanes: it would put
// that in a uniform register, and then encodes an illegal instruction.
INLINE void cp_async_16_with(u64 policy, bool wanted, u32 to, const void* from) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p cp.async.cg.shared.global.L2::cache_hint [%1], [%2], 16, %3; }"
               :
               : "r"(int(wanted)), "r"(to), "l"(from), "l"(policy)
               : "memory");
}

INLINE void cp_async_4(bool wanted, u32 to, const void* from) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p cp.async.ca.shared.global [%1], [%2], 4; }"
               :
               : "r"(int(wanted)), "r"(to), "l"(from)
               : "memory");
}

INLINE void cp_async_commit() { asm volatile("cp.async.commit_group;" : : : "memory"); }

// One of the barrier's arrivals, once this thread's copies so far have landed.
INLINE void cp_async_arrive(Barrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" : : "r"(shared_address(&barrier)) : "memory");
}

// Waits for all but this thread's latest PENDING commits.
template <int PENDING>
INLINE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" : : "n"(PENDING) : "memory");
}
