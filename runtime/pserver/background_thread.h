#pragma once

#include <future>
#include <utility>

#include "runtime/job/background.h"
#include "runtime/transport/network.h"

namespace blockmap::pserver {

class BackgroundThread final : public BackgroundExecutor {
 public:
  // Jobs wait for this call. Both must live until Finish.
  void PostTo(transport::Network& network, const connection::Node& node) {
    network_ = &network;
    node_ = &node;
    is_ready_.set_value();
  }

  void Run(std::function<void()> job) override {
    last_ = std::async(std::launch::async,
                       [job = std::move(job), earlier = std::move(last_)]() mutable {
                         earlier.get();
                         job();
                       });
  }
  void Post(std::function<void()> event) override {
    network_->Call([&] {
      if (!node_->outcome()) event();
    });
  }

  // Once the node has an outcome, and so starts no more.
  void Finish() { last_.get(); }

 private:
  transport::Network* network_ = nullptr;
  const connection::Node* node_ = nullptr;
  std::promise<void> is_ready_;
  std::future<void> last_ = is_ready_.get_future();
};

}  // namespace blockmap::pserver
