#include "runtime/pserver/resize_client.h"

#include <memory>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "plan/map_json.h"
#include "runtime/connection/epochs.h"
#include "runtime/transport/network.h"
#include "runtime/wire/text.h"

namespace blockmap {
namespace {

// Sends one message, and takes one answer.
class Errand final : private connection::Handler {
 public:
  Errand(const JobOptions& options, wire::Control question, std::string attachment)
      : node_(options, *this, reporter_),
        question_(std::move(question)),
        attachment_(std::move(attachment)) {}

  // The answer is empty if the pserver has hung up instead.
  absl::Status Run(const std::string& endpoint) {
    ASSIGN_OR_RETURN(std::unique_ptr<transport::Network> network,
                     transport::Network::Start(node_, {}));
    network->Dial(0, endpoint, /*is_patient=*/false);
    network->WaitUntil([&] { return node_.outcome().has_value(); });
    network.reset();
    return *node_.outcome();
  }
  const wire::Control& answer() const { return answer_; }
  wire::Bytes attached() const { return wire::BytesOf(attached_); }

 private:
  void OnOpened(connection::Connection& pserver) override {
    is_open_ = true;
    node_.OpenErrand(pserver);
    pserver.Send(question_, 0, {wire::BytesOf(attachment_)});
  }
  void OnDialFailed(int /*line*/, const std::string& reason) override {
    node_.Fail(absl::UnavailableError(absl::StrCat("no answer: ", reason)));
  }
  void OnGone(connection::Connection& /*pserver*/) override { node_.Succeed(); }
  absl::StatusOr<int64_t> AdmitAttachment(connection::Connection& /*pserver*/,
                                          const connection::Envelope& /*envelope*/) override {
    return wire::kMaxPlanBytes;
  }
  absl::Status OnControl(connection::Connection& pserver,
                         const connection::Envelope& envelope) override {
    answer_ = envelope.message;
    attached_ = envelope.attachment;
    node_.Drop(pserver);
    return absl::OkStatus();
  }
  void OnTick() override {
    if (!is_open_ && node_.now() >= node_.options().failure_timeout)
      OnDialFailed(0, "it is silent");
  }

  SilentReporter reporter_;
  connection::Node node_;
  const wire::Control question_;
  const std::string attachment_;
  bool is_open_ = false;
  wire::Control answer_;
  wire::SharedBuffer attached_;
};

}  // namespace

absl::StatusOr<JobDescription> DescribeJob(const std::string& endpoint, const JobOptions& job,
                                           DescriptionExtras extras) {
  wire::Control question;
  question.mutable_describe()->set_wants_source(extras.source);
  question.mutable_describe()->set_wants_profile(extras.profile);
  Errand errand(job, std::move(question), "");
  RETURN_IF_ERROR(errand.Run(endpoint));
  if (!errand.answer().has_description()) return absl::UnavailableError("no answer: it hangs up");
  const wire::Description& given = errand.answer().description();
  JobDescription description = {given.is_in_force(), given.is_migrating(), given.has_epoch()};
  if (given.has_memory_bytes()) description.memory_bytes = given.memory_bytes();
  if (!given.is_in_force()) return description;
  wire::Layouts layouts;
  if (!layouts.ParseFromArray(errand.attached().data(),
                              static_cast<int>(errand.attached().size()))) {
    return wire::Unexpected(errand.answer());
  }
  ASSIGN_OR_RETURN(description.map, ParseBlockMap(layouts.current()));
  if (!connection::IsWellFormed(given.epoch(), description.map.trainers) ||
      given.epoch().endpoints_size() != std::ssize(description.map.pservers)) {
    return wire::Unexpected(errand.answer());
  }
  description.roster = connection::RosterOf(given.epoch());
  description.keeps_source = given.keeps_source();
  description.source = std::move(*layouts.mutable_source());
  description.profile = std::move(*layouts.mutable_profile());
  return description;
}

absl::Status AskForResize(const std::string& endpoint, const JobOptions& job, uint32_t epoch,
                          const BlockMap& map) {
  wire::Control question;
  question.mutable_resize()->set_epoch(epoch);
  wire::Layouts layouts;
  layouts.set_target(BlockMapJson(map));
  Errand errand(job, std::move(question), layouts.SerializeAsString());
  RETURN_IF_ERROR(errand.Run(endpoint));
  if (!errand.answer().has_refuse()) return absl::OkStatus();
  return absl::AbortedError(wire::Printable(errand.answer().refuse().text()));
}

}  // namespace blockmap
