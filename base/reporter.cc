#include "base/reporter.h"

#include "base/blame.h"
#include "base/event_channel.h"
#include "base/log.h"
#include "base/text.h"

namespace blockmap {
namespace {

class ProcessReporter final : public Reporter {
 public:
  explicit ProcessReporter(std::string role) : role_(std::move(role)) {
    SetLogRole(role_);
    Send(MakeEvent(Kind::kStarted, role_));
  }

  void Info(absl::string_view message) override { Log(role_, message); }
  void Warning(absl::string_view message) override { LogWarning(role_, message); }
  void Notice(absl::string_view message) override { Log(Kind::kNotice, role_, message); }
  void Waiting(absl::string_view message) override { Log(Kind::kWaiting, role_, message); }

  void Listening() override { Send(MakeEvent(Kind::kListening, role_)); }
  void AllTrainersJoined() override { Send(MakeEvent(Kind::kAllTrainersJoined, role_)); }
  void Saved(int64_t step, const std::filesystem::path& checkpoint) override {
    Event event =
        MakeEvent(Kind::kSaved, role_, "saved the checkpoint " + Quote(checkpoint.string()));
    event.step = step;
    Send(event);
  }
  void MapInForce(absl::string_view line) override { Log(Kind::kBlockMap, role_, line); }
  void NewEpoch(int64_t number, absl::string_view map, const std::vector<int>& absent) override {
    Event event = MakeEvent(Kind::kEpoch, role_, map);
    event.step = number;
    event.absent = absent;
    Send(event);
  }
  void Replaceable(absl::string_view obstacle) override {
    Send(MakeEvent(Kind::kReplaceable, role_, obstacle));
  }
  void Failed(const absl::Status& failure) override {
    if (NeedsRestart(failure)) Send(MakeEvent(Kind::kNeedsRestart, role_, failure.message()));
    Event event = MakeEvent(Kind::kFailed, role_, failure.message());
    if (const std::optional<ProcessId> culprit = CulpritOf(failure))
      event.culprit = culprit->Name();
    Send(event);
  }

 private:
  using Kind = Event::Kind;

  static void Send(const Event& event) { EventWriter::OfThisProcess().Write(event); }

  const std::string role_;
};

}  // namespace

std::unique_ptr<Reporter> MakeProcessReporter(std::string role) {
  return std::make_unique<ProcessReporter>(std::move(role));
}

}  // namespace blockmap
