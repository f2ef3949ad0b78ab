// mbarriers in shared memory. A barrier completes a phase once its arrivals, and any bytes it expects, are all in.
#pragma once
#include "common/types.cuh"

// Values read from shared memory that TMA may overwrite once a barrier is told so.
//
// An arrival does not wait for the thread's earlier loads, and those can queue behind other warps' global loads for
// longer than a copy takes. So the arrival's address is made to depend on the values.
struct Reads {
  u32 mask = hidden_zero();
  u32 bits = 0;

  INLINE void add(float value) { bits |= __float_as_uint(value); }
  INLINE u32 zero() const { return bits & mask; }
};

struct Barrier {
  u64 state;

  INLINE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" : : "r"(shared_address(this)), "r"(arrivals) : "memory");
  }

  INLINE void arrive() { arrive_at_address(shared_address(this)); }
  INLINE void arrive(Reads after) { arrive_at_address(shared_address(this) + after.zero()); }

  static INLINE void arrive_at_address(u32 address) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" : : "r"(address) : "memory");
  }

  INLINE void arrive_expecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 :
                 : "r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  // Arrives at the same barrier in another block of the cluster.
  INLINE void arrive_at(u32 rank, Reads after) {
    asm volatile(
        "{ .reg .b32 remote;\n"
        "mapa.shared::cluster.u32 remote, %0, %1;\n"
        "mbarrier.arrive.shared::cluster.b64 _, [remote]; }"
        :
        : "r"(shared_address(this) + after.zero()), "r"(rank)
        : "memory");
  }

  // Waits for the phase of this parity to complete. On a fresh barrier, parity 1 passes at once.
  INLINE void wait(u32 parity) {
    // With the loop inside the asm instead, ptxas stops using uniform registers for wgmma's descriptors.
    u32 done;
    do {
      asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                   : "=r"(done)
                   : "r"(shared_address(this)), "r"(parity)
                   : "memory");
    } while (!done);
  }
};

// Makes initialised barriers visible to TMA and to the rest of the cluster.
INLINE void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" : : : "memory"); }

// Orders this thread's ordinary writes to shared memory before reads by the tensor cores or TMA.
INLINE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" : : : "memory"); }
