#include "runtime/client/calls.h"

#include <algorithm>
#include <utility>

namespace blockmap::client {
namespace {

void ForgetConnection(Call& call) {
  call = {std::move(call.endpoint), call.since, call.is_suspect, call.is_port_closed};
}

}  // namespace

std::optional<int> Calls::FindLine(int line) const {
  const auto found = std::ranges::find(calls_, line, &Call::line);
  return found == calls_.end() ? std::nullopt : std::optional<int>(found - calls_.begin());
}

void Calls::Aim(int pserver, const std::string& endpoint) {
  if (pserver >= size()) calls_.resize(pserver + 1);
  if (calls_[pserver].endpoint == endpoint) return;
  HangUp(pserver);
  calls_[pserver] = {endpoint, node_.now()};
  Redial(pserver);
}

void Calls::Redial(int pserver) {
  HangUp(pserver);
  calls_[pserver].line = node_.Dial(pserver, calls_[pserver].endpoint);
}

void Calls::RedialLost() {
  for (int pserver = 0; pserver < size(); ++pserver) {
    if (calls_[pserver].line == 0 && !calls_[pserver].endpoint.empty()) Redial(pserver);
  }
}

void Calls::HangUp(int pserver) {
  node_.HangUp(calls_[pserver].line);
  ForgetConnection(calls_[pserver]);
}

void Calls::OnGone(const Connection& connection) {
  Call& call = calls_[connection.peer()->index];
  if (call.line == connection.line()) ForgetConnection(call);
}

}  // namespace blockmap::client
