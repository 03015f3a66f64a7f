// Where a trainer is in its step, and the messages that begin and end one.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "runtime/client/joining.h"
#include "runtime/client/pserver_links.h"
#include "runtime/client/requests.h"

namespace blockmap::client {

class Steps {
 public:
  // The references must outlive it.
  Steps(const BlockMap& map, const JobFacts& facts, PserverLinks& links, Requests& requests)
      : map_(map),
        facts_(facts),
        links_(links),
        requests_(requests),
        pushed_rounds_(map.variables.size()) {}

  // Only the trainer's own calls change these once it has started, so it needs no lock for them.
  int64_t step() const { return step_; }  // The last that was begun.
  int64_t round() const { return round_; }
  bool is_in_step() const { return is_in_step_; }
  bool has_stepped() const { return has_stepped_; }
  bool is_finished() const { return is_finished_; }
  // Whether a step is open that may change the variable before the trainer sends anything more.
  bool IsBeingUpdated(int variable) const {
    return is_in_step_ && (samples_ == 0 || pushed_rounds_[variable] == round_);
  }
  absl::StatusOr<const Variable*> VariableAt(int variable) const;

  // `call` is named in the error.
  absl::Status CheckBetweenSteps(absl::string_view call) const;
  absl::Status CheckBetweenStepsAndUnfinished(absl::string_view call) const;
  absl::Status CheckCanBegin(int64_t samples) const;

  void StartAt(int64_t step) { step_ = step; }
  absl::Status SetLearningRate(double rate);
  // Without `is_counted`, the samples are only a weight.
  void Begin(int64_t samples, bool is_counted, wire::BeginStep::Purpose purpose,
             std::optional<int64_t> collectives = std::nullopt);
  absl::Status CheckCanPush(int variable, bool by_rows) const;
  absl::Status NotePush(int variable, bool by_rows);
  absl::Status PushScalar(const std::string& name, double value);
  absl::Status End();
  absl::Status Refresh();
  absl::Status Finish(bool await_others);

  // These send again what a new epoch lacks. The pushes come between the first two.
  void SendBegin();
  void SendEnd();
  void SendRefresh();
  void SendFinish(bool await_others);
  bool is_previewing() const { return is_previewing_; }
  bool HasPushed(int variable) const { return pushed_rounds_[variable] == round_; }

 private:
  absl::Status CheckInStep(absl::string_view call) const;
  absl::Status CheckIsWhole() const;
  void SendScalar(const std::string& name, double value);

  struct Scalar {
    int64_t round = 0;
    double value = 0;
  };

  const BlockMap& map_;
  const JobFacts& facts_;
  PserverLinks& links_;
  Requests& requests_;
  std::optional<double> rate_;
  int64_t step_ = 0;
  int64_t round_ = 0;  // Counts this process's steps and previews.
  int64_t samples_ = 0;
  bool is_previewing_ = false;
  bool is_in_step_ = false;
  bool has_stepped_ = false;
  bool is_finished_ = false;
  std::vector<int64_t> pushed_rounds_;  // By variable.
  absl::flat_hash_map<std::string, Scalar> scalars_;
  wire::BeginStep begin_;  // The last.
};

}  // namespace blockmap::client
