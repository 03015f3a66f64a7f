#include "launcher/resize/resize.h"

#include <algorithm>
#include <optional>
#include <thread>
#include <utility>

#include "absl/strings/match.h"
#include "base/files.h"
#include "base/log.h"
#include "base/status.h"
#include "base/temporary_folder.h"
#include "base/text.h"
#include "launcher/resize/mailbox.h"
#include "plan/endpoints.h"
#include "plan/epoch.h"
#include "plan/profile.h"
#include "runtime/pserver/resize_client.h"
#include "transpiler/replan.h"
#include "transpiler/report/diff.h"

namespace blockmap::launcher {
namespace {

// Each loss of a process breaks a resize off, and it is then planned anew.
constexpr int kMaxResizeAttempts = 3;

absl::Status BrokenOff() { return absl::AbortedError("a process was lost during the resize"); }

class Resizer {
 public:
  explicit Resizer(const Resizing& resizing) : given_(resizing), contacts_(resizing.contacts) {}

  absl::StatusOr<std::string> Run() {
    ASSIGN_OR_RETURN(listed_, ParseEndpoints(given_.pservers));
    if (!given_.folder.empty() && HasLauncher(given_.folder)) {
      ASSIGN_OR_RETURN(LauncherClient launcher, LauncherClient::Open(given_.folder));
      launcher_.emplace(std::move(launcher));
    }
    RETURN_IF_ERROR(AwaitSteadyJob());
    RETURN_IF_ERROR(CheckCanResize());
    if (job_.roster.count() < job_.roster.size()) {
      before_refill_ = MapInForce(job_.map, job_.roster.is_present);
    }
    for (int attempt = 1;; ++attempt) {
      const uint32_t epoch = job_.roster.epoch;
      absl::StatusOr<std::string> report = Attempt();
      if (report.ok()) {
        Settle();
        return report;
      }
      if (const absl::Status lost = AwaitSteadyJob(); !lost.ok()) {
        return lost == report.status() ? lost : InContext(report.status().message(), lost);
      }
      if (job_.roster.epoch != epoch && attempt < kMaxResizeAttempts) continue;
      Settle();
      return absl::Status(report.status().code(),
                          absl::StrCat(report.status().message(), "; the job goes on with ",
                                       Counted(job_.roster.count(), "pserver")));
    }
  }

 private:
  using Clock = std::chrono::steady_clock;
  using Endpoints = std::vector<std::string>;

  static void Pause() { std::this_thread::sleep_for(std::chrono::milliseconds(20)); }

  absl::StatusOr<JobDescription> Describe(const std::string& endpoint,
                                          DescriptionExtras extras = {}) const {
    JobOptions options = given_.job;
    // There are others to ask if this one is cut off.
    options.failure_timeout = std::chrono::seconds(5);
    return DescribeJob(endpoint, options, extras);
  }

  void AskFirst(const std::string& endpoint) {
    std::erase(contacts_, endpoint);
    contacts_.insert(contacts_.begin(), endpoint);
  }

  // Absent while the job is between epochs. Fails if nobody answers. Only the coordinator's word
  // counts, since another pserver may not have noticed yet that its epoch is over.
  absl::StatusOr<std::optional<JobDescription>> DescribeFromCoordinator() {
    absl::Status silence;
    bool has_answer = false;
    for (const std::string& contact : Endpoints(contacts_)) {
      absl::StatusOr<JobDescription> job = Describe(contact);
      if (!job.ok()) silence.Update(InContext(contact, job.status()));
      has_answer |= job.ok();
      if (!job.ok() || !job->is_in_force) continue;
      for (const std::string& endpoint : job->map.pservers) {
        if (std::ranges::count(contacts_, endpoint) == 0) contacts_.push_back(endpoint);
      }
      const int index = job->roster.coordinator;
      const std::string coordinator = job->map.pservers[index];
      if (coordinator != contact) job = Describe(coordinator);
      if (!job.ok() || !job->is_in_force || job->roster.coordinator != index) continue;
      AskFirst(coordinator);
      return *std::move(job);
    }
    if (has_answer) return std::nullopt;
    return silence;
  }

  // Leaves in `job_` an epoch in which no blocks are being copied.
  absl::Status AwaitSteadyJob() {
    for (Clock::time_point since = Clock::now();; Pause()) {
      absl::StatusOr<std::optional<JobDescription>> job = DescribeFromCoordinator();
      if (job.ok() && job->has_value()) {
        job_ = std::move(**job);
        if (!job_.is_migrating) return absl::OkStatus();
        since = Clock::now();
      }
      if (launcher_ && !HasLauncher(given_.folder)) {
        return absl::UnavailableError("the job is over");
      }
      // A launcher may be starting the job, or starting it again.
      const bool is_late = Clock::now() - since >= given_.timeout;
      if (!job.ok() && (!launcher_ || is_late)) {
        return absl::UnavailableError(
            absl::StrCat(job.status().message(), "; the job may be over, or not started"));
      }
      if (is_late) {
        return absl::DeadlineExceededError(
            "the job has not been training within --timeout; `blockmap status` shows what it "
            "waits for");
      }
    }
  }

  absl::Status CheckCanResize() const {
    if (job_.map.mode != Mode::kSync) return BadInput("a job with --mode async cannot be resized");
    if (!job_.keeps_source) {
      return BadInput("the job's plan does not keep its source, so no other can be made from it; ",
                      "transpile it again before the job's next start");
    }
    if (std::ssize(listed_) >= job_.map.replicas) return absl::OkStatus();
    return BadInput("a job with --replicas ", job_.map.replicas,
                    " needs at least as many pservers");
  }

  absl::StatusOr<Endpoints> FindPservers() const {
    if (absl::StrContains(given_.pservers, ':')) return listed_;
    if (launcher_) {
      return launcher_->Ask({LauncherRequest::Kind::kStart, std::ssize(listed_)}, given_.timeout);
    }
    const Endpoints& current = job_.map.pservers;
    if (listed_.size() <= current.size()) {
      return Endpoints(current.begin(), current.begin() + std::ssize(listed_));
    }
    return BadInput("no launcher is there to start pservers; give the folder of a job that ",
                    "`train` or `launch` runs, or start each new one with `blockmap pserver ",
                    "--join` and give --pservers the whole list, HOST:PORT,...");
  }

  absl::Status AwaitNewPservers(const Endpoints& endpoints) const {
    const Clock::time_point deadline = Clock::now() + given_.timeout;
    for (int index = 0; index < std::ssize(endpoints); ++index) {
      const std::string& endpoint = endpoints[index];
      if (index < job_.roster.size() && job_.roster.is_present[index]) {
        if (endpoint == job_.map.pservers[index]) continue;
        return BadInput("pserver ", index, " is at ", job_.map.pservers[index], " and must stay ",
                        "there; add pservers at the end of the list, or leave its last ones out");
      }
      for (absl::Status answer; !(answer = Describe(endpoint).status()).ok(); Pause()) {
        // One that a launcher has started was listening already.
        const bool is_launched = launcher_ && !absl::StrContains(given_.pservers, ':');
        if (!is_launched && Clock::now() < deadline) continue;
        return absl::UnavailableError(absl::StrCat("no pserver ", index, " is waiting to join at ",
                                                   endpoint, ": ", answer.message()));
      }
    }
    return absl::OkStatus();
  }

  // Empty unless the pservers' figures cover every row, as they do from a layout's first step.
  std::string GatherProfile() const {
    std::string text;
    for (int index = 0; index < job_.roster.size(); ++index) {
      if (!job_.roster.is_present[index]) continue;
      const absl::StatusOr<JobDescription> each =
          Describe(job_.map.pservers[index], {.profile = true});
      if (each.ok()) text += each->profile;
    }
    return ParseProfile(text).ok() ? text : "";
  }

  absl::StatusOr<std::string> FetchSource() const {
    absl::StatusOr<JobDescription> job =
        Describe(job_.map.pservers[job_.roster.coordinator], {.source = true});
    if (!job.ok() || !job->is_in_force) return BrokenOff();
    return std::move(job->source);
  }

  absl::StatusOr<BlockMap> PlanFor(const Endpoints& endpoints) const {
    Replanning wanted = {.pservers = endpoints, .pserver_memory_bytes = job_.memory_bytes};
    ASSIGN_OR_RETURN(const TemporaryFolder scratch, TemporaryFolder::Create());
    const auto goes_by_rows = [](const Variable& each) { return each.push_rows || each.pull_rows; };
    if (std::ranges::any_of(job_.map.variables, goes_by_rows)) {
      if (const std::string profile = GatherProfile(); profile.empty()) {
        LogWarning("resize", "not all of the tables' traffic is known, so only sizes are balanced");
      } else {
        wanted.profile = scratch.path() / "profile.json";
        RETURN_IF_ERROR(WriteFile(wanted.profile, profile));
      }
    }
    ASSIGN_OR_RETURN(const std::string source, FetchSource());
    ASSIGN_OR_RETURN(Plan plan, Replan(source, job_.map, wanted));
    return std::move(plan.map);
  }

  bool IsInForce(const BlockMap& map) const {
    return job_.map.fingerprint == map.fingerprint && job_.map.pservers == map.pservers;
  }

  absl::StatusOr<std::string> Attempt() {
    ASSIGN_OR_RETURN(const Endpoints endpoints, FindPservers());
    RETURN_IF_ERROR(AwaitNewPservers(endpoints));
    ASSIGN_OR_RETURN(const BlockMap target, PlanFor(endpoints));
    if (IsInForce(target) && job_.roster.count() == job_.roster.size()) {
      if (before_refill_) return Report(*before_refill_, target);
      return absl::StrCat("The job has ", Counted(job_.roster.size(), "pserver"),
                          " and is balanced, so nothing has moved.\n");
    }
    const BlockMap before = MapInForce(job_.map, job_.roster.is_present);
    const uint32_t epoch = job_.roster.epoch;
    RETURN_IF_ERROR(
        AskForResize(job_.map.pservers[job_.roster.coordinator], given_.job, epoch, target));
    for (const std::string& endpoint : endpoints) {
      if (std::ranges::count(contacts_, endpoint) == 0) contacts_.push_back(endpoint);
    }
    RETURN_IF_ERROR(AwaitSteadyJob());
    if (!IsInForce(target) || job_.roster.epoch == epoch) return BrokenOff();
    AwaitEndOfRemoved(before.pservers);
    return Report(before, target);
  }

  std::string Report(const BlockMap& before, const BlockMap& after) const {
    return absl::StrCat(DiffText(before, after), "\nThe job goes on with ",
                        Counted(job_.roster.size(), "pserver"), ", in epoch ", job_.roster.epoch,
                        ".\n");
  }

  // So that whoever has waited for the resize may take their machines away.
  void AwaitEndOfRemoved(const Endpoints& before) const {
    if (launcher_) return;
    const Clock::time_point deadline = Clock::now() + given_.timeout;
    for (size_t index = job_.map.pservers.size(); index < before.size(); ++index) {
      while (Describe(before[index]).ok() && Clock::now() < deadline) Pause();
    }
  }

  // Pservers that are left over also end by themselves, only later.
  void Settle() const {
    if (!launcher_) return;
    launcher_->Ask({LauncherRequest::Kind::kSettle, job_.roster.epoch}, given_.timeout)
        .IgnoreError();
  }

  const Resizing& given_;
  Endpoints listed_;  // For a count, only their number means anything.
  Endpoints contacts_;
  std::optional<LauncherClient> launcher_;
  JobDescription job_;
  // The job fills a pserver that is started for a lost one by itself, without being asked.
  std::optional<BlockMap> before_refill_;
};

}  // namespace

absl::StatusOr<std::string> Resize(const Resizing& resizing) { return Resizer(resizing).Run(); }

}  // namespace blockmap::launcher
