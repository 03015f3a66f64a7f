#include "runtime/client/steps.h"

#include <limits>

#include "base/status.h"
#include "base/text.h"

namespace blockmap::client {

absl::StatusOr<const Variable*> Steps::VariableAt(int variable) const {
  if (variable >= 0 && variable < std::ssize(map_.variables)) return &map_.variables[variable];
  return BadInput("there is no variable ", variable, " among the map's ", map_.variables.size());
}

absl::Status Steps::CheckBetweenSteps(absl::string_view call) const {
  if (is_in_step_) return BadInput(call, " comes between steps; call Pull and Wait first");
  if (requests_.awaits_any_done()) return BadInput(call, " comes between steps; call Wait first");
  return absl::OkStatus();
}

absl::Status Steps::CheckBetweenStepsAndUnfinished(absl::string_view call) const {
  RETURN_IF_ERROR(CheckBetweenSteps(call));
  return is_finished_ ? BadInput(call, " comes before Finish") : absl::OkStatus();
}

absl::Status Steps::CheckInStep(absl::string_view call) const {
  if (!is_in_step_) return BadInput(call, " comes after BeginStep and before Pull");
  if (samples_ == 0) return BadInput("a step without samples has no ", call);
  return absl::OkStatus();
}

absl::Status Steps::CheckCanBegin(int64_t samples) const {
  RETURN_IF_ERROR(CheckBetweenSteps("BeginStep"));
  if (is_finished_) return BadInput("a trainer takes no step after Finish");
  if (samples >= 0 && samples <= wire::kMaxSamples) return absl::OkStatus();
  return BadInput("a step has 0 to ", wire::kMaxSamples, " samples, not ", samples);
}

absl::Status Steps::SetLearningRate(double rate) {
  if (!(rate >= 0 && rate <= std::numeric_limits<float>::max())) {
    return BadInput(rate, " is not a learning rate");
  }
  if (map_.learning_rates.empty()) return BadInput("the program's optimizers have no rate to set");
  if (!facts_.rate_is_settable) {
    return BadInput("the program has a schedule of its own, so its learning rate cannot be set");
  }
  rate_ = rate;
  return absl::OkStatus();
}

void Steps::Begin(int64_t samples, bool is_counted, wire::BeginStep::Purpose purpose,
                  std::optional<int64_t> collectives) {
  is_in_step_ = true;
  is_previewing_ = purpose != wire::BeginStep::UPDATE;
  has_stepped_ |= !is_previewing_;
  ++round_;
  samples_ = samples;
  const int64_t earlier_previews = begin_.preview();
  begin_.Clear();
  begin_.set_step(is_previewing_ ? step_ + 1 : ++step_);
  begin_.set_purpose(purpose);
  begin_.set_samples(samples);
  begin_.set_is_uncounted(!is_counted);
  begin_.set_round(round_);
  if (is_previewing_) begin_.set_preview(earlier_previews + 1);
  if (rate_) begin_.set_rate(*rate_);
  if (collectives) begin_.set_collectives(*collectives);
  SendBegin();
}

void Steps::SendBegin() {
  const wire::Message message;
  *message->mutable_begin_step() = begin_;
  for (int pserver = 0; pserver < links_.size(); ++pserver) {
    if (links_[pserver].takes_steps) links_.Queue(pserver, *message);
  }
  for (const auto& [name, scalar] : scalars_) {
    if (scalar.round == round_) SendScalar(name, scalar.value);
  }
}

absl::Status Steps::CheckCanPush(int variable, bool by_rows) const {
  RETURN_IF_ERROR(CheckInStep(by_rows ? "PushRows" : "Push"));
  ASSIGN_OR_RETURN(const Variable* pushed, VariableAt(variable));
  if (pushed->frozen()) return BadInput(Quote(pushed->name), " is frozen and takes no gradient");
  if (pushed->push_rows != by_rows) {
    return BadInput("the gradient of ", Quote(pushed->name), " goes by ",
                    by_rows ? "Push" : "PushRows");
  }
  if (pushed_rounds_[variable] != round_) return absl::OkStatus();
  return BadInput(Quote(pushed->name), " has been pushed in this step already");
}

absl::Status Steps::NotePush(int variable, bool by_rows) {
  RETURN_IF_ERROR(CheckCanPush(variable, by_rows));
  pushed_rounds_[variable] = round_;
  return absl::OkStatus();
}

absl::Status Steps::PushScalar(const std::string& name, double value) {
  RETURN_IF_ERROR(CheckInStep("PushScalar"));
  if (!facts_.scalars.contains(name)) return BadInput("no pserver takes a scalar ", Quote(name));
  Scalar& scalar = scalars_[name];
  if (scalar.round == round_) return BadInput(Quote(name), " has been pushed in this step already");
  scalar = {round_, value};
  SendScalar(name, value);
  return absl::OkStatus();
}

void Steps::SendScalar(const std::string& name, double value) {
  const wire::Message message;
  message->mutable_scalar()->set_value(value);
  for (const JobFacts::ScalarPlace& place : facts_.scalars.at(name)) {
    message->mutable_scalar()->set_index(place.index);
    links_.Queue(place.pserver, *message);
  }
}

absl::Status Steps::CheckIsWhole() const {
  for (size_t i = 0; i < pushed_rounds_.size(); ++i) {
    if (pushed_rounds_[i] == round_ || map_.variables[i].frozen()) continue;
    return BadInput("the step lacks the gradient of ", Quote(map_.variables[i].name));
  }
  if (is_previewing_) return absl::OkStatus();
  for (const auto& scalar : facts_.scalars) {
    const auto pushed = scalars_.find(scalar.first);
    if (pushed != scalars_.end() && pushed->second.round == round_) continue;
    return BadInput("the step lacks the scalar ", Quote(scalar.first));
  }
  return absl::OkStatus();
}

absl::Status Steps::End() {
  if (!is_in_step_) return BadInput("Pull ends a step, and none has begun");
  if (samples_ > 0) RETURN_IF_ERROR(CheckIsWhole());
  is_in_step_ = false;
  SendEnd();
  return absl::OkStatus();
}

void Steps::SendEnd() {
  const wire::Message message;
  message->mutable_end_step();
  for (int pserver = 0; pserver < links_.size(); ++pserver) {
    if (!links_[pserver].takes_steps) continue;
    links_.Flush(pserver);
    links_.Send(pserver, *message,
                is_previewing_ ? requests_.Add({pserver, Requests::Answer::kPreviewed}) : 0);
    if (!is_previewing_) requests_.AwaitDone(pserver);
  }
}

absl::Status Steps::Refresh() {
  RETURN_IF_ERROR(CheckBetweenStepsAndUnfinished("Refresh"));
  SendRefresh();
  return absl::OkStatus();
}

void Steps::SendRefresh() {
  const wire::Message message;
  message->mutable_refresh();
  links_.ForEachPresent([&](int pserver) {
    links_.Send(pserver, *message);
    requests_.AwaitDone(pserver);
  });
}

absl::Status Steps::Finish(bool await_others) {
  RETURN_IF_ERROR(CheckBetweenSteps("Finish"));
  if (std::exchange(is_finished_, true)) return BadInput("this trainer has finished already");
  SendFinish(await_others);
  return absl::OkStatus();
}

void Steps::SendFinish(bool await_others) {
  const wire::Message message;
  message->mutable_finish()->set_awaits_others(await_others);
  links_.ForEachPresent([&](int pserver) {
    if (await_others) requests_.AwaitDone(pserver);
    links_.Send(pserver, *message,
                await_others ? 0 : requests_.Add({pserver, Requests::Answer::kFinished}));
  });
}

}  // namespace blockmap::client
