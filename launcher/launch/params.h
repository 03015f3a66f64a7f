// The key:value lists of `launch --params`, which docs/launch.md describes.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace blockmap::launcher {

struct Param {
  std::string flag;  // With its dashes.
  std::string value;
};
using Params = std::vector<Param>;

bool IsParamKey(absl::string_view key);

absl::StatusOr<Params> ParseParams(absl::string_view text);
// The reverse. A flag may lack its two dashes here, as in the text.
std::string ParamsText(const Params& params);

// Those of `role` take the place of the first with their flag, and the others with it go.
Params OverrideParams(const Params& common, const Params& role);

std::vector<std::string> ParamWords(const Params& params);

}  // namespace blockmap::launcher
