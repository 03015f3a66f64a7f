#include "tests/support/storm.h"

#include <gtest/gtest.h>

#include "plan/codec/codec.h"
#include "plan/map_json.h"
#include "plan/source.h"
#include "tests/support/forged_frames.h"
#include "tests/support/plans.h"
#include "transpiler/replan.h"

namespace blockmap::test {
namespace {

using std::chrono::milliseconds;
using Health = Simulation::Process::Health;

constexpr int kMostPservers = 5;

bool IsRunning(const Simulation::Process* process) {
  return process != nullptr && process->health == Health::kRunning;
}

}  // namespace

const Plan& ResizablePlans::Keep(Plan&& plan) {
  const std::pair key(plan.map.fingerprint, plan.map.trainers);
  return plans_.try_emplace(key, std::move(plan)).first->second;
}

const Plan& ResizablePlans::For(int64_t pservers, int64_t trainers, int64_t replicas) {
  const Plan*& plan = first_[{pservers, trainers, replicas}];
  if (plan != nullptr) return *plan;
  TranspileOptions options = {.pservers = absl::StrCat(pservers),
                              .trainers = static_cast<int>(trainers),
                              .min_block_elements = trainers % 2 == 0 ? 4 : 8192};
  options.replicas = static_cast<int>(replicas);
  Plan made = VerifiedPlan(programs_, options).value();
  made.source = SerializeSource({.main_program = SerializeProgram(programs_.main),
                                 .startup_program = SerializeProgram(programs_.startup),
                                 .transit_dtype = options.transit_dtype,
                                 .min_block_elements = options.min_block_elements});
  return *(plan = &Keep(std::move(made)));
}

const Plan& ResizablePlans::Resized(const BlockMap& current, int64_t pservers) {
  const Plan*& plan = resized_[{&Of(current), pservers}];
  if (plan != nullptr) return *plan;
  const Replanning wanted = {For(pservers, current.trainers, 1).map.pservers};
  return *(plan = &Keep(Replan(Of(current).source, Of(current).map, wanted).value()));
}

void Storm::Note(const std::string& what) {
  absl::StrAppend(&story_, simulation().now() / milliseconds(1), " ms: ", what, "\n");
}

std::string Storm::Story() {
  std::string story = story_;
  for (const Process& process : simulation().processes()) {
    const std::optional<absl::Status>& outcome = process.node->outcome();
    absl::StrAppend(&story, "== ", process.name, ": ", outcome ? outcome->ToString() : "no outcome",
                    "\n", process.log);
  }
  for (int index = 0; index < kMostPservers; ++index) {
    if (!IsRunning(simulation().pserver_process(index))) continue;
    absl::StrAppend(&story, "pserver ", index, ": ",
                    simulation().pserver(index).membership().StatusLine(), "\n");
  }
  return story;
}

bool Storm::has_resized() const {
  return !epochs_.empty() && epochs_.begin()->second.layout() != epochs_.rbegin()->second.layout();
}

void Storm::After(connection::Duration delay, std::function<void()> action) {
  due_.emplace(simulation().now() + delay, std::move(action));
}

// An epoch has a rival if two have its number, or if an earlier one gets further than it began.
void Storm::CheckEpochs() {
  for (int index = 0; index < kMostPservers; ++index) {
    if (!IsRunning(simulation().pserver_process(index))) continue;
    const pserver::Membership& membership = simulation().pserver(index).membership();
    const wire::Epoch& own = membership.started();
    if (own.number() == 0) continue;
    const wire::Epoch& known = epochs_.try_emplace(own.number(), own).first->second;
    ASSERT_TRUE(known.layout() == own.layout() && known.step() == own.step() &&
                std::ranges::equal(known.is_present(), own.is_present()))
        << known.DebugString() << own.DebugString() << Story();
    const auto later = epochs_.upper_bound(own.number());
    if (later == epochs_.end()) continue;
    ASSERT_LE(membership.share()->server->steps(), later->second.step()) << Story();
  }
}

bool Storm::Step() {
  while (!due_.empty() && due_.begin()->first <= simulation().now()) {
    due_.extract(due_.begin()).mapped()();
  }
  CheckEpochs();
  if (simulation().now() > std::chrono::seconds(40)) ADD_FAILURE() << "the job hangs\n" << Story();
  return !::testing::Test::HasFailure() && job_.Step();
}

pserver::PserverNode* Storm::FindCoordinator() {
  if (epochs_.empty()) return nullptr;
  const int index = epochs_.rbegin()->second.coordinator();
  if (!IsRunning(simulation().pserver_process(index))) return nullptr;
  pserver::PserverNode& node = simulation().pserver(index);
  return node.membership().is_in_force() ? &node : nullptr;
}

bool Storm::AwaitCalm() {
  const auto is_calm = [&] {
    if (!due_.empty() || FindCoordinator() == nullptr) return false;
    if (asker_ != nullptr && !asker_->other->is_closed) return false;
    const wire::Epoch& epoch = epochs_.rbegin()->second;
    for (int index = 0; index < epoch.is_present_size(); ++index) {
      if (!IsRunning(simulation().pserver_process(index))) return false;
      const pserver::Membership& membership = simulation().pserver(index).membership();
      if (!epoch.is_present(index) || !membership.is_in_force() ||
          membership.started().number() != epoch.number() ||
          !simulation().server(index).trainers().all_have_joined()) {
        return false;
      }
    }
    for (int rank = 0; rank < simulation().map().trainers; ++rank) {
      if (!simulation().client(rank).links().is_open()) return false;
    }
    return true;
  };
  while (!is_calm()) {
    if (!Step()) return false;
  }
  return true;
}

Simulation::Process* Storm::AnyPserver() {
  const int count = epochs_.empty() ? 1 : epochs_.rbegin()->second.is_present_size();
  // One more, which may be joining.
  Process* const process = simulation().pserver_process(static_cast<int>(dice_.Below(count + 1)));
  return IsRunning(process) ? process : simulation().pserver_process(0);
}

Simulation::Process* Storm::AnyTrainer() {
  return &simulation().trainer_process(static_cast<int>(dice_.Below(simulation().map().trainers)));
}

void Storm::StartJoiner(int index) {
  const Process* const earlier = simulation().pserver_process(index);
  if (earlier != nullptr && earlier->health != Health::kGone) return;  // It still has the port.
  Note(absl::StrCat("pserver ", index, " starts, to join"));
  simulation().AddJoiner(index);
}

void Storm::Replace(const Process& lost) {
  const int index = lost.id.index;
  After(milliseconds(dice_.OneIn(3) ? 0 : dice_.Below(400)), [this, &lost, index] {
    if (lost.id.role == ProcessId::Role::kPserver) return StartJoiner(index);
    if (!replaces_trainers_ || &simulation().trainer_process(index) != &lost) return;
    Note(lost.name + " starts again");
    job_.Restart(index);
  });
}

void Storm::Resize() {
  pserver::PserverNode* const coordinator = FindCoordinator();
  if (coordinator == nullptr) return;
  const BlockMap& current = coordinator->share()->map;
  const int64_t count = current.replicas + dice_.Below(kMostPservers - current.replicas + 1);
  Note(absl::StrCat("a resize to ", count, " is asked for"));
  for (int index = 0; index < count; ++index) StartJoiner(index);
  wire::Layouts layouts;
  layouts.set_target(BlockMapJson(plans_.Resized(current, count).map));
  const wire::Epoch& epoch = coordinator->membership().started();
  asker_ = &simulation().Intrude(epoch.coordinator());
  asker_->other->incoming = ControlBytes("errand { ping_milliseconds: 100 }") +
                            ControlBytes(absl::StrCat("resize { epoch: ", epoch.number(), " }"),
                                         layouts.SerializeAsString());
}

// A launcher that cannot reach a trainer may start another, while the first is still running.
void Storm::Split() {
  const int island = 1 + static_cast<int>(dice_.Below(2));
  for (Process& process : simulation().processes()) {
    if (!dice_.OneIn(3)) continue;
    Note(process.name + " is cut off");
    process.island = island;
    if (process.id.role == ProcessId::Role::kPserver || dice_.OneIn(2)) continue;
    Replace(process);
    // The job may have kept the earlier process, which has lost its script to the later.
    After(std::chrono::seconds(5), [this, &process] {
      const Process& latest = simulation().trainer_process(process.id.index);
      if (&latest == &process || process.health == Health::kGone) return;
      Note("the earlier " + process.name + " is killed");
      simulation().Kill(process);
      if (latest.health == Health::kGone) Replace(latest);
    });
  }
  After(milliseconds(dice_.Below(3000)), [this, island] {
    Note("the partition heals");
    for (Process& process : simulation().processes()) {
      if (process.island == island) process.island = 0;
    }
  });
}

void Storm::Strike(Blow blow) {
  const bool is_trainer = blow == Blow::kKillTrainer || (blow == Blow::kPause && dice_.OneIn(2));
  Process& victim = is_trainer ? *AnyTrainer() : *AnyPserver();
  if (blow == Blow::kResize) return Resize();
  if (blow == Blow::kSplit) return Split();
  if (!IsRunning(&victim)) return;
  if (blow == Blow::kKillPserver || blow == Blow::kKillTrainer) {
    Note(victim.name + " is killed");
    simulation().Kill(victim);
    Replace(victim);
  } else if (blow == Blow::kCutOffPserver) {
    Note(victim.name + " is cut off alone");
    victim.island = -1 - victim.id.index;
    After(milliseconds(dice_.Below(2500)), [this, &victim] {
      Note(victim.name + " can be reached again");
      victim.island = 0;
    });
  } else if (blow == Blow::kPause) {
    Note(victim.name + " is paused");
    victim.health = Health::kStopped;
    After(milliseconds(dice_.Below(2000)), [this, &victim] {
      Note(victim.name + " runs again");
      if (victim.health == Health::kStopped) victim.health = Health::kRunning;
    });
  } else if (dice_.OneIn(2)) {
    Note("a link drops");
    simulation().DropALink(dice_.OneIn(3));
  } else {
    Note("a save is asked of " + victim.name);
    simulation().Request(victim.id.index, SaveRequest::kSave);
  }
}

}  // namespace blockmap::test
