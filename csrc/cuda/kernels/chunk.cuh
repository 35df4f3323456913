// A block's part of a range that is cut along the grid's y axis, and a walk through a 2-D range.
#pragma once

#include "pack.cuh"

namespace fastlin {

struct Chunk {
  Index begin;
  Index end;

  __device__ Chunk(Index total, Index length)
      : begin(blockIdx.y * length), end(begin + length < total ? begin + length : total) {}
};

// The quotient and remainder by `size` of start, start + step, ..., with no division in the loop.
struct Cursor {
  Index major, minor;
  Index size, major_step, minor_step;

  __device__ Cursor(Index start, Index step, Index size)
      : major(start / size),
        minor(start % size),
        size(size),
        major_step(step / size),
        minor_step(step % size) {}

  __device__ void advance() {
    major += major_step;
    minor += minor_step;
    if (minor >= size) minor -= size, ++major;
  }
};

}  // namespace fastlin
