// Splits a tensor into chunks, shares them among threads and merges the results.
#include "accumulate.h"

#include <algorithm>

#include "cursor.h"
#include "subnormals.h"

namespace layerscope::cpu {
namespace {

// Chunks depend on the tensor's size alone and merge in order, so that threads change no bit.
constexpr int64_t kChunkUnit = 16384;
constexpr int64_t kMaxChunks = 256;

struct Counters {
  int64_t* counts;

  void tally(Count which) const { ++counts[which]; }
  void magnitude(int slot) const { ++counts[kMagnitudes + slot]; }
  void bin(int index) const { ++counts[kHist + index]; }
};

// For float64 and the wide integers, which the float32 vector kernels cannot hold.
template <class Real>
Sums scalar_chunk(const Layout& layout, int64_t begin, int64_t end, float factor,
                  const Request& request, int64_t* counts) {
  constexpr bool kFloat64 = sizeof(Real) == 8;
  const Range<Real> range(request.lo, request.hi, request.bins);
  Sums sums = Sums::empty(kFloat64);
  Cursor(layout, begin).advance(end - begin, [&](const char* run, int64_t length) {
    // Copies stay in registers.
    Sums own = sums;
    const Range<Real> own_range = range;
    const Counters counters{counts};
    const Dtype dtype = kFloat64 ? Dtype::kFloat64 : layout.dtype;
    const int64_t step = layout.strides[0];
    for (int64_t i = 0; i < length; ++i) {
      count_value(read_scaled(dtype, run + i * step, factor), own_range, own, counters);
    }
    sums = own;
  });
  return sums;
}

Sums read_chunk(const Layout& layout, int64_t begin, int64_t end, const Request& request,
                ChunkKernel* kernel, int64_t* counts) {
  const float factor = request.factor();
  if (layout.dtype == Dtype::kFloat64) {
    return scalar_chunk<double>(layout, begin, end, factor, request, counts);
  }
  if (!fits_float32(layout.dtype)) {
    return scalar_chunk<float>(layout, begin, end, factor, request, counts);
  }
  Sums sums = Sums::empty();
  kernel(layout, begin, end, factor, {request.lo, request.hi, request.bins}, sums, counts);
  return sums;
}

int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

Sums read_in_chunks(const Layout& layout, const Request& request, ChunkKernel* kernel, int threads,
                    int64_t* row_counts) {
  const int64_t length = divide_up(layout.elements, kChunkUnit * kMaxChunks) * kChunkUnit;
  const int64_t chunks = divide_up(layout.elements, length);
  const int words = kHist + request.bins;
  // The team keeps torch's size or stays at one: resizing it makes OpenMP end and start threads.
  [[maybe_unused]] const bool shared = threads > 1 && layout.elements >= 2 * kChunkUnit;
  Sums partial[kMaxChunks];
#pragma omp parallel num_threads(threads) if (shared)
  {
    const KeepSubnormals keep;
    int64_t counts[kHist + kMaxBins];
    std::fill_n(counts, words, 0);
#pragma omp for schedule(static) nowait
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      const int64_t end = std::min(layout.elements, (chunk + 1) * length);
      partial[chunk] = read_chunk(layout, chunk * length, end, request, kernel, counts);
      partial[chunk].recenter();
    }
#pragma omp critical(layerscope_counts)
    for (int i = 0; i < words; ++i) row_counts[i] += counts[i] * layout.repeats;
  }
  for (int64_t chunk = 1; chunk < chunks; ++chunk) partial[0].merge(partial[chunk]);
  return partial[0];
}

std::vector<InstructionSet> detect_instruction_sets() {
  std::vector<InstructionSet> found;
#ifdef __x86_64__
  // Every processor with AVX2 and FMA has F16C, which not every compiler can ask about.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    found.push_back({"avx512", chunk_avx512, channels_avx512});
  }
  if (avx2) found.push_back({"avx2", chunk_avx2, channels_avx2});
#endif
  found.push_back({"portable", chunk_portable, channels_portable});
  return found;
}

}  // namespace

const std::vector<InstructionSet>& instruction_sets() {
  static const std::vector<InstructionSet> sets = detect_instruction_sets();
  return sets;
}

void accumulate(const Layout& layout, const Request& request, const InstructionSet& instructions,
                int threads, Row& row) {
  if (layout.elements == 0 || request.switched_off()) return;
  const KeepSubnormals keep;
  const Sums sums =
      layout.elements <= kChunkUnit && layout.repeats == 1
          ? read_chunk(layout, 0, layout.elements, request, instructions.kernel, row.counts())
          : read_in_chunks(layout, request, instructions.kernel, threads, row.counts());
  row.moments.merge(sums.moments(layout.repeats));
}

}  // namespace layerscope::cpu
