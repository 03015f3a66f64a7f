#include "runtime/client/gradients.h"

#include <algorithm>

#include "base/status.h"
#include "base/text.h"

namespace blockmap::client {

wire::Header HeaderOfRows(wire::Kind kind, const Variable& table, const RowBatch& batch,
                          const RowBatch::Part& part, const PserverLinks& links,
                          const Buffers& buffers) {
  const Block& block = table.blocks[part.block];
  wire::Header header = links.HeaderFor(kind, block);
  header.size = part.count;
  header.precision = batch.precision();
  if (batch.is_shared() && links[block.pserver].shares_memory) {
    header.encoding = wire::Encoding::kShared;
    header.shared_offset = buffers.SharedOffsetOf(batch.ValuesOf(part).data());
  }
  return header;
}

std::span<std::byte> Gradients::RoomForRows(int variable) const {
  if (!steps_.is_in_step() || steps_.IsBeingUpdated(variable)) return {};
  return buffers_.RoomForRows(variable, true);
}

absl::Status Gradients::CheckCanOffer(int variable) const {
  RETURN_IF_ERROR(steps_.CheckBetweenSteps("Offer"));
  ASSIGN_OR_RETURN(const Variable* offered, steps_.VariableAt(variable));
  if (!offered->frozen() && !offered->push_rows && !steps_.is_finished()) return absl::OkStatus();
  return BadInput("no dense gradient of ", Quote(offered->name), " is to come");
}

absl::StatusOr<bool> Gradients::CopyForOffer(int variable) {
  const auto is_shared = [&](const Block& block) { return links_[block.pserver].shares_memory; };
  OfferedGradient& offer = offers_[variable];
  // A link may still be reading the copy of an offer that stands.
  if (offer.is_standing() || std::ranges::all_of(map_.variables[variable].blocks, is_shared)) {
    return false;
  }
  RETURN_IF_ERROR(offer.Make(buffers_.Gradient(variable)));
  return true;
}

void Gradients::QueueInChunks(wire::Kind kind, const Block& block, wire::Bytes gradient,
                              int64_t unit) {
  wire::Header header = links_.HeaderFor(kind, block);
  for (; header.offset < block.size_elements; header.offset += header.size) {
    header.size = std::min(block.size_elements - header.offset, wire::kChunkBytes / unit);
    const wire::Bytes chunk =
        gradient.subspan((block.offset_elements + header.offset) * unit, header.size * unit);
    links_.To(block.pserver).Queue(header, {chunk});
    links_.NoteQueued(block.pserver, std::ssize(chunk));
  }
}

void Gradients::Offer(int variable) {
  const Variable& offered = map_.variables[variable];
  for (const Block& block : offered.blocks) {
    if (links_[block.pserver].shares_memory) continue;
    QueueInChunks(wire::Kind::kOffer, block, offers_[variable].bytes(), offered.element_bytes());
  }
}

void Gradients::ForgetOffers() {
  for (OfferedGradient& offer : offers_) offer.Withdraw();
}

absl::Status Gradients::Push(int variable, bool is_as_offered) {
  RETURN_IF_ERROR(steps_.NotePush(variable, false));
  const Variable& pushed = map_.variables[variable];
  // From the buffer, which is quicker than from the name of the type.
  const wire::Bytes gradient = buffers_.Gradient(variable);
  const Block& last = pushed.blocks.back();
  const int64_t unit = std::ssize(gradient) / (last.offset_elements + last.size_elements);
  for (const Block& block : pushed.blocks) {
    const bool is_shared = links_[block.pserver].shares_memory;
    if (!is_shared && !is_as_offered) {
      QueueInChunks(wire::Kind::kGradient, block, gradient, unit);
      continue;
    }
    links_.QueueReady(block);
    links_.NoteQueued(block.pserver, block.size_elements * unit);
    if (is_shared) links_.AddTraffic({.sent_bytes = block.size_elements * unit});
  }
  return absl::OkStatus();
}

absl::Status Gradients::PushRows(int variable, RowBatch& batch) {
  RETURN_IF_ERROR(steps_.NotePush(variable, true));
  const Variable& table = map_.variables[variable];
  RowBatch& pushed = pushed_rows_[variable];
  std::swap(pushed, batch);
  for (const RowBatch::Part& part : pushed.ids().parts()) {
    const int pserver = table.blocks[part.block].pserver;
    const wire::Bytes values = pushed.ValuesOf(part);
    const wire::Header header =
        HeaderOfRows(wire::Kind::kRowGradient, table, pushed, part, links_, buffers_);
    const bool is_shared = header.encoding == wire::Encoding::kShared;
    if (is_shared) links_.AddTraffic({.sent_bytes = std::ssize(values)});
    links_.To(pserver).Queue(header, {std::as_bytes(pushed.ids().RowsOf(part))},
                             is_shared ? wire::Bytes() : values);
    links_.NoteQueued(pserver, std::ssize(values));
  }
  return absl::OkStatus();
}

absl::Status Gradients::Assign(int variable) {
  ASSIGN_OR_RETURN(const Variable* assigned, steps_.VariableAt(variable));
  RETURN_IF_ERROR(steps_.CheckCanPush(variable, assigned->push_rows));
  if (assigned->hashing) return BadInput("only pservers can update ", Quote(assigned->name));
  assigned_rounds_[variable] = steps_.round();
  const wire::Message message;
  for (const Block& block : assigned->blocks) {
    message->mutable_assign()->set_block(block.id);
    links_.To(block.pserver).Queue(*message);
  }
  return absl::OkStatus();
}

absl::Status Gradients::Skip(int variable) {
  ASSIGN_OR_RETURN(const Variable* skipped, steps_.VariableAt(variable));
  RETURN_IF_ERROR(steps_.NotePush(variable, skipped->push_rows));
  const wire::Message message;
  for (const Block& block : skipped->blocks) {
    message->mutable_skip()->set_block(block.id);
    links_.To(block.pserver).Queue(*message);
  }
  return absl::OkStatus();
}

}  // namespace blockmap::client
