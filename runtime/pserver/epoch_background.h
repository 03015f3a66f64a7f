#pragma once

#include <functional>
#include <utility>

#include "runtime/job/background.h"

namespace blockmap::pserver {

// Background work of one epoch. What it reports after that has ended is dropped.
class EpochBackground final : public BackgroundExecutor {
 public:
  // `inner` must outlive it, and it must outlive its jobs and what they post.
  explicit EpochBackground(BackgroundExecutor& inner) : inner_(inner) {}

  void End() { has_ended_ = true; }

  void Run(std::function<void()> job) override { inner_.Run(std::move(job)); }
  void Post(std::function<void()> event) override {
    inner_.Post([this, event = std::move(event)] {
      if (!has_ended_) event();
    });
  }

 private:
  BackgroundExecutor& inner_;
  bool has_ended_ = false;
};

}  // namespace blockmap::pserver
