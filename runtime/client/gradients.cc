#include "runtime/client/gradients.h"

#include <algorithm>

#include "base/status.h"
#include "base/text.h"

namespace blockmap::client {

wire::Header HeaderOfRows(wire::Kind kind, const Variable& table, const RowBatch& batch,
                          const RowBatch::Part& part, int pserver, const PserverLinks& links,
                          const Buffers& buffers) {
  const Block& block = table.blocks[part.block];
  wire::Header header = links.HeaderFor(kind, block);
  header.size = part.count;
  header.precision = batch.precision();
  if (batch.is_shared() && links[pserver].shares_memory) {
    header.encoding = wire::Encoding::kShared;
    header.shared_offset = buffers.SharedOffsetOf(batch.ValuesOf(part).data());
  }
  return header;
}

std::span<std::byte> Gradients::RoomForRows(int variable) const {
  if (!steps_.is_in_step() || steps_.IsBeingUpdated(variable)) return {};
  return buffers_.RoomForRows(variable, true);
}

absl::StatusOr<bool> Gradients::WantsOffer(int variable) const {
  RETURN_IF_ERROR(steps_.CheckBetweenSteps("Offer"));
  ASSIGN_OR_RETURN(const Variable* offered, steps_.VariableAt(variable));
  if (offered->frozen() || offered->push_rows || steps_.is_finished()) {
    return BadInput("no dense gradient of ", Quote(offered->name), " is to come");
  }
  bool travels = false;
  for (const Block& block : offered->blocks) {
    links_.roster().ForEachOwner(block,
                                 [&](int owner) { travels |= !links_[owner].shares_memory; });
  }
  return travels;
}

absl::StatusOr<bool> Gradients::CopyForOffer(int variable) {
  OfferedGradient& offer = offers_[variable];
  // A link may still be reading the copy of an offer that stands.
  if (offer.is_standing()) return false;
  RETURN_IF_ERROR(offer.Make(buffers_.Gradient(variable)));
  return true;
}

void Gradients::QueueInChunks(wire::Kind kind, int pserver, const Block& block,
                              wire::Bytes gradient, int64_t unit) {
  wire::Header header = links_.HeaderFor(kind, block);
  for (; header.offset < block.size_elements; header.offset += header.size) {
    header.size = std::min(block.size_elements - header.offset, wire::kChunkBytes / unit);
    const wire::Bytes chunk =
        gradient.subspan((block.offset_elements + header.offset) * unit, header.size * unit);
    links_.Queue(pserver, header, wire::Payload{chunk});
    links_.NoteQueued(pserver, std::ssize(chunk));
  }
}

void Gradients::Offer(int variable) {
  const Variable& offered = map_.variables[variable];
  offer_epochs_[variable] = links_.is_open() ? links_.roster().epoch : 0;
  for (const Block& block : offered.blocks) {
    links_.roster().ForEachOwner(block, [&](int owner) {
      if (links_[owner].shares_memory) return;
      QueueInChunks(wire::Kind::kOffer, owner, block, offers_[variable].bytes(),
                    offered.element_bytes());
    });
  }
}

void Gradients::ForgetOffers() {
  for (OfferedGradient& offer : offers_) offer.Withdraw();
}

absl::Status Gradients::Push(int variable, bool is_as_offered) {
  RETURN_IF_ERROR(steps_.NotePush(variable, false));
  SendDense(variable, is_as_offered && offer_epochs_[variable] == links_.roster().epoch);
  return absl::OkStatus();
}

void Gradients::SendDense(int variable, bool is_as_offered) {
  const Variable& pushed = map_.variables[variable];
  // From the buffer, which is quicker than from the name of the type.
  const wire::Bytes gradient = buffers_.Gradient(variable);
  const Block& last = pushed.blocks.back();
  const int64_t unit = std::ssize(gradient) / (last.offset_elements + last.size_elements);
  for (const Block& block : pushed.blocks) {
    links_.roster().ForEachOwner(block, [&](int owner) {
      const bool is_shared = links_[owner].shares_memory;
      if (!is_shared && !is_as_offered) {
        return QueueInChunks(wire::Kind::kGradient, owner, block, gradient, unit);
      }
      links_.QueueReady(owner, block);
      links_.NoteQueued(owner, block.size_elements * unit);
      if (is_shared) links_.AddTraffic({.sent_bytes = block.size_elements * unit});
    });
  }
}

absl::Status Gradients::PushRows(int variable, RowBatch& batch) {
  RETURN_IF_ERROR(steps_.NotePush(variable, true));
  std::swap(pushed_rows_[variable], batch);
  SendRows(variable);
  return absl::OkStatus();
}

void Gradients::SendRows(int variable) {
  const Variable& table = map_.variables[variable];
  const RowBatch& pushed = pushed_rows_[variable];
  for (const RowBatch::Part& part : pushed.ids().parts()) {
    const wire::Bytes values = pushed.ValuesOf(part);
    links_.roster().ForEachOwner(table.blocks[part.block], [&](int owner) {
      const wire::Header header =
          HeaderOfRows(wire::Kind::kRowGradient, table, pushed, part, owner, links_, buffers_);
      const bool is_shared = header.encoding == wire::Encoding::kShared;
      if (is_shared) links_.AddTraffic({.sent_bytes = std::ssize(values)});
      links_.Queue(owner, header, wire::Payload{std::as_bytes(pushed.ids().RowsOf(part))},
                   is_shared ? wire::Bytes() : values);
      links_.NoteQueued(owner, std::ssize(values));
    });
  }
}

absl::Status Gradients::Assign(int variable) {
  ASSIGN_OR_RETURN(const Variable* assigned, steps_.VariableAt(variable));
  RETURN_IF_ERROR(steps_.CheckCanPush(variable, assigned->push_rows));
  if (assigned->hashing) return BadInput("only pservers can update ", Quote(assigned->name));
  assigned_rounds_[variable] = steps_.round();
  SendAssign(variable);
  return absl::OkStatus();
}

void Gradients::SendAssign(int variable) {
  const wire::Message message;
  for (const Block& block : map_.variables[variable].blocks) {
    message->mutable_assign()->set_block(block.id);
    links_.roster().ForEachOwner(block, [&](int owner) { links_.Queue(owner, *message); });
  }
}

absl::Status Gradients::Skip(int variable) {
  ASSIGN_OR_RETURN(const Variable* skipped, steps_.VariableAt(variable));
  RETURN_IF_ERROR(steps_.NotePush(variable, skipped->push_rows));
  skipped_rounds_[variable] = steps_.round();
  SendSkip(variable);
  return absl::OkStatus();
}

void Gradients::SendSkip(int variable) {
  const wire::Message message;
  for (const Block& block : map_.variables[variable].blocks) {
    message->mutable_skip()->set_block(block.id);
    links_.roster().ForEachOwner(block, [&](int owner) { links_.Queue(owner, *message); });
  }
}

void Gradients::Resend() {
  for (int variable = 0; variable < std::ssize(map_.variables); ++variable) {
    if (is_assigned(variable)) SendAssign(variable);
    if (!steps_.HasPushed(variable)) continue;
    if (skipped_rounds_[variable] == steps_.round()) {
      SendSkip(variable);
    } else if (map_.variables[variable].push_rows) {
      SendRows(variable);
    } else {
      SendDense(variable, /*is_as_offered=*/false);
    }
  }
}

}  // namespace blockmap::client
