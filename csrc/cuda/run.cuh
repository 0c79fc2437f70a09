// The inner loop: one thread summarizes a run of values that it holds in registers.
#pragma once

#include "tables.cuh"

namespace layerscope::cuda {

// Sums, in the few registers that float32 data needs.
struct ThreadSums {
  unsigned n = 0;
  float shift = 0, min = HUGE_VALF, max = -HUGE_VALF;
  double s1 = 0, s2 = 0;

  // As in Sums::add_run, for values between `low` and `high`.
  __device__ void add_run(unsigned count, float center, float t1, float t2, float low, float high) {
    if (n == 0) shift = center;
    const double c = static_cast<double>(center) - shift;
    const double moved = fma(static_cast<double>(count), c, static_cast<double>(t1));
    n += count;
    s1 += moved;
    s2 += fma(c, t1 + moved, static_cast<double>(t2));
    min = fminf(min, low);
    max = fmaxf(max, high);
  }

  __device__ void add(double value) {
    const float x = static_cast<float>(value);
    add_run(1, x, 0, 0, x, x);
  }

  __device__ Sums widened() const { return {static_cast<double>(n), shift, 1, s1, s2, min, max}; }
};

// For values within the range. Adding 2^23 and rounding down leaves the index in the low bits.
__device__ __forceinline__ void add_to_bins(const float (&x)[kRun], const Binner& binner,
                                            const Tables& tables) {
  if (binner.multiplier != 0) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      tables.bin_in_low_bits(__fmaf_rz(x[i] - binner.range.lo, binner.multiplier, 0x1p23f));
    }
    return;
  }
  // With r = 1 / w correctly rounded, q = t r and then q + (t - q w) r in two fused steps is the
  // correctly rounded t / w.
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    const float t = (x[i] - binner.range.lo) * binner.numerator;
    const float estimate = t * binner.reciprocal;
    const float quotient = fmaf(fmaf(-estimate, binner.width, t), binner.reciprocal, estimate);
    tables.bin_in_low_bits(__fmaf_rz(quotient, 1, 0x1p23f));
  }
}

// Returns false, having counted nothing, if the run holds NaN or Inf or is too extreme for float32.
__device__ __forceinline__ bool add_run(float (&x)[kRun], const Binner& binner,
                                        const Tables& tables, ThreadSums& sums) {
  float low = x[0], high = x[0];
#pragma unroll
  for (int i = 1; i < kRun; ++i) {
    low = fminf(low, x[i]);
    high = fmaxf(high, x[i]);
  }
  // About the midrange, the squares sum to at most 8 times the squared deviations: 3 bits lost.
  const float center = 0.5f * (low + high);
  float s1 = x[0] - center, s2 = s1 * s1;
#pragma unroll
  for (int i = 1; i < kRun; ++i) {
    const float d = x[i] - center;
    s1 += d;
    s2 = fmaf(d, d, s2);
  }
  // A NaN fails both tests of s2. The operators do not branch, which saves instructions.
  constexpr float kLimit = int64_t{1} << kVectorExponentLimit;
  const bool resolved = (s2 > 0x1p-100f) | ((low == high) & (s2 == 0));
  if (!(resolved & (low > -kLimit) & (high < kLimit))) return false;

  sums.add_run(kRun, center, s1, s2, low, high);
#pragma unroll
  for (int i = 0; i < kRun; ++i) tables.magnitude_of(x[i]);

  const Range<float>& range = binner.range;
  if ((low < range.lo) | (high > range.hi)) {
    unsigned below = 0, above = 0;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      below += x[i] < range.lo;
      above += x[i] > range.hi;
      x[i] = fminf(fmaxf(x[i], range.lo), range.hi);
    }
    tables.tally(kBelow, below);
    tables.tally(kAbove, above);
  }
  add_to_bins(x, binner, tables);
  return true;
}

}  // namespace layerscope::cuda
