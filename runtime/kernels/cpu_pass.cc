// Highway compiles this file once for each instruction set, and picks one at run time.
#include "runtime/kernels/cpu_pass.h"

// The baseline, AVX2 and AVX-512 are enough, and each further target costs compile time.
#define HWY_DISABLED_TARGETS (HWY_SSSE3 | HWY_SSE4)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/kernels/cpu_pass.cc"
#include <hwy/foreach_target.h>  // Must come before highway.h.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace blockmap::kernels {  // NOLINT(modernize-concat-nested-namespaces): a macro follows.
namespace HWY_NAMESPACE {

#include "runtime/kernels/cpu_loops.h"
}  // namespace HWY_NAMESPACE
}  // namespace blockmap::kernels
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace blockmap::kernels {

HWY_EXPORT(RunPassOfTarget);

std::optional<int> RunPass(const Task& task, PassScratch& scratch, SharedTotals& totals) {
  return HWY_DYNAMIC_DISPATCH(RunPassOfTarget)(task, scratch, totals);
}

}  // namespace blockmap::kernels
#endif
