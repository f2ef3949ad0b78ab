// How the kernels of a layer of experts are told which tokens go where.
//
// A slot is one of a token's top-k choices: slot s belongs to token s / top_k. Sorting the slots by expert gives each a
// position, which is its row in the inputs and outputs of the grouped GEMMs.
#pragma once
#include "common/types.cuh"

// What top_k.cuh chooses experts from. fp8linear/kernels/moe/router.py has the rule in plain PyTorch.
struct Router {
  const void* logits;       // [tokens][known_ids]
  const float* correction;  // for each id, what is added to its score for the choice alone; or null
  const u8* is_padding;     // for each token, whether it takes no expert; or null
  float scale;              // of the weights
  int sigmoid;              // gives the scores, and not a softmax
  int renormalizes;         // a token's weights add up to `scale`
  int groups, kept_groups, group_size;
  int lane_bits;
};

// The router's output.
struct Routing {
  int* ids;  // [slots], each one word or, if `wide_ids`, two
  float* weights;
  const int* expert_map;  // from an id to the expert's index on this GPU, or to -1; null if ids are such indices
  int slots, top_k;
  int experts, known_ids;  // how many experts are here, and how many ids there are
  int wide_ids;
  Router router;  // if a kernel of the chain is to find the ids and weights

  // For a few slots at once, whose loads then overlap: -1 if the slot has no expert here. Such a slot adds nothing to
  // its token, whatever its weight is.
  template <int COUNT, class Slot>
  INLINE void experts_of(int (&found)[COUNT], Slot slot) const {
    int high[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const int* id = ids + (i64(slot(i)) << wide_ids);
      found[i] = id[0], high[i] = wide_ids ? id[1] : 0;
    }
#pragma unroll
    for (int i = 0; i < COUNT; ++i) found[i] = u32(found[i]) < u32(known_ids) && high[i] == 0 ? found[i] : -1;
    if (expert_map) {
#pragma unroll
      for (int i = 0; i < COUNT; ++i) high[i] = expert_map[max(found[i], 0)];
#pragma unroll
      for (int i = 0; i < COUNT; ++i) found[i] = found[i] >= 0 && u32(high[i]) < u32(experts) ? high[i] : -1;
    }
  }

  INLINE int expert_of(int slot) const {
    int found[1];
    experts_of(found, [&](int) { return slot; });
    return found[0];
  }
};

// One expert's slots, which have consecutive positions.
struct alignas(16) Group {
  int expert;
  int first_tile;  // how many tiles of tokens the groups before it have
  int first_position, slots;
};

// A group starts at a multiple of this many positions, so that a bulk copy can load its tokens' scales.
constexpr int GROUP_ALIGNMENT = 4;

// What route.cu makes of a Routing.
struct Sorting {
  int* token_tiles;  // how many tiles of tokens there are in all
  Group* groups;     // for each of those tiles, its group
  int* position_of;  // for each slot; -1 if it has no expert
  int* token_of;     // for each position that a slot has
};
