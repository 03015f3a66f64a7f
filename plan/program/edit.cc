#include "plan/program/edit.h"

#include <algorithm>
#include <functional>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"

namespace blockmap {
namespace {

template <typename Renumber>
void RenumberSubBlocks(Op& op, const Renumber& renumber) {
  for (Attr& attr : op.attrs) {
    if (attr->type() != proto::BLOCK && attr->type() != proto::BLOCKS) continue;
    proto::AttrDesc changed = *attr;
    if (attr->type() == proto::BLOCK) changed.set_block_idx(renumber(attr->block_idx()));
    if (attr->type() == proto::BLOCKS) {
      for (int32_t& index : *changed.mutable_blocks_idx()) index = renumber(index);
    }
    attr = Attr(std::move(changed));
  }
}

void MarkBlocksOf(const Program& program, const Op& op, std::vector<bool>& live) {
  for (const int block : op.SubBlocks()) {
    live[block] = true;
    for (const Op& inner : program.blocks[block].ops) MarkBlocksOf(program, inner, live);
  }
}

}  // namespace

void AppendOp(const Program& from, Op op, Program& to, int block) {
  RenumberSubBlocks(op, [&](int source) {
    const int copy = to.AddBlock(block);
    to.blocks[copy].vars = from.blocks[source].vars;
    proto::BlockDesc& header = to.blocks[copy].header;
    header.mutable_unknown_fields()->MergeFrom(from.blocks[source].header.unknown_fields());
    for (const Op& inner : from.blocks[source].ops) AppendOp(from, inner, to, copy);
    return copy;
  });
  to.blocks[block].ops.push_back(std::move(op));
}

void RenameInOp(const std::string& name, const std::string& new_name, Op& op) {
  bool is_used = false;
  for (std::vector<Slot>* slots : {&op.inputs, &op.outputs}) {
    ForEachArg(*slots, [&](std::string& arg) {
      is_used |= arg == name;
      if (arg == name) arg = new_name;
    });
  }
  if (!is_used || op.pir_op < 0) return;
  std::vector<std::string> pairs = op.GetStrings(kRenamedAttribute);
  pairs.insert(pairs.end(), {name, new_name});
  op.SetAttr(StringsAttr(kRenamedAttribute, pairs));
}

void KeepOps(const std::vector<bool>& keep, Program& program) {
  std::vector<Op>& ops = program.top().ops;
  std::vector<bool> removed(program.blocks.size(), false);
  size_t kept = 0;
  for (size_t index = 0; index < ops.size(); ++index) {
    if (!keep[index]) {
      MarkBlocksOf(program, ops[index], removed);
    } else if (kept++ != index) {
      ops[kept - 1] = std::move(ops[index]);
    }
  }
  ops.resize(kept);
  if (std::ranges::count(removed, true) == 0) return;

  // A reference to a removed block can only be a parent link; it falls back to the top block.
  std::vector<int> number(program.blocks.size(), 0);
  std::vector<OpBlock> blocks;
  for (size_t index = 0; index < number.size(); ++index) {
    if (removed[index]) continue;
    number[index] = static_cast<int>(blocks.size());
    blocks.push_back(std::move(program.blocks[index]));
  }
  for (OpBlock& block : blocks) {
    proto::BlockDesc& header = block.header;
    header.set_idx(number[header.idx()]);
    if (header.idx() > 0) header.set_parent_idx(number[header.parent_idx()]);
    if (header.idx() > 0 && header.forward_block_idx() > 0) {
      header.set_forward_block_idx(number[header.forward_block_idx()]);
    }
    for (Op& op : block.ops) RenumberSubBlocks(op, [&](int old) { return number[old]; });
  }
  program.blocks = std::move(blocks);
}

void InsertOps(std::vector<std::pair<size_t, Op>> insertions, Program& program) {
  // Sorting the ops themselves would move each of them log n times.
  std::vector<std::pair<size_t, size_t>> order;
  order.reserve(insertions.size());
  for (const auto& [position, op] : insertions) order.emplace_back(position, order.size());
  // From the back, so that each op moves once and in place.
  std::ranges::sort(order, std::greater());
  std::vector<Op>& ops = program.top().ops;
  size_t unmoved = ops.size();
  ops.resize(ops.size() + insertions.size());
  size_t gap_end = ops.size();
  for (const auto& [position, index] : order) {
    while (unmoved > position) ops[--gap_end] = std::move(ops[--unmoved]);
    ops[--gap_end] = std::move(insertions[index].second);
  }
}

NameMaker::NameMaker(const Program& main, const Program& startup) {
  const auto avoid = [this](absl::string_view name) {
    while (absl::StrContains(name, derived_marker_)) derived_marker_ += '_';
    // Only a name that ends like a block's can clash with one: `res.block1.w` cannot.
    const absl::string_view stem = name.substr(0, name.find_last_not_of("0123456789") + 1);
    const size_t letters = stem.find_last_not_of('_') + 1;
    if (stem.size() < name.size() && absl::EndsWith(stem.substr(0, letters), ".block")) {
      const absl::string_view marker = stem.substr(letters - absl::string_view(".block").size());
      if (marker.size() >= block_marker_.size()) block_marker_ = absl::StrCat(marker, "_");
    }
  };
  for (const Program* program : {&main, &startup}) {
    for (const OpBlock& block : program->blocks) {
      for (const Var& var : block.vars) avoid(var.name);
    }
  }
}

std::string NameMaker::BlockSuffix(size_t index) const {
  return absl::StrCat(block_marker_, index);
}

std::string NameMaker::Derived(absl::string_view base, absl::string_view purpose) const {
  return absl::StrCat(base, derived_marker_, ".", purpose);
}

}  // namespace blockmap
