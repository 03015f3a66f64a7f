// The supervisor's end of the connection to an agent.
#pragma once

#include <chrono>
#include <deque>
#include <functional>
#include <optional>
#include <string>

#include "launcher/process/process.h"
#include "launcher/remote/channel.h"
#include "proto/launch.pb.h"

namespace blockmap::launcher {

// What its processes write is appended to their logs here.
class RemoteHost final : public Host {
 public:
  // `explain_loss` may say why the connection has closed. It lives as long as the channel.
  RemoteHost(Channel channel, std::function<std::string()> explain_loss);

  // Takes in what has come.
  void ReceiveReports();
  // Present once the agent has greeted.
  const std::optional<int>& rank() const { return rank_; }
  // Empty while the connection holds.
  const std::string& loss() const { return loss_; }
  void Wait(std::chrono::milliseconds most) const { channel_->Wait(most); }

  // Sends a request without waiting for its answer.
  void Send(const proto::Request& request);
  // Waits for the answers to all that it was told. Returns the first failure, or the last answer.
  absl::StatusOr<proto::Report::Done> AwaitAnswers();

  absl::StatusOr<std::unique_ptr<Process>> Start(const Command& command) override;

  // The agent cleans up and exits with that status, and the connection is then lost.
  void Dismiss(int exit_status);

 private:
  class RemoteProcess;
  struct Followed {
    std::filesystem::path log;
    ProcessState state;
    std::string event_bytes;  // Not yet taken.
  };

  void Take(proto::Report& report);
  void Lose(const std::string& why);

  std::function<std::string()> explain_loss_;
  std::optional<Channel> channel_;  // Until it is lost.
  std::string loss_;
  std::optional<int> rank_;
  std::deque<Followed> processes_;  // By the number that requests give them.
  int unanswered_ = 0;
  absl::StatusOr<proto::Report::Done> answer_ = proto::Report::Done();
};

}  // namespace blockmap::launcher
