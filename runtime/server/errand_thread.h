#pragma once

#include <future>
#include <utility>

#include "runtime/server/errands.h"
#include "runtime/transport/network.h"

namespace blockmap::server {

class ErrandThread final : public Errands {
 public:
  // Before the first errand. The network must live until Finish.
  void ReportTo(transport::Network& network) { network_ = &network; }

  void Run(std::function<void()> errand) override {
    last_ = std::async(std::launch::async,
                       [errand = std::move(errand), earlier = std::move(last_)]() mutable {
                         if (earlier.valid()) earlier.get();
                         errand();
                       });
  }
  void Report(std::function<void()> event) override { network_->Call(event); }

  // Once the machine has an outcome, and so starts no more.
  void Finish() {
    if (last_.valid()) last_.get();
  }

 private:
  transport::Network* network_ = nullptr;
  std::future<void> last_;
};

}  // namespace blockmap::server
