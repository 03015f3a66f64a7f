#include "runtime/client/requests.h"

#include <algorithm>

namespace blockmap::client {

Requests::Requests(const connection::Node& node, int pservers)
    : node_(node), owes_done_(pservers, true), owed_dones_(pservers) {}

void Requests::Reset(int pservers) {
  open_requests_ = owed_dones_ = 0;
  first_id_ += requests_.size();
  requests_.clear();
  owes_done_.assign(pservers, false);
}

wire::RequestId Requests::Add(const Request& request) {
  if (!is_waiting()) RestartWait();
  if (open_requests_++ == 0) {
    first_id_ += requests_.size();
    requests_.clear();
  }
  requests_.push_back(request);
  return first_id_ + requests_.size() - 1;
}

Requests::Request* Requests::Find(int pserver, wire::RequestId id, Answer answer) {
  const wire::RequestId index = id - first_id_;
  if (index >= requests_.size()) return nullptr;
  Request& request = requests_[index];
  return request.is_open && request.pserver == pserver && request.answer == answer ? &request
                                                                                   : nullptr;
}

bool Requests::Complete(int pserver, wire::RequestId id, Answer answer) {
  Request* const request = Find(pserver, id, answer);
  if (request == nullptr) return false;
  request->is_open = false;
  --open_requests_;
  return true;
}

bool Requests::Awaits(Answer answer) const {
  return std::ranges::any_of(
      requests_, [&](const Request& each) { return each.is_open && each.answer == answer; });
}

void Requests::AwaitDone(int pserver) {
  if (!is_waiting()) RestartWait();
  owes_done_[pserver] = true;
  ++owed_dones_;
}

void Requests::CompleteDone(int pserver) {
  owes_done_[pserver] = false;
  --owed_dones_;
}

std::vector<bool> Requests::Debtors() const {
  std::vector<bool> debtors = owes_done_;
  for (const Request& request : requests_) {
    if (request.is_open) debtors[request.pserver] = true;
  }
  return debtors;
}

}  // namespace blockmap::client
