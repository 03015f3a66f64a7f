#include "runtime/client/reductions.h"

#include <utility>

#include "absl/algorithm/container.h"
#include "base/status.h"

namespace blockmap::client {
namespace {

wire::AllReduce::Operation OperationOf(Reduction reduction) {
  if (reduction == Reduction::kSum) return wire::AllReduce::SUM;
  return reduction == Reduction::kMin ? wire::AllReduce::MIN : wire::AllReduce::MAX;
}

}  // namespace

absl::Status Reductions::AllReduce(const std::string& purpose, Reduction reduction,
                                   std::span<double> values) {
  RETURN_IF_ERROR(steps_.CheckBetweenStepsAndUnfinished("AllReduce"));
  call_.Clear();
  call_.set_operation(OperationOf(reduction));
  call_.set_purpose(purpose.substr(0, wire::kMaxPurposeBytes));
  call_.set_earlier(count_);
  return Begin(values);
}

absl::Status Reductions::SumOverStep(std::span<double> values) {
  if (map_.mode != Mode::kSync) return BadInput("only sync trainers share a step");
  if (!steps_.is_in_step()) RETURN_IF_ERROR(steps_.CheckBetweenStepsAndUnfinished("SumOverStep"));
  const int64_t step = steps_.step() + (steps_.is_in_step() ? 0 : 1);
  if (std::exchange(summed_step_, step) != step) {
    sums_.clear();
    sum_ends_.clear();
  }
  call_.Clear();
  call_.set_purpose("the totals of a loss");
  call_.set_step(step);
  call_.set_earlier(std::ssize(sum_ends_));
  return Begin(values);
}

absl::Status Reductions::Begin(std::span<double> values) {
  if (std::ssize(values) > wire::kMaxReducedValues) {
    return BadInput("trainers can combine up to ", wire::kMaxReducedValues,
                    " values at a time, not ", values.size());
  }
  values_ = values;
  Send();
  return absl::OkStatus();
}

void Reductions::Send() {
  const wire::Message message;
  *message->mutable_all_reduce() = call_;
  message->mutable_all_reduce()->mutable_values()->Add(values_.begin(), values_.end());
  const int coordinator = links_.coordinator();
  links_.Send(coordinator, *message,
              requests_.Add({coordinator, Requests::Answer::kAllReduceResult}));
}

absl::Status Reductions::OnResult(const Envelope& envelope) {
  const wire::AllReduceResult& result = envelope.message.all_reduce_result();
  if (result.values_size() != (result.is_complete() ? std::ssize(values_) : 0) ||
      !requests_.Complete(links_.coordinator(), envelope.request,
                          Requests::Answer::kAllReduceResult)) {
    return wire::Unexpected(envelope.message);
  }
  absl::c_copy(result.values(), values_.begin());
  is_complete_ = result.is_complete();
  if (is_complete_ && call_.step() != 0) {
    sums_.insert(sums_.end(), values_.begin(), values_.end());
    sum_ends_.push_back(sums_.size());
  } else if (is_complete_) {
    ++count_;
    last_result_.assign(values_.begin(), values_.end());
  }
  return absl::OkStatus();
}

void Reductions::Describe(wire::Handover& handover) const {
  handover.set_reductions(count_);
  handover.mutable_last_reduction()->mutable_values()->Add(last_result_.begin(),
                                                           last_result_.end());
  handover.set_summed_step(summed_step_);
  const double* next = sums_.data();
  for (const size_t end : sum_ends_) {
    handover.add_sums()->mutable_values()->Add(next, sums_.data() + end);
    next = sums_.data() + end;
  }
}

}  // namespace blockmap::client
