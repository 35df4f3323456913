// Every entry comes from the same place in the same aligned block, so neither chunking nor threads
// can change a bit of it.
#include "machine.h"

namespace fastlin {

template <class S>
void fill_normal(Machine machine, Matrix<S> out, Index samples, Index width, NoiseKey key,
                 uint64_t first_index, S deviation) {
  const auto normal_block = loops_of<S>(machine).normal_block;
  const Index skipped = first_index % kNoiseBlock;
  const Index blocks = (skipped + width + kNoiseBlock - 1) / kNoiseBlock;
  const int shares = share_count(machine, samples * blocks, samples * width);
  for_each_share(machine, shares, samples * blocks, [&](int, Index start, Index stop) {
    for (Index item = start; item < stop; ++item) {
      const Index t = item / blocks, column = item % blocks * kNoiseBlock - skipped;
      const NoiseKey own = {key.seed, uint32_t(key.sample + t), key.stream};
      const uint64_t block = first_index / kNoiseBlock + item % blocks;
      S* row = out.data + t * out.stride;
      const Index from = std::max<Index>(column, 0), to = std::min(column + kNoiseBlock, width);
      if (to - from == kNoiseBlock) {
        normal_block(own, block, deviation, row + column);
      } else {
        S whole[kNoiseBlock];
        normal_block(own, block, deviation, whole);
        std::copy_n(whole + (from - column), to - from, row + from);
      }
    }
  });
}

template void fill_normal(Machine, Matrix<float>, Index, Index, NoiseKey, uint64_t, float);
template void fill_normal(Machine, Matrix<double>, Index, Index, NoiseKey, uint64_t, double);

}  // namespace fastlin
