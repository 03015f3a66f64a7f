// One process among its peers. It passes their frames to a handler, gives up on those that are
// dead, and tells all of them when the job has ended. It has no sockets, threads or clocks: a
// transport or a simulation gives it events, one at a time.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/reporter.h"
#include "blockmap/client.h"
#include "runtime/connection/handler.h"
#include "runtime/connection/resumer.h"

namespace blockmap::connection {

class Node {
 public:
  // The references must outlive it.
  Node(JobOptions options, Handler& handler, Reporter& reporter);

  // For the transport. An event is SetTime, then any other calls, and then Settle. There must be
  // one at least every tick_period(). The clock starts at zero.
  void SetTime(Duration now);
  void Settle();
  // Whether a connection has been told to send, and waits for the end of an event.
  bool has_unflushed() const { return !unflushed_.empty(); }
  Duration tick_period() const;
  // Null if none can start now.
  Task* TakeTask() { return outcome_ ? nullptr : handler_.TakeTask(); }

  // `line` is what we have dialed, and absent if the peer called us.
  void Opened(Link& link, std::optional<int> line);
  // Takes what it can from the front of `bytes`. If it leaves `copies`, the link makes them after
  // the event, clears the list and calls again, even if no bytes are left.
  void Receive(Link& link, wire::Bytes& bytes, std::vector<wire::Copy>& copies);
  void Lost(Link& link, const std::string& reason);
  void DialFailed(int line, const std::string& reason) {
    if (WantsLine(line)) handler_.OnDialFailed(line, reason);
  }
  void NobodyListens(int line);
  // Whether dialing it should go on.
  bool WantsLine(int line) const { return !outcome_ && lines_.contains(line); }
  // Something other than a late start seems to keep processes apart. It is told once, and is added
  // to the error if they never meet.
  void NoteObstacle(const std::string& obstacle);
  // It is still in the job before, whose last save may take any time.
  void NoteBusyPserver() { last_busy_pserver_ = now(); }
  Duration last_busy_pserver() const { return last_busy_pserver_; }
  // Both are called within an event. The second is to dial a line again.
  using Dialing =
      std::function<void(int line, int pserver, const std::string& endpoint, bool is_patient)>;
  void set_dialing(Dialing dial, std::function<void(int line)> redial) {
    dial_ = std::move(dial);
    resumer_.set_redial(std::move(redial));
  }

  // For the handler.
  const JobOptions& options() const { return options_; }
  Reporter& reporter() const { return reporter_; }
  Duration now() const { return now_; }
  // How often this process wants to hear from each peer.
  std::chrono::milliseconds ping_period() const;
  // How often a process that waits says so in its log.
  Duration report_period() const;
  // Empty, or "; " and the last obstacle.
  const std::string& obstacle() const { return obstacle_; }

  // Returns the line's number. A line leads to one connection, and ends with that. A patient dial
  // goes on until the pserver is up.
  int Dial(int pserver, const std::string& endpoint, bool is_patient = true);
  // For a connection that serves a task on the side. Its peer may go away without ending the job.
  // The caller uses the first, and the pserver the other.
  void OpenErrand(Connection& connection) const;
  static void MakeErrand(Connection& connection, int64_t ping_milliseconds);
  // Drops the line's connection, or gives up dialing it.
  void HangUp(int line);
  // Whether a connection that was dropped still has its link, which may be in a payload.
  bool has_ending_links() const;
  // Introduces this process to a pserver that it has dialed.
  void SendHello(Connection& pserver, wire::Hello hello) const;
  // Sends a last message, and waits a while for the peer to close the link.
  void Close(Connection& connection, const wire::Control& last_message);
  // Closes the link without a word.
  void Drop(Connection& connection);
  // The peer is at fault. A member ends the job, and anyone else is refused.
  void Reject(Connection& connection, const absl::Status& fault);
  // Says goodbye to every peer.
  void Succeed();
  // Succeeds too, but no peer takes that for the end of the job.
  void Withdraw();
  // Ends the job, and tells every peer why.
  void Fail(const absl::Status& failure);

  // Present once this process's part in the job is over.
  const std::optional<absl::Status>& outcome() const { return outcome_; }
  // It has an outcome, and its peers have had their chance to hear of it.
  bool is_over() const { return outcome_.has_value() && connections_.empty(); }

 private:
  void Tick(Connection& connection, Duration elapsed);
  absl::Status OnHeader(Connection& connection);
  absl::Status OnStart(Connection& connection);
  absl::Status OnFrame(Connection& connection);
  absl::Status OnControl(Connection& connection, const Envelope& envelope);
  absl::Status OnAnswerToResume(Connection& fresh, const wire::Control& message);
  void OnAbort(Connection& connection, const wire::Abort& abort);
  void Refuse(Connection& connection, const absl::Status& fault);
  void SendAbort(Connection& connection);
  void GiveUpOn(Connection& connection, const std::string& why);
  void Retire(Connection& connection, Connection::State state);

  const JobOptions options_;
  Handler& handler_;
  Reporter& reporter_;
  const int64_t process_token_;
  Dialing dial_;
  std::map<int, int> lines_;  // To the pservers' indexes.
  int last_line_ = 0;
  // In a fixed order, so that a simulation replays.
  std::vector<std::unique_ptr<Connection>> connections_;
  std::vector<Connection*> unflushed_;
  bool may_have_garbage_ = false;
  Resumer resumer_;
  Duration now_{};
  Duration last_tick_{};
  std::string obstacle_;
  Duration last_busy_pserver_{};
  std::optional<absl::Status> outcome_;
  bool has_withdrawn_ = false;
};

}  // namespace blockmap::connection
