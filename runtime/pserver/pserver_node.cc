#include "runtime/pserver/pserver_node.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "plan/map_json.h"
#include "runtime/connection/epochs.h"
#include "runtime/pserver/admission.h"
#include "runtime/pserver/status_report.h"
#include "runtime/wire/text.h"

namespace blockmap::pserver {

PserverNode::PserverNode(const PserverSettings& settings, std::optional<Charter> charter,
                         std::unique_ptr<Share> share, PserverLog& log, Trace& trace,
                         Reporter& reporter)
    : node_(settings.job, *this, reporter),
      context_{settings, node_, std::move(charter)},
      membership_(context_, std::move(share), staging_, leftovers_, log, trace) {}

void PserverNode::Begin() {
  if (service() != nullptr) service()->Begin();
}

void PserverNode::FillStatus(wire::Status& status) const {
  status.set_text(wire::Shortened(membership_.StatusLine()));
  if (share() != nullptr) pserver::FillStatus(*share()->server, *share()->shard, status);
}

void PserverNode::OnOpened(Connection& connection) {
  if (!connection.is_dialed()) return;
  const int line = *connection.line();
  if (staging_.HasLine(line)) return staging_.OnOpened(connection);
  if (migrations_.HasLine(line)) return migrations_.OnOpened(connection);
  service()->OnOpened(connection);
}

void PserverNode::OnDialFailed(int line, const std::string& reason) {
  if (staging_.HasLine(line)) return staging_.OnDialFailed(reason);
  if (migrations_.HasLine(line)) return migrations_.OnDialFailed(line, reason);
  // In a job of no steps pserver 0 may be done before this one reaches it, so this is no failure
  // yet.
  node_.reporter().Info(absl::StrCat(
      "cannot reach ", wire::PserverName(service()->share().map, service()->epoch().coordinator()),
      ": ", reason));
}

bool PserverNode::CanLose(const Connection& connection) const {
  return membership_.can_regroup() || service()->CanLose(connection);
}

void PserverNode::OnLost(const Connection& connection, const std::string& why) {
  if (!membership_.can_regroup()) {
    node_.reporter().Warning(why + "; the job goes on without it");
  } else {
    connection::ReportEnd(connection, why, node_.reporter());
  }
}

void PserverNode::OnGone(Connection& connection) {
  if (staging_.Has(connection)) return staging_.OnGone(connection);
  if (connection.is_errand) {
    if (connection.is_dialed()) migrations_.OnGone(connection);
  } else if (connection.peer() &&
             (!connection.is_dialed() ||
              (service() != nullptr && service()->HasLine(*connection.line())))) {
    membership_.OnGone(connection);
  }
}

absl::StatusOr<int64_t> PserverNode::AdmitAttachment(Connection& connection,
                                                     const Envelope& envelope) {
  const wire::Control& message = envelope.message;
  if (connection.is_errand) {
    const bool has_one = connection.is_dialed() ? message.has_fetched()
                                                : message.has_stage() || message.has_resize();
    return has_one ? 2 * wire::kMaxPlanBytes - 1 : 0;
  }
  if (service() == nullptr || connection.state() != Connection::State::kMember) return 0;
  return service()->AdmitAttachment(connection, message);
}

absl::StatusOr<wire::Destination> PserverNode::PlaceData(Connection& connection,
                                                         const wire::Header& header) {
  if (service() == nullptr) return wire::Unexpected(header);
  return service()->PlaceData(connection, header);
}

absl::Status PserverNode::OnData(Connection& connection, const wire::Header& header) {
  return service()->server().frames().OnData(connection.peer()->index, header);
}

absl::Status PserverNode::OnControl(Connection& connection, const Envelope& envelope) {
  const wire::Control& message = envelope.message;
  if (connection.state() == Connection::State::kStranger) {
    return OnStrangerMessage(connection, message);
  }
  if (connection.is_errand) return OnErrand(connection, envelope);
  if (const std::optional<absl::Status> status = membership_.OnControl(connection, message)) {
    return *status;
  }
  if (message.has_expect_epoch() && connection.peer()->role == ProcessId::Role::kTrainer &&
      connection.state() == Connection::State::kMember) {
    migrations_.OnTrainerExpects(connection.peer()->index);
    return absl::OkStatus();
  }
  return service()->OnControl(connection, envelope);
}

absl::Status PserverNode::OnStrangerMessage(Connection& connection, const wire::Control& message) {
  if (message.has_hello()) return OnHello(connection, message.hello());
  if (message.has_errand()) {
    connection::Node::MakeErrand(connection, message.errand().ping_milliseconds());
    return absl::OkStatus();
  }
  if (!message.has_ask_status()) return wire::Unexpected(message);
  const wire::Message answer;
  FillStatus(*answer->mutable_status());
  node_.Close(connection, *answer);
  return absl::OkStatus();
}

absl::Status PserverNode::OnHello(Connection& connection, const wire::Hello& hello) {
  if (!hello.sender().is_pserver()) {
    RETURN_IF_ERROR(membership_.OnTrainerHello(connection, hello));
  } else {
    if (context_.charter) RETURN_IF_ERROR(CheckHello(context_, hello));
    // One of the two has yet to hear of the other's epoch.
    if (service() == nullptr ||
        service()->epoch().number() != std::max(hello.epoch(), wire::kFirstEpoch)) {
      node_.Drop(connection);
      return absl::OkStatus();
    }
    RETURN_IF_ERROR(service()->OnPserverHello(connection, hello));
  }
  connection.set_incarnation(hello.incarnation());
  connection.heartbeat().PingEvery(hello.ping_milliseconds());
  return absl::OkStatus();
}

absl::Status PserverNode::OnErrand(Connection& connection, const Envelope& envelope) {
  const wire::Control& message = envelope.message;
  if (staging_.Has(connection)) return staging_.OnControl(connection, envelope);
  if (connection.is_dialed()) {
    migrations_.OnControl(connection, message);
    return absl::OkStatus();
  }
  if ((message.has_fetch() || message.has_describe()) &&
      std::exchange(connection.is_owed_answer, true)) {
    return wire::Unexpected(message);
  }
  if (message.has_stage()) return OnStage(connection, envelope);
  if (message.has_resize()) return migrations_.OnResize(connection, envelope);
  if (message.has_fetch() && share() != nullptr) {
    return share()->server->source().Take(connection, message);
  }
  if (message.has_describe()) Describe(connection, message.describe());
  return message.has_describe() || message.has_bye() ? absl::OkStatus() : wire::Unexpected(message);
}

absl::Status PserverNode::OnStage(Connection& connection, const Envelope& envelope) {
  const wire::Stage& stage = envelope.message.stage();
  const wire::Epoch& epoch = stage.epoch();
  if (envelope.attachment == nullptr ||
      !connection::IsWellFormed(epoch, epoch.trainer_steps_size())) {
    return wire::Unexpected(envelope.message);
  }
  const int index = context_.settings.index;
  const bool is_member = index < epoch.is_present_size() && epoch.is_present(index);
  const uint32_t own = service() != nullptr ? service()->epoch().number() : 0;
  if (is_member) {
    if (own != epoch.number() || !service()->has_started() || service()->server().is_suspended()) {
      return BadInput("it is not in the coordinator's epoch");
    }
    return staging_.OnStage(connection, envelope, &service()->server());
  }
  if (share() != nullptr || service() != nullptr) {
    if (context_.charter->first_layout != stage.first_layout() || stage.pserver() != index ||
        epoch.number() <= std::max(own, membership_.started().number())) {
      return BadInput("it serves a job already");
    }
    membership_.Resign();
  } else if (staging_.filled() != nullptr && epoch.number() < staging_.epoch()) {
    return BadInput("it is joining a later epoch");
  }
  return staging_.OnStage(connection, envelope, nullptr);
}

void PserverNode::Describe(const Connection& asker, const wire::AskDescription& wanted) {
  wire::Control answer;
  wire::Description& description = *answer.mutable_description();
  const bool is_in_force = membership_.is_in_force() && share()->server->is_serving() &&
                           share()->server->trainers().all_have_joined();
  description.set_is_in_force(is_in_force);
  description.set_is_migrating(migrations_.is_busy());
  if (context_.settings.memory_bytes) description.set_memory_bytes(*context_.settings.memory_bytes);
  if (membership_.is_between_epochs()) *description.mutable_epoch() = membership_.started();
  if (!is_in_force) return (*asker.handle())->Send(answer);
  *description.mutable_epoch() = service()->epoch();
  description.set_keeps_source(!context_.charter->source->empty());
  const auto bytes = std::make_shared<std::string>();
  const auto pack = [bytes, wanted, &share = *share(), map = BlockMapJson(share()->map),
                     source = context_.charter->source] {
    wire::Layouts layouts;
    layouts.set_current(map);
    if (wanted.wants_source()) layouts.set_source(*source);
    if (wanted.wants_profile() && share.profile) layouts.set_profile(share.profile->Text());
    *bytes = layouts.SerializeAsString();
    return absl::OkStatus();
  };
  const auto send = [answer, bytes, handle = asker.handle()](const absl::Status& /*packed*/) {
    if (*handle != nullptr) (*handle)->Send(answer, 0, {wire::BytesOf(*bytes), bytes});
  };
  // Updates write the profile, and a source may be too large to copy while connections wait.
  if (wanted.wants_source() || wanted.wants_profile()) return share()->server->RunAlone(pack, send);
  send(pack());
}

void PserverNode::FillPing(const Connection& connection, wire::Ping& ping) const {
  if (!connection.is_errand && service() != nullptr) service()->FillPing(connection, ping);
}

// A request that comes between epochs waits for the next, and one to stop goes to each.
void PserverNode::PassOnSaveRequests() {
  const std::function<SaveRequest()>& take = context_.settings.take_save_request;
  if (const SaveRequest request = take ? take() : SaveRequest::kNone;
      request != SaveRequest::kNone) {
    save_request_ = std::max(save_request_, request);
    epoch_of_request_ = 0;
  }
  const bool and_stop = save_request_ == SaveRequest::kSaveAndStop;
  if (share() == nullptr && service() == nullptr) {
    if (and_stop) membership_.Exit("it was told to stop before it had joined a job");
    return;
  }
  if (save_request_ == SaveRequest::kNone || service() == nullptr ||
      service()->server().is_suspended() || !service()->server().saves().is_enabled() ||
      std::exchange(epoch_of_request_, service()->epoch().number()) ==
          service()->epoch().number()) {
    return;
  }
  if (!and_stop) save_request_ = SaveRequest::kNone;
  service()->OnSaveRequest(and_stop);
}

void PserverNode::OnTick() {
  if (share() != nullptr) share()->SetSharesMemory(staging_.has_share() || !leftovers_.empty());
  PassOnSaveRequests();
  if (!node_.outcome()) membership_.OnTick();
  if (!node_.outcome()) migrations_.OnTick();
}

void PserverNode::Advance() {
  membership_.Advance();
  if (node_.outcome()) return;
  staging_.Advance();
  migrations_.Advance();
  leftovers_.Advance();
}

connection::Task* PserverNode::TakeTask() {
  Share* const serving = service() != nullptr ? &service()->share() : nullptr;
  for (const Share* each : {share(), serving}) {
    if (connection::Task* const task = each != nullptr ? each->server->TakeTask() : nullptr) {
      return task;
    }
  }
  connection::Task* const task = staging_.TakeTask();
  return task != nullptr ? task : leftovers_.TakeTask();
}

}  // namespace blockmap::pserver
