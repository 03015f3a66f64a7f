// A pserver's part in a migration: it makes its share of the next layout beside the one that it
// serves, and fills that as the coordinator says.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "runtime/pserver/leftovers.h"

namespace blockmap::pserver {

using connection::Connection;
using connection::Envelope;

class Staging {
 public:
  // Both must outlive it.
  Staging(Context& context, Leftovers& leftovers) : context_(context), leftovers_(leftovers) {}

  // `serving` is the server of the message's epoch, or null for a pserver that is to join.
  absl::Status OnStage(Connection& coordinator, const Envelope& envelope, server::Server* serving);

  bool is_busy() const { return coordinator_ != nullptr; }
  bool has_share() const { return share_ != nullptr; }
  // The one in which the last migration began.
  uint32_t epoch() const { return epoch_.number(); }
  // The job waits, and the coordinator is about to end the epoch.
  bool expects_epoch() const { return expects_epoch_; }
  // Null unless it has the values of the last step.
  Share* filled() const { return is_filled_ ? share_.get() : nullptr; }
  std::unique_ptr<Share> TakeFilled();
  void OnBreak();
  void Discard();

  bool Has(const Connection& connection) const;
  bool HasLine(int line) const { return filler_ != nullptr && filler_->HasLine(line); }
  void OnOpened(Connection& connection) { filler_->OnOpened(connection); }
  void OnDialFailed(const std::string& reason);
  absl::Status OnControl(Connection& connection, const Envelope& envelope);
  void OnGone(const Connection& connection);
  connection::Task* TakeTask() const { return filler_ != nullptr ? filler_->TakeTask() : nullptr; }
  void Advance();

 private:
  struct Made {
    Charter charter;
    BlockMap current;
    std::unique_ptr<Share> share;  // Null if this pserver has no new one.
  };

  absl::StatusOr<Made> Make(const wire::Stage& stage, wire::Bytes layouts, bool is_member,
                            const std::optional<Charter>& charter) const;
  void OnMade(absl::StatusOr<Made> made);
  void Answer(const absl::StatusOr<int64_t>& bytes);
  void StopFilling();

  Context& context_;
  Leftovers& leftovers_;
  int64_t attempt_ = 0;
  Connection* coordinator_ = nullptr;
  wire::Epoch epoch_;
  server::Server* serving_ = nullptr;
  std::unique_ptr<Share> share_;
  std::unique_ptr<server::ShardFiller> filler_;
  // What the coordinator waits for.
  enum class Order { kNone, kStage, kSettle, kCopy };
  Order order_ = Order::kNone;
  int64_t step_ = 0;
  bool expects_epoch_ = false;
  bool is_filled_ = false;
};

}  // namespace blockmap::pserver
