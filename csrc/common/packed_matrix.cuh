// A packed matrix, for the kernels that make or undo the packing. common/problem.cuh describes its codes.
#pragma once
#include "common/types.cuh"

// Where one matrix's scales lie, in words.
struct ScalePlaces {
  int stride;    // from one K block to the next; 0 if a scale serves a whole row
  int row_bits;  // 2^row_bits rows share a scale
  int shuffled;  // in each 16 rows, row 8j + 2c + e has place 4c + 2j + e
  int factors;   // where a second scale for each row starts; 0 if there is none

  INLINE int of(int row) const { return shuffled ? (row & ~14) | (row & 6) << 1 | (row & 8) >> 2 : row >> row_bits; }
};

// One matrix as fp8linear/kernels/packing.py arranges it. Columns count from the start of the first K block.
struct PackedMatrix {
  int n, end;  // its rows, and the column at which they end
  int whole_k_blocks, tail_bytes;
  int tail_start;  // the column of a row's first byte in the tail
  ScalePlaces scales;
};
