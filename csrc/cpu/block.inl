// Summarizes one block of float32 values that lies in the L1 cache.
//
// A first pass finds the extremes and exponents. They decide what else is needed: the scale of
// the sums, which bins can be occupied, and whether zeros, NaNs or clamped values need counting.

constexpr float kInfinity = std::numeric_limits<float>::infinity();

struct Block {
  const char* values;  // float32, of any alignment
  int length;          // a multiple of kStep

  Floats at(int index) const { return load<Floats>(values + 4 * index); }
};

struct Scan {
  float min, max;  // NaNs apart
  bool has_tiny;   // zeros or subnormals
  bool has_nonfinite;
  int lowest_exponent;  // among the normal numbers
};

inline Scan scan(Block block, uint8_t* exponents, Lookahead& ahead) {
  Floats low[2] = {splat(kInfinity), splat(kInfinity)};
  Floats high[2] = {-low[0], -low[0]};
  Bytes least = splat_byte(255), least_normal = least, most = {};
  for (int i = 0; i < block.length; i += kStep) {
    ahead.fetch<1>();
    Floats x[4];
    LAYERSCOPE_UNROLL
    for (int j = 0; j < 4; ++j) {
      x[j] = block.at(i + j * kLanes);
      low[j % 2] = lesser(x[j], low[j % 2]);
      high[j % 2] = greater(x[j], high[j % 2]);
    }
    const Bytes exponent = pack_exponents(x);
    store(exponents + i, exponent);
    least = lesser(least, exponent);
    least_normal = lesser(least_normal, exponent - 1);  // 0 wraps round to 255
    most = greater(most, exponent);
  }
  return {fold<float, Least>(lesser(low[0], low[1])),
          fold<float, Greatest>(greater(high[0], high[1])), count_above(least, Bytes{}) < kStep,
          count_above(most, splat_byte(254)) > 0, least_byte(least_normal) + 1};
}

enum class Test { kEqual, kLess, kGreater, kNan };

template <Test kTest>
inline int count_values(Block block, float operand = 0) {
  const Floats other = splat(operand);
  Ints totals[4] = {};
  for (int i = 0; i < block.length; i += kStep) {
    LAYERSCOPE_UNROLL
    for (int j = 0; j < 4; ++j) {
      const Floats x = block.at(i + j * kLanes);
      if constexpr (kTest == Test::kEqual) totals[j] -= x == other;
      if constexpr (kTest == Test::kLess) totals[j] -= x < other;
      if constexpr (kTest == Test::kGreater) totals[j] -= x > other;
      if constexpr (kTest == Test::kNan) totals[j] -= x != x;
    }
  }
  return fold<int32_t, Plus>(totals[0] + totals[1] + totals[2] + totals[3]);
}

inline int exponent_of(float x) { return read_as<uint32_t>(&x) >> 23 & 0xff; }

// Range::bin() for a vector, except at the ends: a NaN, and anything from `hi` up, may give `bins`,
// and anything below the range gives 0 or less.
inline Ints bins_of(Floats x, const Range<float>& range) {
  const Floats bins = splat(static_cast<float>(range.bins));
  return truncate(lesser((x - range.lo) * bins / range.width, bins));
}

// Sums of d = x * scale - shift, and of its square.
struct ShiftedSums {
  float scale, shift;
  double s1, s2;
};

// The division has a unit of its own, so binning costs least in the same loop as the sums.
template <bool kSkipNans, bool kBin>
inline void sum_and_bin(Block block, ShiftedSums& sums, Range<float> range, int first_bin,
                        uint8_t* codes, Lookahead& ahead) {
  const Floats scale = splat(sums.scale), offset = splat(-sums.shift);
  Floats s1[4] = {}, s2[4] = {};
  for (int i = 0; i < block.length; i += kStep) {
    ahead.fetch<2>();
    [[maybe_unused]] Ints bins[4];
    LAYERSCOPE_UNROLL
    for (int j = 0; j < 4; ++j) {
      const Floats x = block.at(i + j * kLanes);
      Floats d = multiply_add(x, scale, offset);
      if constexpr (kSkipNans) d = x == x ? d : Floats{};
      s1[j] += d;
      s2[j] = multiply_add(d, d, s2[j]);
      if constexpr (kBin) bins[j] = bins_of(x, range);
    }
    if constexpr (kBin) store(codes + i, pack_codes(bins, first_bin));
  }
  sums.s1 = fold<float, Plus>((s1[0] + s1[1]) + (s1[2] + s1[3]));
  sums.s2 = fold<float, Plus>((s2[0] + s2[1]) + (s2[2] + s2[3]));
}

// For a block that spans more bins than the bit planes hold. NaNs land in `last_bin`.
inline void count_bins_singly(Block block, const Range<float>& range, int last_bin, int64_t* hist) {
  const Ints last = Ints{} + last_bin;
  for (int i = 0; i < block.length; i += kLanes) {
    const Ints bins = Greatest{}(Least{}(bins_of(block.at(i), range), last), Ints{});
    for (int lane = 0; lane < kLanes; ++lane) ++hist[bins[lane]];
  }
}

class BlockKernel {
 public:
  BlockKernel(const Range<float>& range, Sums& sums, int64_t* counts)
      : range_(range), sums_(sums), counts_(counts) {}

  // Where the caller may lay a block that it has to convert, gather or pad.
  float* staging() { return staging_; }

  // The last `padding` values of the block are NaNs that the tensor does not hold.
  void add(Block block, int padding, Lookahead ahead) {
    Scan found = scan(block, codes_, ahead);
    int infs = 0;
    if (found.min == -kInfinity || found.max == kInfinity) {
      infs = replace_infinities(block);
      found = scan(block, codes_, ahead);
    }
    const int nans = found.has_nonfinite ? count_values<Test::kNan>(block) : 0;
    counts_[kNans] += nans - padding - infs;
    if (nans == block.length) return;

    const int top_exponent = exponent_of(std::max(-found.min, found.max));
    count_magnitudes(block, found, top_exponent, nans, ahead);
    if (found.min < range_.lo) counts_[kBelow] += count_values<Test::kLess>(block, range_.lo);
    if (found.max > range_.hi) counts_[kAbove] += count_values<Test::kGreater>(block, range_.hi);
    if (nans) {
      add_sums_and_bins<true>(block, found, top_exponent, nans, ahead);
    } else {
      add_sums_and_bins<false>(block, found, top_exponent, 0, ahead);
    }
  }

 private:
  // Counts the infinities and points `block` at a copy with NaNs in their place.
  int replace_infinities(Block& block) {
    Ints positive = {}, negative = {};
    for (int i = 0; i < block.length; i += kLanes) {
      const Floats x = block.at(i);
      positive -= x == kInfinity;
      negative -= x == -kInfinity;
      store(staging_ + i, multiply_add(x, Floats{}, x));  // inf * 0 is NaN
    }
    block.values = reinterpret_cast<const char*>(staging_);
    const int pos_infs = fold<int32_t, Plus>(positive), neg_infs = fold<int32_t, Plus>(negative);
    counts_[kPosInfs] += pos_infs;
    counts_[kNegInfs] += neg_infs;
    return pos_infs + neg_infs;
  }

  void count_magnitudes(Block block, const Scan& found, int top_exponent, int nans,
                        Lookahead& ahead) {
    // Code 0 takes what belongs in slot 0, and the zeros. The other codes cover only the exponents
    // that occur. The top one takes the NaNs too.
    const int lowest = std::min(found.lowest_exponent, top_exponent);
    const int base = std::clamp(lowest - 1, kLowestExponent, kHighestExponent - 1);
    const int top = std::clamp(top_exponent, base, kHighestExponent) - base;
    int codes[kCodes];
    count_codes(codes_, block.length, base, top, codes, ahead);
    codes[top] -= nans;
    const int zeros = found.has_tiny ? count_values<Test::kEqual>(block) : 0;
    counts_[kZeros] += zeros;
    counts_[kMagnitudes] += codes[0] - zeros;
    int64_t* slots = counts_ + kMagnitudes + base - kLowestExponent;
    for (int code = 1; code <= top; ++code) slots[code] += codes[code];
  }

  template <bool kSkipNans>
  void add_sums_and_bins(Block block, const Scan& found, int top_exponent, int nans,
                         Lookahead& ahead) {
    const int first = range_.bin(found.min), last = range_.bin(found.max);
    int64_t* hist = counts_ + kHist;

    // A power of two brings the largest value near 1: no square then overflows or vanishes.
    ShiftedSums run;
    run.scale = float_from_bits(static_cast<uint32_t>(std::max(254 - top_exponent, 1)) << 23);
    const bool spans_zero = found.min <= 0 && found.max >= 0;
    run.shift = spans_zero ? 0 : (found.min * run.scale + found.max * run.scale) / 2;

    if (first < last && last - first < kCodes) {
      sum_and_bin<kSkipNans, true>(block, run, range_, first, codes_, ahead);
      int codes[kCodes];
      count_codes(codes_, block.length, 0, last - first, codes, ahead);
      for (int bin = first; bin <= last; ++bin) hist[bin] += codes[bin - first];
    } else {
      sum_and_bin<kSkipNans, false>(block, run, range_, 0, nullptr, ahead);
      if (first < last) {
        count_bins_singly(block, range_, last, hist);
      } else {
        hist[last] += block.length;
      }
    }
    hist[last] -= nans;

    // If the shift was so far from the mean that the variance would lose two bits, sum again.
    const double count = block.length - nans;
    if (run.s1 * run.s1 > 0.75 * count * run.s2) {
      run.shift += static_cast<float>(run.s1 / count);
      sum_and_bin<kSkipNans, false>(block, run, range_, 0, nullptr, ahead);
    }
    const double unit = 1.0 / run.scale;
    sums_.add_run(count, run.shift * unit, run.s1 * unit, run.s2 * unit * unit);
    sums_.widen(found.min, found.max);
  }

  alignas(64) float staging_[kBlock];
  alignas(64) uint8_t codes_[kBlock];
  const Range<float> range_;
  Sums& sums_;
  int64_t* const counts_;
};
