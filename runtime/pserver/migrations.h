// Starts the coordinator's migrations, one at a time: when `blockmap resize` asks for one, and when
// a process answers at the endpoint of a pserver that the job lacks.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "runtime/pserver/membership.h"
#include "runtime/pserver/migration.h"

namespace blockmap::pserver {

class Migrations {
 public:
  // Both must outlive it.
  Migrations(const Context& context, Membership& membership)
      : context_(context), membership_(membership) {}

  bool is_busy() const { return migration_ != nullptr; }
  absl::Status OnResize(Connection& asker, const Envelope& envelope);
  void OnTrainerExpects(int rank) {
    if (migration_) migration_->OnTrainerExpects(rank);
  }

  bool HasLine(int line) const {
    return scouts_.contains(line) || (migration_ && migration_->HasLine(line));
  }
  void OnOpened(Connection& pserver);
  void OnDialFailed(int line, const std::string& reason);
  void OnControl(const Connection& pserver, const wire::Control& message);
  void OnGone(const Connection& pserver);
  void OnTick();
  void Advance();

 private:
  // Null unless the coordinator runs here, and its epoch is in force.
  EpochService* Coordinating() const;
  void DropIfStale();
  void Refill(EpochService& service);
  void End(const absl::Status& failure);

  const Context& context_;
  Membership& membership_;
  uint32_t epoch_ = 0;         // That all below is of.
  std::map<int, int> scouts_;  // Lines to the pservers that are absent, and their indexes.
  std::set<int> found_;
  Duration next_scouting_{};
  bool has_warned_ = false;
  std::unique_ptr<Migration> migration_;
  std::shared_ptr<Connection*> asker_;  // Null for a refill.
};

}  // namespace blockmap::pserver
