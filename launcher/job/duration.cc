#include "launcher/job/duration.h"

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "absl/time/time.h"
#include "base/status.h"
#include "base/text.h"

namespace blockmap::launcher {

absl::StatusOr<std::chrono::milliseconds> ParseDuration(absl::string_view text) {
  std::string spelled = absl::StrReplaceAll(absl::StripAsciiWhitespace(text),
                                            {{" s", "s"}, {" m", "m"}, {" h", "h"}});
  if (spelled.find_first_not_of("0123456789.") == std::string::npos) spelled += "s";
  absl::Duration duration;
  if (!absl::ParseDuration(spelled, &duration) || duration < absl::Milliseconds(1) ||
      duration > absl::Hours(7 * 24)) {
    return BadInput(Quote(text),
                    " is not a time from 1ms to 168h; write it as 20s, 1.5s, 500ms or 2m");
  }
  return absl::ToChronoMilliseconds(duration);
}

std::string DurationText(std::chrono::milliseconds duration) {
  return absl::FormatDuration(absl::FromChrono(duration));
}

}  // namespace blockmap::launcher
