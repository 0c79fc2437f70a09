// The inner loop: one thread summarizes a run of 32 values that it holds in registers.
#pragma once

#include <cuda_fp16.h>

#include "tables.cuh"

namespace layerscope::cuda {

constexpr int kRun = 32;

using Packet = uint4;  // one 16-byte load

template <Dtype kDtype>
constexpr int kPacketValues = kDtype == Dtype::kFloat32 ? 4 : 8;

template <Dtype kDtype>
__device__ __forceinline__ void unpack(Packet packet, float* values) {
  const unsigned words[4] = {packet.x, packet.y, packet.z, packet.w};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (kDtype == Dtype::kFloat32) {
      values[i] = __uint_as_float(words[i]);
    } else if constexpr (kDtype == Dtype::kBfloat16) {
      values[2 * i] = __uint_as_float(words[i] << 16);
      values[2 * i + 1] = __uint_as_float(words[i] & 0xffff0000);
    } else {
      values[2 * i] = __half2float(__ushort_as_half(static_cast<unsigned short>(words[i])));
      values[2 * i + 1] =
          __half2float(__ushort_as_half(static_cast<unsigned short>(words[i] >> 16)));
    }
  }
}

// Range::bin() without the division, which costs a dozen instructions. With r = 1 / w correctly
// rounded, q = t r and then q + (t - q w) r in two fused steps is the correctly rounded t / w.
// The numerator and the width share a power of two that brings w into [1, 2): it changes no
// quotient, and keeps the remainder from underflowing.
struct Divider {
  float lo, bins, width, reciprocal;

  explicit Divider(const Range<float>& range) : lo(range.lo) {
    const int exponent = std::ilogb(range.width);
    bins = std::ldexp(static_cast<float>(range.bins), -exponent);
    width = std::ldexp(range.width, -exponent);
    reciprocal = 1 / width;
  }

  bool usable() const { return std::isnormal(bins); }

  // For x within the range. x == hi may give the number of bins.
  __device__ int bin(float x) const {
    const float t = fabsf(x - lo) * bins;  // x - lo may be -0, and a sign bit is no index
    const float estimate = t * reciprocal;
    const float quotient = fmaf(fmaf(-estimate, width, t), reciprocal, estimate);
    // The bits of a subnormal count multiples of 2^-149. This truncates at eight times the rate of
    // a conversion.
    return static_cast<int>(__float_as_uint(__fmul_rz(quotient, 0x1p-149f)));
  }
};

// What a thread keeps in float32 and in registers between runs.
struct RunTotals {
  float min = HUGE_VALF, max = -HUGE_VALF;
  unsigned zeros = 0;

  __device__ void finish(Sums& sums, const Tables& tables) const {
    sums.widen(min, max);
    tables.tally(kZeros, zeros);
    tables.exponent(0, 0u - zeros);  // they were counted there too, in this very copy
  }
};

// Returns false, having counted nothing, if the run holds NaN or Inf or is too extreme for float32.
__device__ __forceinline__ bool add_run(float (&x)[kRun], const Range<float>& range,
                                        const Divider& divider, const Tables& tables, Sums& sums,
                                        RunTotals& totals) {
  float low = x[0], high = x[0];
#pragma unroll
  for (int i = 1; i < kRun; ++i) {
    low = fminf(low, x[i]);
    high = fmaxf(high, x[i]);
  }
  // About the midrange, the squares sum to at most 16 times the squared deviations: 4 bits lost.
  const float center = 0.5f * (low + high);
  float s1[2] = {}, s2[2] = {};
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    const float d = x[i] - center;
    s1[i % 2] = i < 2 ? d : s1[i % 2] + d;
    s2[i % 2] = fmaf(d, d, s2[i % 2]);
  }
  const float squares = s2[0] + s2[1];
  const bool resolved = squares > 0x1p-100f || (low == high && squares == 0);  // not for a NaN
  if (!resolved || fmaxf(-low, high) >= __uint_as_float(kExponents << 23)) return false;

  sums.add_run(kRun, center, s1[0] + s1[1], squares);
  totals.min = fminf(totals.min, low);
  totals.max = fmaxf(totals.max, high);
  float zeros = 0;
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    zeros += x[i] == 0 ? 1.0f : 0.0f;
    tables.exponent_of(x[i]);
  }
  totals.zeros += static_cast<unsigned>(zeros);

  if (low < range.lo || high > range.hi) {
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
#pragma unroll
  for (int i = 0; i < kRun; ++i) tables.bin(divider.bin(x[i]));
  return true;
}

}  // namespace layerscope::cuda
