#include "launcher/remote/node.h"

namespace blockmap::launcher {

const Node* FirstPserversNode(const Cluster& cluster) {
  const Node* first = nullptr;
  for (const Node& node : cluster) {
    if (node.share.pservers.empty()) continue;
    if (!node.is_lost()) return &node;
    if (first == nullptr) first = &node;
  }
  return first;
}

void DismissAgents(const Cluster& cluster, int exit_status) {
  using Clock = std::chrono::steady_clock;
  for (const Node& node : cluster) {
    if (node.remote != nullptr) node.remote->Dismiss(exit_status);
  }
  const Clock::time_point deadline = Clock::now() + std::chrono::seconds(5);
  for (const Node& node : cluster) {
    if (node.remote == nullptr) continue;
    for (node.remote->ReceiveReports(); node.remote->loss().empty() && Clock::now() < deadline;
         node.remote->ReceiveReports()) {
      node.remote->Wait(std::chrono::milliseconds(100));
    }
  }
}

}  // namespace blockmap::launcher
