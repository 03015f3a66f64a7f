#include "plan/log_line.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/log.h"
#include "base/text.h"

namespace blockmap {
namespace {

std::string ReplicasPart(const BlockMap& map) {
  if (map.replicas == 1) return "";
  const auto append_replicas = [](std::string* out, const Block& block) {
    absl::StrAppend(out, "[", absl::StrJoin(block.replicas, ", "), "]");
  };
  std::string lists;
  for (const Variable& variable : map.variables) {
    if (variable.frozen()) continue;
    absl::StrAppend(&lists, lists.empty() ? "[" : ", [",
                    absl::StrJoin(variable.blocks, ", ", append_replicas), "]");
  }
  return absl::StrCat(kLogReplicas, "[", lists, "]");
}

// The optional parts come early, so that the line ends alike for every reader.
std::string LineWith(absl::string_view epoch_part, const BlockMap& map) {
  const auto append_endpoint = [](std::string* out, const std::string& endpoint) {
    *out += Quote(endpoint);
  };
  const auto append_owner = [](std::string* out, const Block& block) {
    absl::StrAppend(out, block.pserver);
  };
  const auto append_range = [](std::string* out, const Block& block) {
    absl::StrAppend(out, "(", block.offset_elements, ", ", block.size_elements, ")");
  };
  std::string owners;
  std::string blocks;
  for (const Variable& variable : map.variables) {
    if (variable.frozen()) continue;
    const char* comma = owners.empty() ? "" : ", ";
    absl::StrAppend(&owners, comma, "[", absl::StrJoin(variable.blocks, ", ", append_owner), "]");
    absl::StrAppend(&blocks, comma, Quote(variable.name), ": [",
                    absl::StrJoin(variable.blocks, ", ", append_range), "]");
  }
  return absl::StrCat(kLogFingerprint, Quote(map.fingerprint), epoch_part, ReplicasPart(map),
                      kLogPservers, "[", absl::StrJoin(map.pservers, ", ", append_endpoint), "]",
                      kLogOwners, "[", owners, "]", kLogBlocks, "{", blocks, "}");
}

}  // namespace

std::string BlockMapLogLine(const BlockMap& map) { return LineWith("", map); }

std::string BlockMapLogLine(const BlockMap& map, const EpochNote& epoch) {
  return LineWith(
      absl::StrCat(kLogEpoch, epoch.number, kLogStep, epoch.step, kLogReason, Quote(epoch.reason)),
      map);
}

void LogBlockMap(absl::string_view role, const BlockMap& map) {
  Log(Event::Kind::kBlockMap, role, BlockMapLogLine(map));
}

void LogBlockMap(absl::string_view role, const BlockMap& map, const EpochNote& epoch) {
  Log(Event::Kind::kBlockMap, role, BlockMapLogLine(map, epoch));
}

}  // namespace blockmap
