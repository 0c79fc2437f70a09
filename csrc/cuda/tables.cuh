// One block's counters in shared memory.
#pragma once

#include <cuda_runtime.h>

#include "accumulate.h"

namespace layerscope::cuda {

constexpr int kThreads = 256;
constexpr int kWarp = 32;

// Magnitudes are counted by raw float32 exponent, which saves clamping each value. Runs with
// larger values than this table holds (2^33) take the careful path.
constexpr int kExponents = 160;

// Each counter has a copy for every lane, in a bank of its own, so no data causes a conflict.
// Long histograms get fewer copies, to stay within the 48 KB that any device grants a block.
// Counters are 32 bits wide, because 64-bit shared atomics compile to a loop.
class Tables {
 public:
  // The histogram has one counter more than it has bins: x == hi lands there, and is folded back.
  static int hist_copies(int bins) {
    int copies = kWarp;
    while (copies > 1 && (bins + 1) * copies > kMaxBins + 1) copies /= 2;
    return copies;
  }

  static size_t shared_bytes(int bins) {
    return sizeof(unsigned) * (kHistStart + (bins + 1) * hist_copies(bins));
  }

  __device__ Tables(unsigned* shared, int bins, int copies)
      : shared_(shared),
        lane_(address_of(shared + threadIdx.x % kWarp)),
        hist_lane_(address_of(shared + kHistStart + (threadIdx.x & (copies - 1)))),
        bins_(bins),
        copies_(copies) {}

  __device__ void clear() const {
    const int end = kHistStart + (bins_ + 1) * copies_;
    for (int i = threadIdx.x; i < end; i += kThreads) shared_[i] = 0;
  }

  __device__ void tally(Count which, unsigned amount = 1) const {
    add(lane_ + 4 * kWarp * (kExponents + which), amount);
  }
  __device__ void exponent(unsigned field, unsigned amount = 1) const {
    add(lane_ + 4 * kWarp * field, amount);
  }
  // Without its sign, x has the exponent in its top byte, which a dot product picks and scales.
  __device__ void exponent_of(float x) const {
    add(__dp4a(__float_as_uint(x) << 1, 4u * kWarp << 24, lane_), 1);
  }
  __device__ void magnitude(int slot) const { exponent(kLowestExponent + slot); }
  __device__ void bin(int index) const { add(hist_lane_ + index * (4u * copies_), 1); }

  // Integer atomics give the same row in any order.
  __device__ void flush(Row* row, int64_t repeats) const {
    for (int i = threadIdx.x; i < kLaneCounters + bins_ + 1; i += kThreads) {
      const int bin = i - kLaneCounters;
      const int copies = bin < 0 ? kWarp : copies_;
      const unsigned* counter = shared_ + (bin < 0 ? i * kWarp : kHistStart + bin * copies);
      unsigned long long total = 0;
      // Each thread starts at another copy, and so in another bank.
      for (int copy = 0; copy < copies; ++copy) total += counter[(copy + i) & (copies - 1)];
      if (total == 0) continue;
      atomicAdd(reinterpret_cast<unsigned long long*>(row->counts() + position(i)),
                total * repeats);
    }
  }

 private:
  static constexpr int kLaneCounters = kExponents + kMagnitudes;
  static constexpr int kHistStart = kLaneCounters * kWarp;

  // With 32-bit addresses in shared memory, finding a counter takes one multiply-add.
  __device__ static unsigned address_of(const unsigned* counter) {
    return static_cast<unsigned>(__cvta_generic_to_shared(counter));
  }
  __device__ static void add(unsigned address, unsigned amount) {
    atomicAdd(static_cast<unsigned*>(__cvta_shared_to_generic(address)), amount);
  }

  // Where a counter belongs among the row's counts.
  __device__ int position(int counter) const {
    if (counter >= kLaneCounters) return kHist + min(counter - kLaneCounters, bins_ - 1);
    if (counter >= kExponents) return counter - kExponents;
    return kMagnitudes + min(max(counter - kLowestExponent, 0), kMagnitudeSlots - 1);
  }

  unsigned* const shared_;
  const unsigned lane_, hist_lane_;  // the addresses of this thread's first copies
  const int bins_, copies_;
};

}  // namespace layerscope::cuda
