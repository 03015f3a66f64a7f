#include "launcher/manifests/resources.h"

#include <algorithm>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "base/status.h"
#include "base/text.h"

namespace blockmap::launcher {
namespace {

constexpr int kMaxUnits = 4096;
constexpr int64_t kProcessMib = 128;
// With "-trainer-65535" and the suffix that Kubernetes gives a pod, it stays within a DNS label.
constexpr size_t kMaxNameLength = 40;

int64_t Mib(int64_t bytes) { return (bytes - 1) / (1 << 20) + 1; }

absl::StatusOr<int> Count(const std::string& text, int least) {
  int count = 0;
  if (!absl::SimpleAtoi(text, &count) || count < least || count > kMaxUnits) {
    return BadInput(Quote(text), " is not a whole number from ", least, " to ", kMaxUnits);
  }
  return count;
}

absl::Status Take(const std::string& key, const std::string& value, Resources& resources) {
  if (key == "cpus") {
    ASSIGN_OR_RETURN(resources.cpus, Count(value, 1));
  } else if (key == "gpus") {
    ASSIGN_OR_RETURN(resources.gpus, Count(value, 0));
  } else if (key == "memory") {
    ASSIGN_OR_RETURN(const int64_t bytes, ParseBytes(value));
    if (bytes < 1 << 20) return BadInput(Quote(value), " is less than 1MiB; give it a unit");
    resources.memory_mib = Mib(bytes);
  } else if (key == "partition" || key == "account" || key == "qos" || key == "constraint") {
    const auto is_plain = [](char c) {
      return absl::ascii_isalnum(c) || absl::StrContains("_-.,:+&|*[]()", c);
    };
    if (value.empty() || !std::ranges::all_of(value, is_plain)) {
      return BadInput(Quote(value), " cannot stand in a batch script");
    }
    resources.slurm.push_back({"--" + key, value});
  } else {
    return BadInput("there are only cpus, memory, gpus, partition, account, qos and constraint");
  }
  return absl::OkStatus();
}

absl::StatusOr<Resources> ParseResources(const char* flag, const std::string& text) {
  const absl::StatusOr<Params> params = ParseParams(text);
  RETURN_IF_ERROR(InContext(flag, params.status()));
  Resources resources;
  std::set<std::string> seen;
  for (const Param& param : *params) {
    const std::string key = param.flag.substr(param.flag.find_first_not_of('-'));
    if (!seen.insert(key).second) return BadInput(flag, " has ", key, " twice");
    RETURN_IF_ERROR(
        InContext(absl::StrCat(flag, ": ", key),
                  Take(key, std::string(absl::StripAsciiWhitespace(param.value)), resources)));
  }
  return resources;
}

absl::Status CheckName(const std::string& name) {
  const auto is_in_name = [](char c) {
    return absl::ascii_islower(c) || absl::ascii_isdigit(c) || c == '-';
  };
  if (name.empty() || name.size() > kMaxNameLength || !absl::ascii_islower(name.front()) ||
      name.back() == '-' || !std::ranges::all_of(name, is_in_name)) {
    return BadInput("--name: ", Quote(name), " will not do; write up to ", kMaxNameLength,
                    " of a-z, 0-9 and inner dashes, with a letter first");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<ClusterRequest> ParseClusterRequest(const LaunchJob& job, const std::string& name,
                                                   const std::string& pserver,
                                                   const std::string& trainer) {
  RETURN_IF_ERROR(CheckName(name));
  ClusterRequest request = {name};
  ASSIGN_OR_RETURN(request.pserver, ParseResources("--pserver-resources", pserver));
  ASSIGN_OR_RETURN(request.trainer, ParseResources("--trainer-resources", trainer));
  request.is_pserver_memory_given = request.pserver.memory_mib.has_value();
  if (job.options.pservers_use_gpus) request.pserver.gpus = std::max(request.pserver.gpus, 1);
  if (!job.plan || job.plan->map.pserver_memory_bytes.empty()) return request;
  const int64_t estimate = Mib(std::ranges::max(job.plan->map.pserver_memory_bytes));
  if (!request.pserver.memory_mib) {
    request.pserver.memory_mib =
        estimate + estimate / 4 + kProcessMib + (job.saves() ? estimate : 0);
  } else if (*request.pserver.memory_mib < estimate && !job.options.pservers_use_gpus) {
    return BadInput("--pserver-resources: the plan's fullest pserver needs ", estimate,
                    " MiB, not ", *request.pserver.memory_mib, "; ask for more, or leave it out");
  }
  return request;
}

}  // namespace blockmap::launcher
