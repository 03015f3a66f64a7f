#include <cmath>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/status.h"
#include "base/text.h"
#include "runtime/trainer/trainer.h"

namespace blockmap {

absl::StatusOr<std::vector<RateChange>> ParseRateChanges(absl::string_view text) {
  // Read as two bare rates, a decimal comma would set the rate to 0 and then to something huge.
  const bool is_bare = text.find_first_of(":,") == absl::string_view::npos;
  std::vector<RateChange> changes;
  for (const absl::string_view item : absl::StrSplit(text, ',')) {
    const std::vector<absl::string_view> parts = absl::StrSplit(item, ':');
    RateChange change;
    if (!absl::SimpleAtod(parts.back(), &change.rate) ||
        (!is_bare && (parts.size() != 2 || !absl::SimpleAtoi(parts.front(), &change.step)))) {
      return BadInput(Quote(text), " is no learning rate; write one, as in 0.1, or STEP:RATE for ",
                      "each change, as in 0:0.1,100:0.01");
    }
    if (!std::isfinite(change.rate) || change.rate < 0 || change.step < 0) {
      return BadInput("in ", Quote(text), ", steps and rates must be finite and at least 0");
    }
    if (!changes.empty() && change.step <= changes.back().step) {
      return BadInput("in ", Quote(text), ", step ", change.step, " follows step ",
                      changes.back().step, "; list the steps in ascending order, each once");
    }
    changes.push_back(change);
  }
  return changes;
}

}  // namespace blockmap
