#include <algorithm>
#include <cmath>

#include "base/status.h"
#include "base/text.h"
#include "runtime/client/client_machine.h"

namespace blockmap::client {
namespace {

using protocol::Kind;

constexpr int64_t kMinFlushedBytes = int64_t{1} << 20;

}  // namespace

absl::StatusOr<const Variable*> ClientMachine::VariableAt(int variable) const {
  if (variable >= 0 && variable < std::ssize(map_.variables)) return &map_.variables[variable];
  return BadInput("there is no variable ", variable, " among the map's ", map_.variables.size());
}

absl::Status ClientMachine::CheckBetweenSteps(absl::string_view call) const {
  if (in_step_) return BadInput(call, " comes between steps; call Pull and Wait first");
  if (owed_dones_ > 0) return BadInput(call, " comes between steps; call Wait first");
  return absl::OkStatus();
}

absl::Status ClientMachine::CheckInStep(absl::string_view call) const {
  if (!in_step_) return BadInput(call, " comes after BeginStep and before Pull");
  if (samples_ == 0) return BadInput("a step without samples has no ", call);
  return absl::OkStatus();
}

protocol::Outbox& ClientMachine::Batched(int pserver, int64_t gradient_bytes) {
  Pserver& to = pservers_[pserver];
  if ((to.held_bytes += gradient_bytes) < kMinFlushedBytes) return to.peer->link->outbox;
  to.held_bytes = 0;
  return To(*to.peer);
}

int64_t ClientMachine::PlaceOf(const RowBatch& batch, const RowBatch::Part& part,
                               int pserver) const {
  if (!batch.is_shared() || !pservers_[pserver].shares_memory) return 0;
  return 1 + buffers_.SharedOffsetOf(batch.ValuesOf(part).data());
}

std::span<std::byte> ClientMachine::RoomForPushedRows(int variable) const {
  if (!in_step_ || variables_[variable].pushed_step == step_) return {};
  return buffers_.RoomForRows(variable, true);
}

void ClientMachine::Await() {
  if (awaited_++ == 0) waiting_since_ = now();
}

absl::Status ClientMachine::PullRows(int variable, RowBatch& batch, std::span<std::byte> rows) {
  const Variable& table = map_.variables[variable];
  Served& served = variables_[variable];
  if (owed_dones_ > 0 || served.pulled_rows != nullptr) {
    return BadInput("call Wait before asking for more rows of ", Quote(table.name));
  }
  if (in_step_ && (samples_ == 0 || served.pushed_step == step_)) {
    return BadInput(Quote(table.name), " is being updated; ask for its rows after Pull and Wait");
  }
  std::swap(served.pulled, batch);
  if (rows.empty()) return absl::OkStatus();
  served.pulled.KeepValuesIn(buffers_.RoomForRows(variable, false));
  served.pulled_rows = rows.data();
  undelivered_.push_back(variable);
  for (const RowBatch::Part& part : served.pulled.parts()) {
    Pserver& owner = pservers_[table.blocks[part.block].pserver];
    To(*owner.peer)
        .Lend({.kind = Kind::kAskRows,
               .index = served.arena_indexes[part.block],
               .offset = served.owed_parts++,
               .size = PlaceOf(served.pulled, part, table.blocks[part.block].pserver)},
              std::as_bytes(served.pulled.RowsOf(part)));
    ++owner.owed_answers;
    Await();
  }
  return absl::OkStatus();
}

void ClientMachine::DeliverRows() {
  for (const int variable : undelivered_) {
    variables_[variable].pulled.Scatter(std::exchange(variables_[variable].pulled_rows, nullptr));
  }
  undelivered_.clear();
}

absl::Status ClientMachine::SetLearningRate(double rate) {
  if (!(rate >= 0 && rate <= std::numeric_limits<float>::max()))
    return BadInput(rate, " is not a learning rate");
  if (map_.learning_rates.empty()) return BadInput("the program's optimizers have no rate to set");
  if (!rate_is_settable_) {
    return BadInput("the program has a schedule of its own, so its learning rate cannot be set");
  }
  rate_ = rate;
  return absl::OkStatus();
}

absl::Status ClientMachine::BeginStep(int64_t samples, protocol::SampleCount count) {
  RETURN_IF_ERROR(CheckBetweenSteps("BeginStep"));
  if (finished_) return BadInput("a trainer takes no step after Finish");
  if (samples < 0 || samples > protocol::kMaxSamples) {
    return BadInput("a step has 0 to ", protocol::kMaxSamples, " samples, not ", samples);
  }
  MarkIfDue();
  postponed_save_ = 0;
  ++step_;
  in_step_ = has_stepped_ = true;
  may_write_ = false;
  samples_ = samples;
  for (int index = 0; index < std::ssize(pservers_); ++index) {
    if (!pservers_[index].takes_steps) continue;
    Batched(index, 0).Add({.kind = Kind::kOpen,
                           .index = count,
                           .step = step_,
                           .offset = protocol::ToField(rate_),
                           .size = samples});
  }
  return absl::OkStatus();
}

absl::Status ClientMachine::NotePush(int variable, bool by_rows) {
  RETURN_IF_ERROR(CheckInStep(by_rows ? "PushRows" : "Push"));
  ASSIGN_OR_RETURN(const Variable* pushed, VariableAt(variable));
  if (pushed->frozen()) return BadInput(Quote(pushed->name), " is frozen and takes no gradient");
  if (pushed->push_rows != by_rows) {
    return BadInput("the gradient of ", Quote(pushed->name), " goes by ",
                    by_rows ? "Push" : "PushRows");
  }
  if (std::exchange(variables_[variable].pushed_step, step_) == step_) {
    return BadInput(Quote(pushed->name), " has been pushed in this step already");
  }
  return absl::OkStatus();
}

void ClientMachine::SendGradient(int variable, Kind kind, bool is_as_offered) {
  const std::vector<Block>& blocks = map_.variables[variable].blocks;
  const protocol::Bytes gradient =
      kind == Kind::kOffer ? variables_[variable].offered.bytes() : buffers_.Gradient(variable);
  for (size_t i = 0; i < blocks.size(); ++i) {
    const Block& block = blocks[i];
    Header header = {.kind = kind, .index = variables_[variable].arena_indexes[i]};
    const int64_t unit = FindBlock(block.pserver, header.index)->element_bytes;
    const bool is_shared = pservers_[block.pserver].shares_memory;
    if (is_shared && kind == Kind::kOffer) continue;
    if (is_shared || is_as_offered) {
      header.step = is_shared ? 0 : 1;
      header.size = block.size_elements;
      Batched(block.pserver, header.size * unit).Add(header);
      if (is_shared) uncounted_.sent_bytes += header.size * unit;
      continue;
    }
    for (; header.offset < block.size_elements; header.offset += header.size) {
      header.size = std::min(block.size_elements - header.offset, protocol::kChunkBytes / unit);
      const int64_t start = (block.offset_elements + header.offset) * unit;
      Batched(block.pserver, header.size * unit)
          .Lend(header, gradient.subspan(start, header.size * unit));
    }
  }
}

absl::Status ClientMachine::CheckCanOffer(int variable) const {
  RETURN_IF_ERROR(CheckBetweenSteps("Offer"));
  ASSIGN_OR_RETURN(const Variable* offered, VariableAt(variable));
  if (offered->frozen() || offered->push_rows || finished_) {
    return BadInput("no dense gradient of ", Quote(offered->name), " is to come");
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> ClientMachine::CopyForOffer(int variable) {
  const auto is_shared = [&](const Block& block) { return pservers_[block.pserver].shares_memory; };
  OfferedGradient& offered = variables_[variable].offered;
  // A link may still be reading the copy of an offer that stands.
  if (offered.is_standing() || std::ranges::all_of(map_.variables[variable].blocks, is_shared)) {
    return false;
  }
  RETURN_IF_ERROR(offered.Make(buffers_.Gradient(variable)));
  return true;
}

void ClientMachine::Offer(int variable) { SendGradient(variable, Kind::kOffer, false); }

// An async pserver answers from the memory that held them.
void ClientMachine::ForgetOffers() {
  for (Served& served : variables_) served.offered.Withdraw();
}

absl::Status ClientMachine::Push(int variable, bool is_as_offered) {
  RETURN_IF_ERROR(NotePush(variable, false));
  SendGradient(variable, Kind::kGradient, is_as_offered);
  return absl::OkStatus();
}

absl::Status ClientMachine::Skip(int variable) {
  ASSIGN_OR_RETURN(const Variable* skipped, VariableAt(variable));
  RETURN_IF_ERROR(NotePush(variable, skipped->push_rows));
  for (size_t i = 0; i < skipped->blocks.size(); ++i) {
    Batched(skipped->blocks[i].pserver, 0)
        .Add({.kind = Kind::kAbsent, .index = variables_[variable].arena_indexes[i]});
  }
  return absl::OkStatus();
}

absl::Status ClientMachine::PushRows(int variable, RowBatch& batch) {
  RETURN_IF_ERROR(NotePush(variable, true));
  Served& served = variables_[variable];
  std::swap(served.pushed, batch);
  for (const RowBatch::Part& part : served.pushed.parts()) {
    const protocol::Bytes values = served.pushed.ValuesOf(part);
    const int pserver = map_.variables[variable].blocks[part.block].pserver;
    const int64_t place = PlaceOf(served.pushed, part, pserver);
    if (place != 0) uncounted_.sent_bytes += std::ssize(values);
    Batched(pserver, std::ssize(values))
        .Lend({.kind = Kind::kGradientRows,
               .index = served.arena_indexes[part.block],
               .offset = place,
               .size = part.count},
              std::as_bytes(served.pushed.RowsOf(part)), place != 0 ? protocol::Bytes() : values);
  }
  return absl::OkStatus();
}

absl::Status ClientMachine::PushScalar(const std::string& name, double value) {
  RETURN_IF_ERROR(CheckInStep("PushScalar"));
  const auto found = scalars_.find(name);
  if (found == scalars_.end()) return BadInput("no pserver takes a scalar ", Quote(name));
  if (std::exchange(found->second.pushed_step, step_) == step_) {
    return BadInput(Quote(name), " has been pushed in this step already");
  }
  for (const auto& [pserver, index] : found->second.places) {
    Batched(pserver, 0)
        .Add({.kind = Kind::kScalar, .index = index, .offset = protocol::ToField(value)});
  }
  return absl::OkStatus();
}

absl::Status ClientMachine::Pull() {
  if (!in_step_) return BadInput("Pull ends a step, and none has begun");
  if (samples_ > 0) {
    for (size_t i = 0; i < variables_.size(); ++i) {
      if (variables_[i].pushed_step == step_ || map_.variables[i].frozen()) continue;
      return BadInput("the step lacks the gradient of ", Quote(map_.variables[i].name));
    }
    for (const auto& [name, scalar] : scalars_) {
      if (scalar.pushed_step != step_) return BadInput("the step lacks the scalar ", Quote(name));
    }
  }
  in_step_ = false;
  ForgetOffers();
  for (Pserver& pserver : pservers_) {
    if (!pserver.takes_steps) continue;
    To(*pserver.peer).Add({Kind::kClose});
    pserver.held_bytes = 0;
    pserver.owes_done = true;
    ++owed_dones_;
    Await();
  }
  return absl::OkStatus();
}

absl::Status ClientMachine::Finish(bool await_others) {
  RETURN_IF_ERROR(CheckBetweenSteps("Finish"));
  if (std::exchange(finished_, true)) return BadInput("this trainer has finished already");
  for (Pserver& pserver : pservers_) {
    To(*pserver.peer).Add({.kind = Kind::kFinish, .size = await_others ? 1 : 0});
    (await_others ? pserver.owes_done : pserver.owes_finished) = true;
    ++(await_others ? owed_dones_ : pserver.owed_answers);
    Await();
  }
  return absl::OkStatus();
}

absl::Status ClientMachine::PrepareToLeave() {
  RETURN_IF_ERROR(CheckBetweenSteps("Close"));
  return finished_ ? absl::OkStatus() : Finish(false);
}

absl::Status ClientMachine::Leave() {
  RETURN_IF_ERROR(CheckBetweenSteps("Close"));
  Succeed();
  return absl::OkStatus();
}

void ClientMachine::Abort(const std::string& reason) {
  Fail(absl::AbortedError(absl::StrCat("trainer ", rank_, " failed: ", reason)));
}

}  // namespace blockmap::client
