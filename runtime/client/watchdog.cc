#include "runtime/client/watchdog.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/text.h"
#include "runtime/wire/text.h"

namespace blockmap::client {

absl::Status Watchdog::OnPing(int pserver, const wire::Control& message) {
  if (joining_.is_between_epochs()) return absl::OkStatus();  // It may speak of another map.
  if (!wire::IsValid(message.ping().wait(), map_)) return wire::Unexpected(message);
  pings_[pserver] = message.ping();
  if (message.ping().is_saving()) last_news_of_save_ = node_.now();
  return absl::OkStatus();
}

void Watchdog::OnAllJoined() {
  all_have_joined_ = true;
  requests_.RestartWait();
}

void Watchdog::OnNewEpoch() {
  pings_.clear();
  requests_.RestartWait();
}

wire::Wait Watchdog::Awaited() const {
  const std::vector<bool> debtors = requests_.Debtors();
  wire::Wait late;
  late.set_reason(wire::Wait::PSERVERS);
  for (int pserver = 0; pserver < std::ssize(debtors); ++pserver) {
    if (links_.is_open() ? !debtors[pserver] : !joining_.Awaits(pserver)) continue;
    // A pserver that is itself kept waiting is not the one to name.
    const auto found = pings_.find(pserver);
    const wire::Ping& ping = found != pings_.end() ? found->second : wire::Ping::default_instance();
    if (ping.wait().reason() == wire::Wait::TRAINERS ||
        (ping.is_saving() && ping.wait().reason() != wire::Wait::NOTHING)) {
      return ping.wait();
    }
    late.add_indexes(pserver);
  }
  return late;
}

void Watchdog::FillPing(wire::Ping& ping) const {
  if (!joining_.has_joined() && !joining_.is_between_epochs()) *ping.mutable_wait() = Awaited();
}

void Watchdog::Tick() {
  if (!requests_.is_waiting() || joining_.is_between_epochs()) return;
  const JobOptions& options = node_.options();
  const Duration waited = requests_.waited();
  const bool is_unconnected =
      !joining_.has_joined() &&
      std::min(waited, node_.now() - node_.last_busy_pserver()) >= options.connect_timeout;
  const bool is_timed_out =
      all_have_joined_ && steps_.has_stepped() && !steps_.is_finished() && options.step_timeout &&
      std::min(waited, node_.now() - last_news_of_save_) >= *options.step_timeout;
  const bool is_report_due = std::min(waited, node_.now() - last_report_) >= node_.report_period();
  if (!is_unconnected && !is_timed_out && !is_report_due) return;

  const wire::Wait wait = Awaited();
  const std::string awaited = wire::Describe(wait, map_);
  if (is_unconnected) {
    return node_.Fail(wire::TimedOut(
        wait, absl::StrCat("no answer from ", awaited, " within ",
                           wire::SecondsText(options.connect_timeout), node_.obstacle())));
  }
  if (is_timed_out) {
    return node_.Fail(wire::TimedOut(
        wait, absl::StrCat("step ", steps_.step(), " timed out: trainer ", rank_, " waited ",
                           wire::SecondsText(waited), " for ", awaited)));
  }
  last_report_ = node_.now();
  std::string stage = steps_.has_stepped() ? absl::StrCat("step ", steps_.step()) : "starting";
  if (steps_.is_finished()) stage = absl::StrCat("done after ", Counted(steps_.step(), "step"));
  const char* const reason =
      requests_.Awaits(Requests::Answer::kPreviewed)
          ? ", since the script has looked at a gradient. If only some trainers do so, the others "
            "must not wait for them in a backward pass or through another library"
          : "";
  node_.reporter().Waiting(
      absl::StrCat(stage, ": waiting ", wire::SecondsText(waited), " for ", awaited, reason));
}

}  // namespace blockmap::client
