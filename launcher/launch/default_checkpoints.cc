#include "launcher/launch/default_checkpoints.h"

#include <random>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "base/status.h"
#include "base/text.h"
#include "runtime/job/options.h"

namespace blockmap::launcher {
namespace {

namespace fs = std::filesystem;

// Apart from the logs, which people clear out, and from any name that a script might use.
constexpr const char* kParentFolder = "blockmap-checkpoints";

// Names sort by time. The random part keeps apart the jobs of a sweep, which start together.
std::string NewFolderName() {
  return absl::StrFormat("%s-%08x",
                         absl::FormatTime("%Y%m%d-%H%M%S", absl::Now(), absl::UTCTimeZone()),
                         std::random_device()());
}

// Empty if nothing is known to be at risk before the job runs.
std::string KnownResultAtRisk(const LaunchJob& job) {
  if (const Variable* table = job.plan ? FindPserverOnlyTable(job.plan->map) : nullptr) {
    return absl::StrCat("the table ", Quote(table->name), " that only the pservers hold");
  }
  if (!job.options.pserver.checkpoints.continue_from.empty()) return "the model that it continues";
  const bool trainers_write_nothing = job.has_our_trainers() && job.weights_file().empty();
  return trainers_write_nothing ? "the weights that no trainer writes" : "";
}

}  // namespace

std::string ResultAtRisk(const LaunchJob& job) {
  if (job.saves() || job.options.no_checkpoints || !job.has_our_pservers()) return "";
  const std::string known = KnownResultAtRisk(job);
  return known.empty() && !job.plan ? "any table that only the pservers hold" : known;
}

absl::Status UseDefaultCheckpoints(LaunchJob& job, const Cluster& cluster) {
  const std::string at_risk = ResultAtRisk(job);
  if (at_risk.empty()) return absl::OkStatus();
  if (!job.options.only.empty()) {
    if (cluster[0].share.pservers.empty()) return absl::OkStatus();
    if (std::ssize(cluster[0].share.pservers) < job.pservers) {
      return BadInput("the job would lose ", at_risk, "; with --only, give every launcher the ",
                      "same --checkpoints FOLDER, or --no-checkpoints to save nothing");
    }
  }
  const fs::path folder = fs::path(kParentFolder) / NewFolderName();
  CheckpointOptions& saving = job.options.pserver.checkpoints;
  // Over ssh each host has a working folder of its own.
  saving.folder = job.options.hosts.empty() ? fs::absolute(folder) : folder;
  saving.only_for_tables = KnownResultAtRisk(job).empty();
  saving.only_if_trained = true;
  job.saved_by_default = at_risk;
  return absl::OkStatus();
}

}  // namespace blockmap::launcher
