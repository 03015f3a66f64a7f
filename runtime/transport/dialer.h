// Calls pservers until they answer, and gives the node a link to each.
#pragma once

#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "runtime/transport/link_table.h"
#include "runtime/transport/tcp_caller.h"

namespace blockmap::transport {

class Dialer {
 public:
  struct Settings {
    Access access;
    Service service = Service::kJob;
    int memory = -1;  // To share with a pserver of this host, if not -1.
    // A trainer that is short of files fails before it trains. A pserver's files may be held by
    // strangers, so it only warns.
    bool fails_without_files = true;
    int job = 0;  // As in Call.
  };

  // The references must outlive it.
  Dialer(Settings settings, Dispatcher& dispatcher, Threads& threads, LinkTable& links)
      : settings_(std::move(settings)), dispatcher_(dispatcher), threads_(threads), links_(links) {}

  // These three are for use within an event. A patient dial goes on until the pserver is up.
  void Dial(int line, int pserver, const std::string& endpoint, bool is_patient);
  // Over TCP, and until it succeeds or the node no longer wants it. It needs no name server, which
  // the same outage may have cut off.
  void Redial(int line);
  // Those that have turned a call away for want of a plan, in the order in which they first did.
  const std::vector<int>& planless() const { return planless_; }

 private:
  struct Dialing {
    int line = 0;
    int pserver = 0;
    std::string endpoint;
    bool is_patient = true;
    bool is_redial = false;
    int attempts = 0;
    int obstructed_attempts = 0;  // In a row.
  };

  void Try(Dialing dialing);
  void OnResult(const Dialing& dialing, CallResult result);
  void OpenLocally(const Dialing& dialing, FileDescriptor socket);
  void OnFailure(Dialing dialing, const CallResult& result);
  // Returns false if the process has failed for want of them.
  bool CheckFiles(const Dialing& dialing, int64_t count);

  const Settings settings_;
  Dispatcher& dispatcher_;
  Threads& threads_;
  LinkTable& links_;
  // Guarded by the dispatcher's lock.
  absl::flat_hash_map<int, std::string> addresses_;  // By line: where it was found.
  std::vector<int> planless_;
};

}  // namespace blockmap::transport
