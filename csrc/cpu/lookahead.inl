// Prefetches the next block a few cache lines at a time, from inside the passes over this one.
// The hardware stops fetching while those passes run from the cache, and memory would sit idle.

class Lookahead {
 public:
  explicit Lookahead(const char* next) : next_(reinterpret_cast<uintptr_t>(next)) {}

  // Asks for kVectors vectors' worth. A prefetch never faults, so running past the end is harmless.
  template <int kVectors>
  void fetch() {
    LAYERSCOPE_UNROLL
    for (int offset = 0; offset < kVectors * kVectorBytes; offset += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(next_ + offset), 0, 2);
    }
    next_ += kVectors * kVectorBytes;
  }

 private:
  uintptr_t next_;
};
