// Shifted float64 sums: how a kernel carries moments, with no division until the end.
#pragma once

#include "row.h"

namespace layerscope {

// Sums of d and d^2, where d = x * scale - shift.
//
// The shift lies within the data, so (shift - mean)^2 is at most the sum of squared deviations
// and the final subtraction loses at most log2(n) bits. The scale is a power of two that keeps d^2
// representable. It moves only for float64 data: the square of any float32 fits as it is.
struct Sums {
  double n, shift, scale, s1, s2, min, max;

  LAYERSCOPE_SHARED static Sums empty(bool float64_data = false) {
    return {0, 0, float64_data ? 0x1p1022 : 1.0, 0, 0, HUGE_VAL, -HUGE_VAL};
  }

  LAYERSCOPE_SHARED void add(double x) {
    if (fabs(x) * scale > 0x1p200) rescale(ldexp(1.0, -ilogb(x)));
    if (n == 0) shift = x * scale;
    const double d = x * scale - shift;
    n += 1;
    s1 += d;
    s2 += d * d;
    widen(x, x);
  }

  // Adds `count` values whose sums t1 and t2 were taken about `center`, at this scale.
  // With c = center - shift: sum(d + c) = t1 + count c, sum((d + c)^2) = t2 + c (2 t1 + count c).
  LAYERSCOPE_SHARED void add_run(double count, double center, double t1, double t2) {
    if (n == 0) shift = center;
    const double c = center - shift;
    const double moved = fma(count, c, t1);
    n += count;
    s1 += moved;
    s2 += fma(c, t1 + moved, t2);
  }

  LAYERSCOPE_SHARED void widen(double low, double high) {
    min = low < min ? low : min;
    max = high > max ? high : max;
  }

  LAYERSCOPE_SHARED void merge(Sums other) {
    if (other.n == 0) return;
    if (other.scale < scale) rescale(other.scale);
    if (scale < other.scale) other.rescale(scale);
    add_run(other.n, other.shift, other.s1, other.s2);
    widen(other.min, other.max);
  }

  // Moves the shift to the mean, so that the loss of bits does not grow through further merges.
  LAYERSCOPE_SHARED void recenter() {
    if (n == 0) return;
    Sums centered = *this;
    centered.shift = shift + s1 / n;
    centered.s1 = centered.s2 = 0;
    centered.add_run(n, shift, s1, s2);
    centered.n = n;
    *this = centered;
  }

  // The moments of data in which each of these values stands `repeats` times.
  LAYERSCOPE_SHARED Moments moments(int64_t repeats) const {
    if (n == 0) return {};
    const double offset = s1 / n;
    const double mean = fmin(fmax((shift + offset) / scale, min), max);
    const double deviation = min == max ? 0 : sqrt(fmax(s2 / n - offset * offset, 0.0)) / scale;
    return {static_cast<int64_t>(n) * repeats, mean, deviation, min, max};
  }

 private:
  LAYERSCOPE_SHARED void rescale(double smaller) {
    const double ratio = smaller / scale;
    shift *= ratio;
    s1 *= ratio;
    s2 = s2 * ratio * ratio;
    scale = smaller;
  }
};

}  // namespace layerscope
