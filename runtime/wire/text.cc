#include "runtime/wire/text.h"

#include <algorithm>

#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/text.h"
#include "proto/wire.pb.h"
#include "runtime/wire/frame.h"

namespace blockmap::wire {
namespace {

std::string PserverNames(const BlockMap& map, std::span<const int> indexes) {
  std::string first = PserverName(map, indexes.front());
  if (indexes.size() == 1) return first;
  return absl::StrCat(first, indexes.size() == 2 ? " and pserver " : " and pservers ",
                      IndexRanges(indexes.subspan(1)));
}

bool NamesProcesses(const Wait& wait) {
  return wait.reason() == Wait::TRAINERS || wait.reason() == Wait::PSERVERS ||
         wait.reason() == Wait::SAVE_POINT;
}

}  // namespace

std::string Shortened(absl::string_view text) { return std::string(text.substr(0, kMaxTextBytes)); }

std::string Printable(absl::string_view text) {
  std::string line = Shortened(text);
  std::ranges::replace_if(line, absl::ascii_iscntrl, ' ');
  return IsUtf8(line) ? line : absl::CHexEscape(line);
}

std::string SecondsText(std::chrono::nanoseconds duration) {
  const double seconds = std::chrono::duration<double>(duration).count();
  return seconds < 10 ? absl::StrFormat("%.2g s", seconds) : absl::StrFormat("%.0f s", seconds);
}

std::string PserverName(const BlockMap& map, int index) {
  return absl::StrCat("pserver ", index, " at ", map.pservers[index]);
}

std::string TrainerNames(std::span<const int> ranks) {
  // A few are each named in full, so that a search for "trainer 1" finds them.
  if (ranks.size() > 4) return absl::StrCat("trainers ", IndexRanges(ranks));
  return absl::StrCat("trainer ", absl::StrJoin(ranks, ", trainer "));
}

std::string Describe(const Wait& wait, const BlockMap& map) {
  const std::span<const int> indexes(wait.indexes().data(), wait.indexes().size());
  switch (wait.reason()) {
    case Wait::TRAINERS:
      return TrainerNames(indexes);
    case Wait::PSERVERS:
      return PserverNames(map, indexes);
    case Wait::SAVE_POINT:
      return TrainerNames(indexes) + " to get to where it can be saved";
    case Wait::LOADING:
      return "the pservers to load their values";
    case Wait::CHECKPOINT:
      return "a checkpoint to be written";
    case Wait::PARTIAL_TOTALS:
      return "the other pservers' sums";
    case Wait::TOTALS:
      return "the totals from pserver 0";
    default:
      return "";
  }
}

bool IsValid(const Wait& wait, const BlockMap& map) {
  const int64_t count = wait.reason() == Wait::PSERVERS ? std::ssize(map.pservers) : map.trainers;
  return NamesProcesses(wait) != wait.indexes().empty() &&
         std::ranges::all_of(wait.indexes(), [&](int i) { return i >= 0 && i < count; });
}

absl::Status TimedOut(const Wait& wait, const std::string& message) {
  absl::Status failure = absl::DeadlineExceededError(message);
  if (!NamesProcesses(wait)) return failure;
  return Blaming(wait.reason() == Wait::PSERVERS ? ProcessId::Pserver(wait.indexes(0))
                                                 : ProcessId::Trainer(wait.indexes(0)),
                 std::move(failure));
}

}  // namespace blockmap::wire
