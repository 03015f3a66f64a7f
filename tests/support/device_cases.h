// Seeded kernels on which every device must agree. Only the standard library is used, so that nvcc
// can build them alone.
#pragma once

#include <string>

#include "runtime/kernels/device.h"

namespace blockmap::test {

// With so many seeds, each step comes in each type and domain.
inline constexpr int kDeviceCaseSeeds = 330;

// Runs one seed's kernels on two fresh devices, and returns the first difference or nothing. They
// must give the same bits, except that steps which call exp, log, pow or the like may differ by
// `library_error` of their size.
std::string FirstDifference(kernels::Device& expected, kernels::Device& actual, int seed,
                            double library_error = 0);

}  // namespace blockmap::test
