// Split-K between blocks, for chips with no clusters: partial sums travel through a workspace in global memory.
//
// Each of a tile's blocks signs in as it starts. The last to do so is the receiver, and the others send it their sums
// and are done. So a block waits only for blocks that already run and that wait for nothing, however few SMs there are
// and in whatever order blocks start. Every receiver adds the sums in the same order, so no result depends on timing.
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

// A tile's part of the workspace: a cache line for its roll, and then the MESSAGES of each split.
template <int MESSAGES>
INLINE uint4* tile_workspace(void* workspace, const SplitK& split_k) {
  return static_cast<uint4*>(workspace) + blockIdx.x * (8 + split_k.splits * MESSAGES);
}

// The word in which a tile's blocks sign in. It has a bit for each split, below the rest of the tag.
//
// A block clamps the word to that range and flips its own bit. The first clamp turns whatever the memory held into all
// zeros or all ones, and later ones change nothing. No step needs another's result, so the main loop hides them all.
template <int MESSAGES>
struct Roll {
  void* workspace;
  const SplitK& split_k;
  int split;
  bool signs;  // one thread does, for its block
  u64 before;

  INLINE u64* word() const { return reinterpret_cast<u64*>(tile_workspace<MESSAGES>(workspace, split_k)); }
  INLINE u64 least() const { return split_k.tag >> split_k.splits << split_k.splits; }
  INLINE u64 most() const { return split_k.tag | (1u << split_k.splits) - 1; }

  INLINE void sign() {
    if (signs) before = clamp_and_flip(word(), least(), most(), 1u << split);
  }

  // Whether this thread's flip was the last, and so took the word to the range's other end. It is then cleared.
  INLINE bool close_if_last() const {
    if (!signs) return false;
    const u64 after = before ^ 1u << split;
    const bool last = after == least() || after == most();
    if (last) store_relaxed(word(), 0);
    return last;
  }
};

// One thread's COUNT messages, which lie STRIDE apart among the MESSAGES of its block.
template <int COUNT, int STRIDE, int MESSAGES>
struct Mailbox {
  static constexpr int AT_ONCE = COUNT > 2 ? 2 : 4;  // splits whose messages are awaited together
  uint4* first;
  const SplitK& split_k;
  int own;  // this block's term of the sum, which starts with the last split's

  INLINE Mailbox(void* workspace, const SplitK& split_k, int split, int message)
      : first(tile_workspace<MESSAGES>(workspace, split_k) + 8 + message),
        split_k(split_k),
        own(split + 1 < split_k.splits ? split + 1 : 0) {}

  INLINE uint4* place(int term, int i) const { return first + term * MESSAGES + i * STRIDE; }
  INLINE uint4* place_of_sender(int sender, int i) const { return place(sender + (sender >= own), i); }

  INLINE void send(const float (&sums)[2 * COUNT]) const {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const u64 pair = __float_as_uint(sums[2 * i]) | u64(__float_as_uint(sums[2 * i + 1])) << 32;
      store_relaxed(place(own, i), pair, split_k.tag);
    }
  }

  INLINE void add_received(float (&sums)[2 * COUNT]) const {
    const int senders = split_k.splits - 1;
    float totals[2 * COUNT] = {};
    auto add_own_before = [&](int sender) {
#pragma unroll
      for (int i = 0; i < 2 * COUNT; ++i) totals[i] = sender == own ? totals[i] + sums[i] : totals[i];
    };
    add_own_before(0);
#pragma unroll 1
    for (int from = 0; from < senders; from += AT_ONCE) {
      u64 pairs[AT_ONCE * COUNT], missing;
      do {
        u64 tags[AT_ONCE * COUNT];
#pragma unroll
        for (int i = 0; i < AT_ONCE * COUNT; ++i) {
          load_relaxed(pairs[i], tags[i], place_of_sender(min(from + i / COUNT, senders - 1), i % COUNT));
        }
        missing = 0;
#pragma unroll
        for (int i = 0; i < AT_ONCE * COUNT; ++i) missing |= tags[i] ^ split_k.tag;
      } while (missing);
#pragma unroll
      for (int j = 0; j < AT_ONCE; ++j) {
        if (from + j >= senders) continue;
#pragma unroll
        for (int i = 0; i < COUNT; ++i) {
          const u64 pair = pairs[j * COUNT + i];
          totals[2 * i] += __uint_as_float(pair), totals[2 * i + 1] += __uint_as_float(pair >> 32);
          store_relaxed(place_of_sender(from + j, i), 0, 0);
        }
        add_own_before(from + j + 1);
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * COUNT; ++i) sums[i] = totals[i];
  }
};
