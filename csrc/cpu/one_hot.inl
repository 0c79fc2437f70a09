// Counts small codes eight at a time, with AVX-512's byte lookup and bit transpose.
//
// A lookup turns each code into one bit of a byte. Carry-save adders then sum those bytes bit by
// bit, so that only every eighth vector needs its bits counted.

// The counts of eight codes. Each of the 512 bit positions holds a number in binary.
class BitCounter {
 public:
  void add_eight(const Raw (&x)[8]) {
    Raw twos[4];
    LAYERSCOPE_UNROLL
    for (int i = 0; i < 4; ++i) twos[i] = carry(ones_, x[2 * i], x[2 * i + 1]);
    const Raw fours_a = carry(twos_, twos[0], twos[1]), fours_b = carry(twos_, twos[2], twos[3]);
    eights_ += by_bit(carry(fours_, fours_a, fours_b));  // at most 8 a byte, 8 times a block
  }

  void totals(int* counts) const {
    const Bytes fours = by_bit(fours_), twos = by_bit(twos_) + fours + fours;
    const Bytes rest = by_bit(ones_) + twos + twos;
    // Brings the eight bytes for each bit into one word, whose bytes are then summed.
    const Raw gather = Raw(Words{0, 1, 2, 3, 4, 5, 6, 7} * 0x0101010101010101 + 0x3830282018100800);
    const Words high = Words(_mm512_sad_epu8(_mm512_permutexvar_epi8(gather, Raw(eights_)), Raw{}));
    const Words low = Words(_mm512_sad_epu8(_mm512_permutexvar_epi8(gather, Raw(rest)), Raw{}));
    store(counts, _mm512_cvtepi64_epi32(Raw((high << 3) + low)));
  }

 private:
  // Adds a and b to `sum` bit by bit, and returns the carries.
  static Raw carry(Raw& sum, Raw a, Raw b) {
    sum = _mm512_ternarylogic_epi64(sum, a, b, 0x96);
    return _mm512_ternarylogic_epi64(a, b, sum, 0xd4);  // a where a == b, else the inverse of sum
  }

  // Byte k of each word becomes the number of that word's bytes that have bit k set.
  static Bytes by_bit(Raw x) {
    const Raw identity = _mm512_set1_epi64(0x8040201008040201);
    return Bytes(_mm512_popcnt_epi8(_mm512_gf2p8affine_epi64_epi8(identity, x, 0)));
  }

  Raw ones_ = {}, twos_ = {}, fours_ = {};
  Bytes eights_ = {};
};

// Counts the 8 * kGroups codes from `first` on.
template <int kGroups>
inline void count_groups(const uint8_t* bytes, int length, int base, int top, int first,
                         int* counts, Lookahead& ahead) {
  const Bytes slots =
      Bytes(Words{0, 1, 2, 3, 4, 5, 6, 7} * 0x0808080808080808 + 0x0706050403020100);
  Raw tables[kGroups];
  for (int group = 0; group < kGroups; ++group) {
    const Bytes bit = lesser(slots, splat_byte(top)) - splat_byte(first + 8 * group);
    const __mmask64 in_group = _mm512_cmplt_epu8_mask(Raw(bit), _mm512_set1_epi8(8));
    tables[group] =
        _mm512_maskz_shuffle_epi8(in_group, _mm512_set1_epi64(0x8040201008040201), Raw(bit));
  }
  BitCounter counters[kGroups];
  for (int at = 0; at < length; at += 8 * kStep) {
    if (first == 1) ahead.fetch<8>();
    Raw codes[8], bits[8];
    LAYERSCOPE_UNROLL
    for (int i = 0; i < 8; ++i) {
      const Bytes raw = load<Bytes>(bytes + at + i * kStep);
      codes[i] = Raw(lesser(subtract_to_zero(raw, splat_byte(base)), splat_byte(kCodes - 1)));
    }
    LAYERSCOPE_UNROLL
    for (int group = 0; group < kGroups; ++group) {
      LAYERSCOPE_UNROLL
      for (int i = 0; i < 8; ++i) bits[i] = _mm512_permutexvar_epi8(codes[i], tables[group]);
      counters[group].add_eight(bits);
    }
  }
  LAYERSCOPE_UNROLL
  for (int group = 0; group < kGroups; ++group) counters[group].totals(counts + first + 8 * group);
}

// See count_codes(). `bytes` has room up to the next multiple of 8 * kStep.
inline void count_many_codes(uint8_t* bytes, int length, int base, int top, int* counts,
                             Lookahead& ahead) {
  for (int i = length; i % (8 * kStep); i += kStep) store(bytes + i, Bytes{});
  for (int first = 1; first <= top; first += 24) {
    if (top - first < 8) {
      count_groups<1>(bytes, length, base, top, first, counts, ahead);
    } else if (top - first < 16) {
      count_groups<2>(bytes, length, base, top, first, counts, ahead);
    } else {
      count_groups<3>(bytes, length, base, top, first, counts, ahead);
    }
  }
  counts[0] = length;
  for (int code = 1; code <= top; ++code) counts[0] -= counts[code];
}
