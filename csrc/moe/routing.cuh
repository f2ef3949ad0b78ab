// How the kernels of a layer of experts are told which tokens go where.
//
// A slot is one of a token's top-k choices: slot s belongs to token s / top_k. Sorting the slots by expert gives each a
// position, which is its row in the inputs and outputs of the grouped GEMMs.
#pragma once
#include "common/types.cuh"

// The router's output.
struct Routing {
  const int* ids;  // [slots], each one word or, if `wide_ids`, two
  const float* weights;
  const int* expert_map;  // from an id to the expert's index on this GPU, or to -1; null if ids are such indices
  int slots, top_k;
  int experts, known_ids;  // how many experts are here, and how many ids there are
  int wide_ids;

  // -1 if the slot has no expert here. Such a slot adds nothing to its token, whatever its weight is.
  INLINE int expert_of(int slot) const {
    const u64 id = wide_ids ? reinterpret_cast<const i64*>(ids)[slot] : i64(ids[slot]);
    if (id >= u64(known_ids)) return -1;
    const int expert = expert_map ? expert_map[id] : int(id);
    return u32(expert) < u32(experts) ? expert : -1;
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
