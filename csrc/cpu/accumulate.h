// The CPU back end.
#pragma once

#include <vector>

#include "../binning.h"
#include "../layout.h"

namespace layerscope::cpu {

// Adds elements [begin, end) of a layout whose dtype fits float32 to `sums` and `counts`.
using ChunkKernel = void(const Layout& layout, int64_t begin, int64_t end, float factor,
                         const Range<float>& range, Sums& sums, int64_t* counts);

ChunkKernel chunk_avx512, chunk_avx2, chunk_portable;

struct InstructionSet {
  const char* name;
  ChunkKernel* kernel;
};

// Those that this processor runs, the fastest first.
const std::vector<InstructionSet>& instruction_sets();

// Merges the tensor into `row`. The result does not depend on `threads`.
void accumulate(const Layout& layout, const Request& request, const InstructionSet& instructions,
                int threads, Row& row);

}  // namespace layerscope::cpu
