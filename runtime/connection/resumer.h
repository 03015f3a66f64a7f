// Carries a connection over to a new link when its old one drops. Each side keeps what it has sent
// until the other acknowledges it, and on the new link both go on from the first byte that the
// other lacks. So no frame is lost or comes twice, and handlers notice only a delay.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "base/reporter.h"
#include "runtime/connection/connection.h"

namespace blockmap::connection {

// A new link comes with a `fresh` connection of its own, which is closed once the `known` one has
// taken the link over. A known connection is suspended while it has no link.
class Resumer {
 public:
  Resumer(const std::vector<std::unique_ptr<Connection>>& connections, Reporter& reporter)
      : connections_(connections), reporter_(reporter) {}

  void set_redial(std::function<void(int line)> redial) { redial_ = std::move(redial); }

  void Tick(Connection& connection);
  // Follows the loss of any connection's link.
  void OnLost(Connection& connection);
  void Forget(const Connection& connection);
  bool was_closed_for_silence(const Connection& known) const { return silent_.contains(&known); }

  // The caller's side. A line has one connection, and any later link resumes it.
  bool IsFirstLinkOf(int line) { return dialed_.insert(line).second; }
  // Returns false if there is nothing to resume.
  bool Ask(Connection& fresh);
  bool has_asked(const Connection& fresh) const { return asking_.contains(&fresh); }
  Connection* FindSuspended(int line) const;
  absl::Status OnResumed(Connection& known, Connection& fresh, const wire::Resumed& answer);

  // The pserver's side.
  absl::Status OnResume(Connection& fresh, const wire::Resume& request);
  // Whether it waits for the known connection's old link to end.
  bool is_queued(const Connection& fresh) const { return queued_.contains(&fresh); }

 private:
  Connection* FindCaller(int64_t incarnation) const;
  void Accept(Connection& known, Connection& fresh, int64_t position);
  void TakeOver(Connection& known, Connection& fresh, int64_t position);

  const std::vector<std::unique_ptr<Connection>>& connections_;
  Reporter& reporter_;
  std::function<void(int line)> redial_;
  absl::flat_hash_set<int> dialed_;
  absl::flat_hash_set<int> to_redial_;
  absl::flat_hash_set<const Connection*> silent_;
  absl::flat_hash_set<const Connection*> asking_;
  absl::flat_hash_set<const Connection*> started_over_;
  absl::flat_hash_map<const Connection*, wire::Resume> queued_;
};

}  // namespace blockmap::connection
