// A row is the mergeable summary that every kernel adds to. All-zero bytes are the empty row.
#pragma once

#include "portability.h"

namespace layerscope {

// Slot k counts floor(log2 |x|) == k + kLowestMagnitude; both ends are open.
constexpr int kMagnitudeSlots = 64;
constexpr int kLowestMagnitude = -44;

// Positions among a row's counts. The histogram comes last, since its length varies.
enum Count : int {
  kNans,
  kPosInfs,
  kNegInfs,
  kZeros,
  kBelow,
  kAbove,
  kMagnitudes,
  kHist = kMagnitudes + kMagnitudeSlots,
};

// Of the finite values. The spread is kept as a deviation (dividing by n) and not as a sum of
// squares, because a deviation never exceeds the largest value and so cannot overflow.
struct Moments {
  int64_t finite;
  double mean;
  double deviation;
  double min;
  double max;

  // With weights p and q, the union's variance is p a^2 + q b^2 + p q (mean_b - mean_a)^2.
  // Means are halved before they are subtracted, so that the difference is finite.
  LAYERSCOPE_SHARED void merge(const Moments& other) {
    if (other.finite == 0) return;
    if (finite == 0) {
      *this = other;
      return;
    }
    const double total = static_cast<double>(finite + other.finite);
    const double p = static_cast<double>(finite) / total;
    const double q = static_cast<double>(other.finite) / total;
    const double half_gap = 0.5 * other.mean - 0.5 * mean;
    const double within = hypot(sqrt(p) * deviation, sqrt(q) * other.deviation);
    deviation = hypot(within, 2 * sqrt(p * q) * half_gap);
    mean = mean + q * half_gap + q * half_gap;
    min = fmin(min, other.min);
    max = fmax(max, other.max);
    finite += other.finite;
  }
};

// The moments, followed in memory by kHist + bins counts.
struct Row {
  Moments moments;

  LAYERSCOPE_SHARED int64_t* counts() { return reinterpret_cast<int64_t*>(this + 1); }
};

constexpr int kMomentWords = sizeof(Moments) / sizeof(int64_t);

constexpr int row_words(int bins) { return kMomentWords + kHist + bins; }

}  // namespace layerscope
