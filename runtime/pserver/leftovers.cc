#include "runtime/pserver/leftovers.h"

namespace blockmap::pserver {

void Leftovers::Keep(Leftover leftover) {
  kept_.push_back(std::move(leftover));
  BackgroundExecutor& background = *context_.settings.background;
  background.Run([this, &background] { background.Post([this] { ++passed_; }); });
}

connection::Task* Leftovers::TakeTask() const {
  for (const Leftover& each : kept_) {
    connection::Task* task = each.server != nullptr ? each.server->TakeTask() : nullptr;
    if (each.filler != nullptr) task = each.filler->TakeTask();
    if (task != nullptr) return task;
  }
  return nullptr;
}

void Leftovers::Advance() {
  for (; passed_ > 0 && !context_.node.has_ending_links(); --passed_) {
    Leftover& first = kept_.front();
    if ((first.server != nullptr && !first.server->is_idle()) ||
        (first.filler != nullptr && !first.filler->is_idle())) {
      return;
    }
    // Giving back gigabytes takes too long for an event.
    ++freeing_;
    BackgroundExecutor& background = *context_.settings.background;
    background.Run([this, &background, thing = std::move(first.thing)]() mutable {
      thing.reset();
      background.Post([this] { --freeing_; });
    });
    kept_.pop_front();
  }
}

}  // namespace blockmap::pserver
