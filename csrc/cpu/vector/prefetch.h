// Draws the next tile into the cache at an even pace while this one is computed on. The processor's
// own prefetcher loses track of twenty or more short runs, and idles while a tile is reused.
#pragma once

#include "simd.h"

namespace fastlin {
namespace {

class Prefetcher {
 public:
  // Paced to finish within `ticks` calls of tick().
  Prefetcher(Upcoming upcoming, Index ticks)
      : next_(upcoming.runs), last_(upcoming.runs + upcoming.count) {
    Index lines = 0;
    for (const Run* run = next_; run != last_; ++run) {
      lines += (run->stop - run->start) / kLineBytes;
    }
    // On an AVX2 EPYC, runs of 8 kB stream a fifth faster when they are left to the processor.
    const bool long_runs = kVectorBytes == 32 && lines >= upcoming.count * (8192 / kLineBytes);
    pace_ = long_runs ? 0 : block_count(lines, ticks);
  }

  __attribute__((always_inline)) void tick() {
    for (Index i = 0; i < pace_; ++i, at_ += kLineBytes) {
      if (__builtin_expect(at_ >= stop_, 0)) {
        if (next_ == last_) {
          pace_ = 0;
          return;
        }
        at_ = next_->start, stop_ = next_->stop;
        ++next_;
      }
      __builtin_prefetch(at_, 0, 2);
    }
  }

 private:
  const char *at_ = nullptr, *stop_ = nullptr;
  const Run *next_, *last_;
  Index pace_;
};

}  // namespace
}  // namespace fastlin
