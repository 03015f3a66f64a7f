#include "runtime/serving/pserver_link.h"

#include "base/status.h"
#include "base/text.h"
#include "runtime/wire/message.h"

namespace blockmap::serving {

absl::Status PserverLink::Naming(const absl::Status& status) const {
  return InContext("the pserver at " + QuoteIfOdd(endpoint_), status);
}

absl::Status PserverLink::HangUpUnlessOk(const absl::Status& status) {
  if (!status.ok()) HangUp();
  return Naming(status);
}

absl::Status PserverLink::Send(const wire::ServingRequest& request, wire::Bytes payload) {
  if (!is_connected()) {
    absl::StatusOr<std::unique_ptr<Channel>> dialed = Channel::Dial(endpoint_, access_, timeout_);
    RETURN_IF_ERROR(HangUpUnlessOk(dialed.status()));
    channel_ = *std::move(dialed);
  }
  return HangUpUnlessOk(channel_->Send(request, payload));
}

absl::StatusOr<wire::ServingReply> PserverLink::Receive(std::span<std::byte> payload,
                                                        bool is_patient) {
  wire::ServingReply reply;
  const absl::StatusOr<int64_t> bytes =
      channel_->Receive(reply, wire::kMaxPlanBytes, is_patient ? Channel::Timeout() : timeout_);
  RETURN_IF_ERROR(HangUpUnlessOk(bytes.status()));
  const absl::Status result = wire::Decode(reply.result());
  if (*bytes != (result.ok() ? std::ssize(payload) : 0)) {
    return HangUpUnlessOk(
        BadInput("its rows have another size than its block map says; connect again"));
  }
  RETURN_IF_ERROR(Naming(result));
  RETURN_IF_ERROR(HangUpUnlessOk(channel_->ReadPayload(payload)));
  return reply;
}

absl::StatusOr<wire::ServingReply> PserverLink::Ask(const wire::ServingRequest& request,
                                                    bool is_patient) {
  RETURN_IF_ERROR(Send(request));
  return Receive({}, is_patient);
}

}  // namespace blockmap::serving
