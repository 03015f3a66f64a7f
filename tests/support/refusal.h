#pragma once

#include <gmock/gmock.h>

#include <string>

#include "absl/status/statusor.h"

namespace blockmap::test {

// The message of a result that was refused as bad input. Anything else fails the test.
template <typename T>
std::string Refusal(const absl::StatusOr<T>& result) {
  EXPECT_TRUE(absl::IsInvalidArgument(result.status())) << result.status();
  return absl::IsInvalidArgument(result.status()) ? std::string(result.status().message()) : "";
}

}  // namespace blockmap::test
