// Which counts one value belongs to. Every fast path must agree with count_value().
#pragma once

#include "sums.h"

namespace layerscope {

constexpr int kMaxBins = 4096;

// A float32 exponent field of kLowestExponent or less is magnitude slot 0.
constexpr int kLowestExponent = 127 + kLowestMagnitude;
constexpr int kHighestExponent = kLowestExponent + kMagnitudeSlots - 1;

// The histogram's range, in the precision in which bins are worked out.
template <class Real>
struct Range {
  Real lo, hi, width;
  int bins;

  Range() = default;
  LAYERSCOPE_SHARED Range(double low, double high, int count)
      : lo(static_cast<Real>(low)), hi(static_cast<Real>(high)), width(hi - lo), bins(count) {}

  // torch.histc's rule, rounding after each operation, and clamped into the end bins.
  LAYERSCOPE_SHARED int bin(Real x) const {
    if (x <= lo) return 0;
    if (x >= hi) return bins - 1;
    const int index = static_cast<int>((x - lo) * static_cast<Real>(bins) / width);
    return index < bins ? index : bins - 1;
  }

  // Whether the rule is defined for every value within the range.
  bool usable() const {
    return bins >= 1 && bins <= kMaxBins && lo < hi && width * static_cast<Real>(bins) < HUGE_VAL;
  }
};

LAYERSCOPE_SHARED int magnitude_slot(double x) {
  const int slot = static_cast<int>(read_as<uint64_t>(&x) >> 52 & 0x7ff) - 1023 - kLowestMagnitude;
  return slot < 0 ? 0 : slot < kMagnitudeSlots ? slot : kMagnitudeSlots - 1;
}

template <class Real, class Adder, class Counters>
LAYERSCOPE_SHARED void count_value(double x, const Range<Real>& range, Adder& sums,
                                   const Counters& counters) {
  if (!(fabs(x) < HUGE_VAL)) {
    counters.tally(x > 0 ? kPosInfs : x < 0 ? kNegInfs : kNans);
    return;
  }
  sums.add(x);
  if (x == 0) {
    counters.tally(kZeros);
  } else {
    counters.magnitude(magnitude_slot(x));
  }
  const Real rounded = static_cast<Real>(x);
  if (rounded < range.lo) counters.tally(kBelow);
  if (rounded > range.hi) counters.tally(kAbove);
  counters.bin(range.bin(rounded));
}

}  // namespace layerscope
