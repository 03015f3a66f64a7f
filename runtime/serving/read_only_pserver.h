// A pserver of `blockmap serve`. It lets callers in, and gives each a thread that answers it.
#pragma once

#include <atomic>
#include <list>
#include <thread>

#include "absl/functional/function_ref.h"
#include "runtime/serving/channel.h"
#include "runtime/serving/served_steps.h"
#include "runtime/serving/step_holds.h"
#include "runtime/transport/tcp_listener.h"

namespace blockmap::serving {

class ReadOnlyPserver {
 public:
  static constexpr size_t kMaxConnections = 4096;

  // Of the options it takes the credentials and the failure timeout. `map` must outlive the result.
  static absl::StatusOr<std::unique_ptr<ReadOnlyPserver>> Start(
      const JobOptions& options, const std::filesystem::path& checkpoints, const BlockMap& map,
      int index, const std::string& listen);
  // It hangs up on all callers.
  ~ReadOnlyPserver();

  // Any thread may call these.
  void FillStatus(wire::Status& status) const;
  void WithHolds(absl::FunctionRef<void(StepHolds&)> use);

 private:
  struct Caller {
    Caller(std::unique_ptr<transport::Stream> stream, std::chrono::milliseconds timeout, int64_t id)
        : channel(std::move(stream), timeout), id(id) {}

    Channel channel;
    const int64_t id;
    std::thread thread;
  };

  ReadOnlyPserver(const std::filesystem::path& checkpoints, const BlockMap& map, int index,
                  transport::Access access);

  void Admit(std::unique_ptr<transport::Stream> stream, std::chrono::milliseconds timeout);
  absl::Status AnswerNext(Caller& caller);
  absl::Status Answer(const Caller& caller, const wire::ServingRequest& request,
                      std::span<const int64_t> ids, wire::ServingReply& reply,
                      std::vector<std::byte>& rows);

  const BlockMap& map_;
  const int index_;
  ServedSteps steps_;
  std::mutex holds_mutex_;
  StepHolds holds_;
  std::atomic<int64_t> bytes_in_ = 0;
  std::atomic<int64_t> bytes_out_ = 0;
  transport::Reception reception_;
  transport::EventLoop loop_{1};
  // These two belong to the loop's thread.
  std::list<Caller> callers_;
  int64_t callers_so_far_ = 0;
  std::thread loop_thread_;
};

}  // namespace blockmap::serving
