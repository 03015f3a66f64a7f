// What a supervisor decides: whom to signal or restart, and whose fault a failure is.
//
// It has no processes, clocks or files. What happens comes in as arguments, with the time, and what
// to do goes out as values. A process is known by its index.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/event.h"
#include "launcher/process/process.h"
#include "launcher/supervise/failure_reports.h"
#include "launcher/supervise/job_end.h"
#include "launcher/supervise/recovery.h"

namespace blockmap::launcher {

struct SupervisionRules {
  // A process that stays stopped for so long has failed.
  std::chrono::milliseconds stop_timeout = std::chrono::seconds(20);
  // After a failure the others have so long to say why and exit, and so long again after SIGTERM.
  std::chrono::milliseconds grace = std::chrono::seconds(2);
  bool stops_on_usr1 = false;
  std::optional<int64_t> max_bytes;  // Of one process's peak.
  // How often in all processes that are killed or stay stopped are started again.
  int64_t max_restarts = 0;
  bool can_start_joiners = false;  // Whether the supervisor can carry out kRejoin.
};

struct SupervisorAction {
  enum class Kind {
    kSignal,   // Send `signal` to the process's group.
    kRestart,  // Kill the process if it is still there, and start it again.
    kRejoin,   // The same for a pserver, with a command that joins the running job.
    kLog,      // Show `message` to the user.
  };

  Kind kind;
  int process = 0;
  int signal = 0;
  std::string message;
};

// It covers one start of a job. Starting all processes again takes a new one.
class SupervisionPolicy {
 public:
  using Time = std::chrono::steady_clock::time_point;
  using Actions = std::vector<SupervisorAction>;

  struct Outcome {
    JobEnd end;                  // Without its log.
    std::optional<int> culprit;  // The process at fault.
    std::vector<int> ended_by_supervisor;
    bool wants_restart = false;  // Starting all processes again could mend the failure.
  };

  // All of `commands` have just been started. `earlier` is the end of the job's last start, whose
  // restarts and peaks go on counting.
  SupervisionPolicy(std::span<const Command> commands, const SupervisionRules& rules,
                    const JobEnd& earlier = {});

  void OnEvent(int process, const Event& event);
  // Due before the states that were polled with its event.
  void OnEpoch(const JobEpoch& epoch);
  // A pserver has been started for a resize. `process` is the next index, or that of its
  // predecessor.
  void OnJoinerStarted(int process, const Command& command);
  // Asks the pservers to end for which the job's map has no place.
  Actions DismissSurplus(Time now);
  // A signal to the supervisor. `saves` says that a pserver saves a checkpoint on SIGUSR1,
  // and that ours stop by themselves on SIGTERM once it has.
  Actions OnSignal(int signal, bool saves, Time now);
  // The state of every process. It is also due when nothing has changed, since deadlines pass.
  Actions OnStates(std::span<const ProcessState> states, Time now);

  // Nothing has failed, and nobody has been asked to end.
  bool is_running() const { return phase_ == Phase::kRunning; }
  bool IsOver() const;
  Outcome Conclude() const;

 private:
  enum class Phase { kRunning, kGrace, kEnding };

  // A failure makes the peers fail too, and they may well exit first. So the process at fault is
  // the first with the most severe failure. Nothing else brings about bad input, and no restart
  // mends it.
  enum class Severity {
    kNone,
    kOursFailed,
    kFailed,
    kGaveUp,  // The job has tried to get over a loss.
    kStopped,
    kKilled,
    kHostLost,
    kBadInput,
    kOutOfMemory,
  };

  struct Failure {
    Severity severity = Severity::kNone;
    int process = 0;
    int exit_status = 0;
    std::string what;  // Follows the process's name.
  };

  struct Member {
    int index;
    std::string name;
    bool can_return;
    bool is_ours;
    bool is_dismissible;
    std::optional<int> pserver;
    ProcessState state;
    std::optional<Time> stopped_since;
    bool was_asked_to_end = false;
    bool was_restarted = false;
    bool is_joiner = false;            // It was started without blocks.
    bool died_as_surplus = false;      // An epoch may yet show that the job had taken it in.
    std::optional<Time> dismissed_at;  // As a spare pserver.

    bool alive() const { return state.is_alive; }
    bool stopped() const { return state.is_alive && state.is_stopped; }
  };

  static Member MemberOf(int index, const Command& command);
  // A pserver whose blocks the job does not count on: it is absent, removed or yet to join.
  bool IsSpare(const Member& member) const;
  bool HasServingPserver() const;

  // What has become of one process.
  void Observe(Member& member, Time now);
  void ObserveHostLoss(Member& member);
  void ObserveSpare(Member& member, Time now);
  void ObserveDeath(Member& member);
  void ObserveExit(Member& member);
  void RestartOrBlame(Member& member, Severity severity, int exit_status, const std::string& what);
  bool CanOutlive(const Member& pserver) const;
  void GoOnWithout(Member& pserver, int exit_status, const std::string& what);
  bool CanReplace(const Member& trainer) const;
  void Restart(Member& member, const std::string& what);
  void Blame(const Member& member, Severity severity, int exit_status, const std::string& what);
  void BlameLateReturn(const Member& member);
  Failure TracedFailure() const;

  // What follows for the job.
  void Interrupt(int signal, bool saves, Time now);
  void Advance(Time now);
  bool CanStillSave() const;
  void CheckRecovery();
  void CheckRestarted(Time now);
  void NoteEarlyExit(Time now);
  void DismissUnneeded(Time now);
  void DismissSpare(Member& member, Time now);
  void EndUnusedPservers(Time now);
  void Escalate(Time now);
  void AskToEnd(Member& member);
  bool has_failed() const { return failure_.severity != Severity::kNone; }
  bool WantsRestart() const;

  void Signal(const Member& member, int signal);
  void Say(std::string message);

  const SupervisionRules rules_;
  std::vector<Member> members_;
  int64_t restarts_;
  std::map<std::string, int64_t> peak_bytes_;
  Actions actions_;  // Those of the call in progress.

  Phase phase_ = Phase::kRunning;
  Time deadline_;  // Of the phase.
  bool is_saving_ = false;
  int interruption_ = 0;
  Time interrupted_at_;

  Failure failure_;
  FailureReports reports_;
  std::optional<Time> failed_at_;

  Recovery recovery_;
  std::optional<Failure> plea_;  // A process's word that only a checkpoint can help.
  bool has_given_up_ = false;
  bool has_lost_a_host_ = false;

  bool has_checked_joins_ = false;
  std::optional<Time> first_exit_at_;
  std::optional<Time> unneeded_since_;
  std::optional<Time> dismissed_at_;
};

}  // namespace blockmap::launcher
