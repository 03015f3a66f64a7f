// Plays the processes and the clock for a SupervisionPolicy.
#pragma once

#include <chrono>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "launcher/supervise/policy.h"

namespace blockmap::launcher {

// Processes are indexes into the commands. Calls return the policy's actions as text.
class PolicyDriver {
 public:
  PolicyDriver(std::vector<Command> commands, const SupervisionRules& rules,
               const JobEnd& earlier = {})
      : commands_(std::move(commands)),
        policy_(commands_, rules, earlier),
        states_(commands_.size()) {}

  std::string After(int milliseconds) {
    now_ += std::chrono::milliseconds(milliseconds);
    return Text(policy_.OnStates(states_, now_));
  }
  std::string Becomes(int process, const ProcessState& state) {
    states_[process] = state;
    return After(0);
  }
  std::string Exits(int process, int status) {
    return Becomes(process, {.is_alive = false, .exit_status = status});
  }
  std::string Dies(int process, int signal) {
    return Becomes(process, {.is_alive = false, .fatal_signal = signal});
  }
  std::string Gets(int signal, bool saves = false) {
    return Text(policy_.OnSignal(signal, saves, now_));
  }
  std::string DismissSurplus() { return Text(policy_.DismissSurplus(now_)); }
  void Sends(int process, Event::Kind kind, const std::string& message = "") {
    policy_.OnEvent(process, {kind, commands_[process].name, message});
  }
  void Reports(int process, const std::string& culprit, const std::string& message = "why") {
    policy_.OnEvent(process, {Event::Kind::kFailed, commands_[process].name, message, culprit});
  }
  // It becomes the last process.
  void StartsJoiner(const Command& command) {
    policy_.OnJoinerStarted(static_cast<int>(states_.size()), commands_.emplace_back(command));
    states_.emplace_back();
  }

  SupervisionPolicy::Outcome outcome() const { return policy_.Conclude(); }
  SupervisionPolicy& policy() { return policy_; }
  std::vector<ProcessState>& states() { return states_; }

 private:
  std::string Text(const SupervisionPolicy::Actions& actions) {
    using enum SupervisorAction::Kind;
    std::vector<std::string> parts;
    for (const SupervisorAction& action : actions) {
      if (action.kind == kSignal) {
        parts.push_back(absl::StrCat(SignalName(action.signal), " ", action.process));
      } else if (action.kind == kLog) {
        parts.push_back("'" + action.message + "'");
      } else {
        parts.push_back(
            absl::StrCat(action.kind == kRejoin ? "rejoin " : "restart ", action.process));
        states_[action.process] = {};
      }
    }
    return absl::StrJoin(parts, ", ");
  }

  std::vector<Command> commands_;
  SupervisionPolicy policy_;
  std::vector<ProcessState> states_;
  SupervisionPolicy::Time now_;
};

}  // namespace blockmap::launcher
