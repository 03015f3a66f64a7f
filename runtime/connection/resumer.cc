#include "runtime/connection/resumer.h"

#include <algorithm>

#include "base/status.h"

namespace blockmap::connection {
namespace {

std::string FrameOf(const wire::Control& message) {
  const wire::Header header = {.message_bytes = static_cast<uint32_t>(message.ByteSizeLong())};
  return std::string(reinterpret_cast<const char*>(&header), sizeof(header)) +
         message.SerializeAsString();
}

void SendResumed(Link& link, int64_t received_bytes) {
  const wire::Message message;
  message->mutable_resumed()->set_received_bytes(received_bytes);
  link.SendFirst(FrameOf(*message));
}

absl::Status CheckCanResume(Connection& known, int64_t position) {
  return known.outbox().CanRewindTo(position) ? absl::OkStatus()
                                              : BadInput("it cannot go on from byte ", position);
}

}  // namespace

void Resumer::Tick(Connection& connection) {
  if (!connection.can_resume()) return;
  if (connection.is_dialed() && to_redial_.erase(*connection.line()) > 0 && redial_) {
    redial_(*connection.line());
  }
  // A firewall that has forgotten a connection says nothing, and may let a new one through. Either
  // side closes, since only one direction may be silent.
  if (!connection.heartbeat().has_missed_two_pings()) {
    silent_.erase(&connection);
  } else if (connection.link() != nullptr && silent_.insert(&connection).second) {
    connection.link()->Close();
  }
}

void Resumer::OnLost(Connection& connection) {
  queued_.erase(&connection);
  if (connection.is_dialed() && (connection.can_resume() || has_asked(connection))) {
    to_redial_.insert(*connection.line());
  }
  if (!connection.can_resume()) return;
  reporter_.Info(absl::StrCat("the connection with ", connection.name(), " has dropped"));
  // The newest, since the caller has given up on any other.
  for (auto later = connections_.end(); later != connections_.begin();) {
    const auto fresh = --later;
    const auto queued = queued_.find(fresh->get());
    if (queued == queued_.end() || queued->second.incarnation() != connection.incarnation())
      continue;
    const int64_t position = queued->second.received_bytes();
    queued_.erase(queued);
    if ((*fresh)->is_open() && CheckCanResume(connection, position).ok()) {
      return Accept(connection, **fresh, position);
    }
  }
}

void Resumer::Forget(const Connection& connection) {
  silent_.erase(&connection);
  asking_.erase(&connection);
  started_over_.erase(&connection);
  queued_.erase(&connection);
}

Connection* Resumer::FindSuspended(int line) const {
  const auto found = std::ranges::find_if(connections_, [&](const auto& each) {
    return each->line() == line && each->peer() && each->link() == nullptr && each->is_open();
  });
  return found == connections_.end() ? nullptr : found->get();
}

Connection* Resumer::FindCaller(int64_t incarnation) const {
  const auto found = std::ranges::find_if(connections_, [&](const auto& each) {
    return !each->is_dialed() && each->can_resume() && each->incarnation() == incarnation;
  });
  return found == connections_.end() ? nullptr : found->get();
}

bool Resumer::Ask(Connection& fresh) {
  const Connection* const known = FindSuspended(*fresh.line());
  if (known == nullptr) return false;
  asking_.insert(&fresh);
  const wire::Message message;
  message->mutable_resume()->set_incarnation(known->incarnation());
  message->mutable_resume()->set_received_bytes(known->received_bytes());
  fresh.link()->SendFirst(FrameOf(*message));
  return true;
}

absl::Status Resumer::OnResumed(Connection& known, Connection& fresh, const wire::Resumed& answer) {
  RETURN_IF_ERROR(CheckCanResume(known, answer.received_bytes()));
  TakeOver(known, fresh, answer.received_bytes());
  return absl::OkStatus();
}

absl::Status Resumer::OnResume(Connection& fresh, const wire::Resume& request) {
  Connection* const known = FindCaller(request.incarnation());
  const bool can_ask = fresh.link()->can_drop() && !started_over_.contains(&fresh);
  // Its link dropped before its Hello came. It sends that again, and is a stranger until then.
  if (can_ask && known == nullptr && request.received_bytes() == 0) {
    started_over_.insert(&fresh);
    fresh.decoder().RestartCount();
    SendResumed(*fresh.link(), 0);
    return absl::OkStatus();
  }
  if (!can_ask || known == nullptr) {
    return BadInput("the pserver was started again, or has given up on this process");
  }
  RETURN_IF_ERROR(CheckCanResume(*known, request.received_bytes()));
  if (known->link() == nullptr) {
    Accept(*known, fresh, request.received_bytes());
  } else {
    // The old link's thread may be in the middle of a payload, and must be out of it first.
    queued_[&fresh] = request;
    known->link()->Close();
  }
  return absl::OkStatus();
}

void Resumer::Accept(Connection& known, Connection& fresh, int64_t position) {
  SendResumed(*fresh.link(), known.received_bytes());
  TakeOver(known, fresh, position);
}

void Resumer::TakeOver(Connection& known, Connection& fresh, int64_t position) {
  known.outbox().Rewind(position);
  known.Attach(*fresh.link());
  known.Flush();
  // The silence ends only when the stream itself moves. A path that loses all large packets lets
  // any number of new links through, and would otherwise hold the job for ever.
  if (known.heartbeat().has_missed_two_pings()) silent_.insert(&known);
  fresh.Detach();
  fresh.set_state(Connection::State::kClosed);
  reporter_.Info(absl::StrCat("the connection with ", known.name(), " is back"));
}

}  // namespace blockmap::connection
