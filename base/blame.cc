#include "base/blame.h"

#include "absl/strings/cord.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"

namespace blockmap {
namespace {

absl::string_view PayloadKey(ProcessId::Role role) {
  return role == ProcessId::Role::kTrainer ? "blockmap/culprit/trainer"
                                           : "blockmap/culprit/pserver";
}

}  // namespace

std::string ProcessId::Name() const {
  return absl::StrCat(role == Role::kTrainer ? "trainer " : "pserver ", index);
}

absl::Status Blaming(ProcessId culprit, absl::Status failure) {
  if (CulpritOf(failure)) return failure;
  failure.SetPayload(PayloadKey(culprit.role), absl::Cord(absl::StrCat(culprit.index)));
  return failure;
}

constexpr absl::string_view kRestartPayload = "blockmap/restart";

absl::Status RestartIsNeeded(absl::string_view message) {
  absl::Status failure = absl::AbortedError(message);
  failure.SetPayload(kRestartPayload, absl::Cord());
  return failure;
}

bool NeedsRestart(const absl::Status& failure) {
  return failure.GetPayload(kRestartPayload).has_value();
}

std::optional<ProcessId> CulpritOf(const absl::Status& failure) {
  for (const ProcessId::Role role : {ProcessId::Role::kTrainer, ProcessId::Role::kPserver}) {
    const auto payload = failure.GetPayload(PayloadKey(role));
    if (int index = 0; payload && absl::SimpleAtoi(std::string(*payload), &index)) {
      return ProcessId{role, index};
    }
  }
  return std::nullopt;
}

}  // namespace blockmap
