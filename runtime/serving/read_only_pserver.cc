#include "runtime/serving/read_only_pserver.h"

#include "base/status.h"
#include "plan/map_json.h"
#include "runtime/job/background.h"
#include "runtime/memory/usage.h"
#include "runtime/wire/message.h"

namespace blockmap::serving {

ReadOnlyPserver::ReadOnlyPserver(const std::filesystem::path& checkpoints, const BlockMap& map,
                                 int index, transport::Access access)
    : map_(map),
      index_(index),
      steps_(checkpoints, map, index),
      reception_{.access = std::move(access), .service = transport::Service::kServe} {}

absl::StatusOr<std::unique_ptr<ReadOnlyPserver>> ReadOnlyPserver::Start(
    const JobOptions& options, const std::filesystem::path& checkpoints, const BlockMap& map,
    int index, const std::string& listen) {
  RETURN_IF_ERROR(transport::CheckIsGuarded(options, listen));
  ASSIGN_OR_RETURN(transport::Access access,
                   transport::Access::Of(options, transport::Access::Role::kReadOnlyPserver));
  ASSIGN_OR_RETURN(std::vector<FileDescriptor> listeners, transport::ListenOnTcp(listen));
  std::unique_ptr<ReadOnlyPserver> made(
      new ReadOnlyPserver(checkpoints, map, index, std::move(access)));
  ReadOnlyPserver& self = *made;
  self.reception_.on_accepted =
      [&self, timeout = options.failure_timeout](std::unique_ptr<transport::Stream> stream) {
        self.Admit(std::move(stream), timeout);
      };
  for (FileDescriptor& listener : listeners) {
    transport::AcceptCallers(self.loop_, std::move(listener), [&self](FileDescriptor socket) {
      transport::ReceiveCaller(self.loop_, std::move(socket), self.reception_);
    });
  }
  self.loop_thread_ = std::thread([&self] { self.loop_.run(); });
  return made;
}

ReadOnlyPserver::~ReadOnlyPserver() {
  loop_.stop();
  if (loop_thread_.joinable()) loop_thread_.join();
  for (const Caller& caller : callers_) caller.channel.stream().HangUp();
  for (Caller& caller : callers_) caller.thread.join();
}

void ReadOnlyPserver::Admit(std::unique_ptr<transport::Stream> stream,
                            std::chrono::milliseconds timeout) {
  if (callers_.size() >= kMaxConnections) return;
  const auto caller =
      callers_.emplace(callers_.end(), std::move(stream), timeout, ++callers_so_far_);
  const auto answer_all = [this, caller] {
    while (Catching([&] { return AnswerNext(*caller); }).ok()) {
    }
    WithHolds([&](StepHolds& holds) { holds.Release(caller->id); });
    asio::post(loop_, [this, caller] {
      caller->thread.join();
      callers_.erase(caller);
    });
  };
  try {
    caller->thread = std::thread(answer_all);
  } catch (const std::system_error&) {
    callers_.erase(caller);  // The system has no thread left, and the reader will call again.
  }
}

void ReadOnlyPserver::WithHolds(absl::FunctionRef<void(StepHolds&)> use) {
  const std::lock_guard lock(holds_mutex_);
  use(holds_);
}

absl::Status ReadOnlyPserver::AnswerNext(Caller& caller) {
  wire::ServingRequest request;
  ASSIGN_OR_RETURN(const int64_t bytes,
                   caller.channel.Receive(request, wire::kMaxMemberMessageBytes, std::nullopt));
  if (bytes % sizeof(int64_t) != 0) return BadInput("its payload is not ids");
  std::vector<int64_t> ids(bytes / sizeof(int64_t));
  RETURN_IF_ERROR(caller.channel.ReadPayload(std::as_writable_bytes(std::span(ids))));
  if (request.has_release()) {
    WithHolds([&](StepHolds& holds) { holds.Release(caller.id); });
    return absl::OkStatus();
  }
  wire::ServingReply reply;
  std::vector<std::byte> rows;
  const absl::Status result = Catching([&] { return Answer(caller, request, ids, reply, rows); });
  wire::Encode(result, *reply.mutable_result());
  if (!result.ok()) rows.clear();
  bytes_in_ += bytes;
  bytes_out_ += std::ssize(rows);
  return caller.channel.Send(reply, rows);
}

absl::Status ReadOnlyPserver::Answer(const Caller& caller, const wire::ServingRequest& request,
                                     std::span<const int64_t> ids, wire::ServingReply& reply,
                                     std::vector<std::byte>& rows) {
  if ((request.has_stage() || request.has_keep()) &&
      caller.channel.stream().is_peer_of_another_role()) {
    return absl::PermissionDeniedError("a reader cannot choose what is served");
  }
  absl::StatusOr<checkpoint::StepId> held;
  switch (request.body_case()) {
    case wire::ServingRequest::kLookup:
      return steps_.LookUp(request.lookup(), ids, rows);
    case wire::ServingRequest::kHold:
      WithHolds([&](StepHolds& holds) { held = holds.Hold(caller.id, request.hold().text()); });
      RETURN_IF_ERROR(held.status());
      reply.set_step(held->id);
      reply.set_step_number(held->step);
      reply.set_fingerprint(map_.fingerprint);
      return absl::OkStatus();
    case wire::ServingRequest::kDescribe:
      reply.set_map(BlockMapJson(map_));
      reply.set_pserver(index_);
      return absl::OkStatus();
    case wire::ServingRequest::kAskStatus:
      FillStatus(*reply.mutable_status());
      return absl::OkStatus();
    case wire::ServingRequest::kStage:
      return steps_.Stage(request.stage());
    case wire::ServingRequest::kKeep:
      steps_.Keep(request.keep());
      return absl::OkStatus();
    default:
      return BadInput("it does not know this request");
  }
}

void ReadOnlyPserver::FillStatus(wire::Status& status) const {
  steps_.FillStatus(status);
  status.set_resident_bytes(ResidentBytes());
  status.set_bytes_in(bytes_in_);
  status.set_bytes_out(bytes_out_);
}

}  // namespace blockmap::serving
