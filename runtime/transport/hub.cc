#include "runtime/transport/hub.h"

namespace blockmap::transport {

void Hub::FairLock::lock() {
  const std::lock_guard in_line(gate);
  inner.lock();
}

Hub::Hub(protocol::Machine& machine, std::function<void()> wake_worker)
    : wake_worker_(std::move(wake_worker)), machine_(&machine) {}

void Hub::Call(absl::FunctionRef<void()> event) { Run(event, false); }

bool Hub::CallAndWork(absl::FunctionRef<void()> event) { return Run(event, true); }

bool Hub::Run(absl::FunctionRef<void()> event, bool is_worker) {
  std::unique_lock lock(lock_);
  const bool had_work = machine_ != nullptr && machine_->HasWork();
  if (machine_ != nullptr) machine_->Advance(std::chrono::steady_clock::now() - start_);
  event();
  if (machine_ == nullptr) return false;
  Settle();
  if (is_worker && machine_->HasWork()) {
    machine_->Work();
    Settle();
  }
  const bool has_work = machine_->HasWork();
  if (has_work && !had_work && !is_worker) wake_worker_();
  const bool ends_wait = condition_ != nullptr && (*condition_)();
  lock.unlock();
  if (ends_wait) condition_holds_.notify_one();
  return has_work;
}

void Hub::Settle() {
  for (machine_->Flush(); !lost_.empty(); machine_->Flush()) {
    for (const auto& [link, reason] : std::exchange(lost_, {})) machine_->Lost(*link, reason);
  }
}

void Hub::WaitUntil(absl::FunctionRef<bool()> condition) {
  std::unique_lock lock(lock_);
  condition_ = &condition;
  condition_holds_.wait(lock, condition);
  condition_ = nullptr;
}

bool Hub::WaitFor(std::chrono::milliseconds most, absl::FunctionRef<bool()> condition) {
  std::unique_lock lock(lock_);
  condition_ = &condition;
  const bool holds = condition_holds_.wait_for(lock, most, condition);
  condition_ = nullptr;
  return holds;
}

void Hub::Open(HubLink& link, std::optional<int> dialed) {
  link.self_ = link.shared_from_this();
  machine_->Opened(link, dialed);
}

void Hub::Lose(HubLink& link, std::string reason) {
  if (link.is_open()) lost_.emplace_back(std::move(link.self_), std::move(reason));
}

}  // namespace blockmap::transport
