// Split-K between blocks, for chips with no clusters: partial sums travel through a workspace in global memory.
//
// Each split but the last sends its sums and is done. The last waits for them and adds them in the order of the splits,
// so the result does not depend on timing. It has the highest block index, and so starts after those that it waits for.
//
// A message is two sums and a tag, in one indivisible store, so it needs no fence and no counter. The receiver clears
// the tag. The workspace therefore needs no zeroing, which would cost a launch: each call takes any free memory, and
// streams and CUDA graphs share no state. The tag is 64 random bits, which other data matches with a chance of 2^-64.
#pragma once
#include "ptx/relaxed.cuh"

struct SplitK {
  u64 tag;
  int splits;
};

// One thread's COUNT messages, which lie STRIDE apart among the MESSAGES of its block.
template <int COUNT, int STRIDE, int MESSAGES>
struct Mailbox {
  static constexpr int AT_ONCE = COUNT > 2 ? 2 : 4;  // splits whose messages are awaited together
  uint4* workspace;                                  // [tile][splits - 1][messages of a block]
  const SplitK& split_k;
  int first;

  INLINE uint4* place(int split, int i) const {
    return workspace + (blockIdx.x * (split_k.splits - 1) + split) * MESSAGES + first + i * STRIDE;
  }

  INLINE void send(int split, const float (&sums)[2 * COUNT]) const {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const u64 pair = __float_as_uint(sums[2 * i]) | u64(__float_as_uint(sums[2 * i + 1])) << 32;
      store_relaxed(place(split, i), pair, split_k.tag);
    }
  }

  INLINE void add_received(float (&sums)[2 * COUNT]) const {
    const int senders = split_k.splits - 1;
#pragma unroll 1
    for (int split = 0; split < senders; split += AT_ONCE) {
      u64 pairs[AT_ONCE * COUNT], missing;
      do {
        u64 tags[AT_ONCE * COUNT];
#pragma unroll
        for (int i = 0; i < AT_ONCE * COUNT; ++i) {
          load_relaxed(pairs[i], tags[i], place(min(split + i / COUNT, senders - 1), i % COUNT));
        }
        missing = 0;
#pragma unroll
        for (int i = 0; i < AT_ONCE * COUNT; ++i) missing |= tags[i] ^ split_k.tag;
      } while (missing);
#pragma unroll
      for (int i = 0; i < AT_ONCE * COUNT; ++i) {
        if (split + i / COUNT >= senders) continue;
        sums[i % COUNT * 2] += __uint_as_float(pairs[i]), sums[i % COUNT * 2 + 1] += __uint_as_float(pairs[i] >> 32);
        store_relaxed(place(split + i / COUNT, i % COUNT), 0, 0);
      }
    }
  }
};
