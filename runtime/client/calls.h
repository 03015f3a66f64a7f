// A trainer's calls to the pservers, and what each has answered, on the way into an epoch.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "runtime/connection/node.h"

namespace blockmap::client {

using connection::Connection;
using connection::Duration;
using connection::Envelope;

struct Call {
  std::string endpoint;
  Duration since{};
  bool is_suspect = false;  // It was silent when the last epoch ended.
  bool is_port_closed = false;
  int line = 0;  // 0 until it is dialed again.
  // The rest lasts as long as the connection.
  Connection* connection = nullptr;
  std::optional<wire::Standing> standing;
  std::optional<wire::Welcome> welcome;
  bool has_proposal = false;
  bool has_sent_done = false;
};

// By the pservers' indexes.
class Calls {
 public:
  // `node` must outlive it.
  explicit Calls(connection::Node& node) : node_(node) {}

  int size() const { return static_cast<int>(calls_.size()); }
  Call& operator[](int pserver) { return calls_[pserver]; }
  const Call& operator[](int pserver) const { return calls_[pserver]; }
  std::vector<Call>& all() { return calls_; }
  const std::vector<Call>& all() const { return calls_; }
  std::optional<int> FindLine(int line) const;

  // Calls that pserver there, unless it does so already.
  void Aim(int pserver, const std::string& endpoint);
  void Redial(int pserver);
  // Those whose connections were lost. Doing so at once could keep a core busy.
  void RedialLost();
  void HangUp(int pserver);
  void OnGone(const Connection& connection);

 private:
  connection::Node& node_;
  std::vector<Call> calls_;
};

}  // namespace blockmap::client
