#include "plan/program/print.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/text.h"

namespace blockmap {
namespace {

constexpr int kMaxListItems = 16;
constexpr size_t kMaxStringBytes = 200;
constexpr std::array kBookkeeping = {"op_callstack", "op_namescope", "op_device", "op_role_var"};

// The shortest text that reads back as the same value.
template <typename Float>
std::string FloatText(Float value) {
  std::array<char, 32> text{};
  return {text.data(), std::to_chars(text.begin(), text.end(), value).ptr};
}

std::string IntText(int64_t value) { return absl::StrCat(value); }
std::string BoolText(bool value) { return value ? "true" : "false"; }
std::string BlockText(int index) { return absl::StrCat("block ", index); }

std::string StringText(const std::string& value) {
  return value.size() <= kMaxStringBytes ? QuoteIfOdd(value)
                                         : absl::StrCat("<", value.size(), " bytes>");
}

std::string ScalarText(const proto::Scalar& scalar) {
  switch (scalar.type()) {
    case proto::Scalar::BOOLEAN:
      return BoolText(scalar.b());
    case proto::Scalar::LONG:
      return IntText(scalar.i());
    case proto::Scalar::FLOAT64:
      return FloatText(scalar.r());
    case proto::Scalar::COMPLEX128:
      return absl::StrCat("complex(", FloatText(scalar.c().r()), ", ", FloatText(scalar.c().i()),
                          ")");
  }
  return "?";
}

template <typename List, typename Spell>
std::string ListText(const List& list, const Spell& spell) {
  const int shown = list.size() <= kMaxListItems ? list.size() : kMaxListItems / 2;
  std::string text = "[";
  for (int i = 0; i < shown; ++i) absl::StrAppend(&text, i == 0 ? "" : ", ", spell(list[i]));
  if (shown < list.size()) absl::StrAppend(&text, ", ... ", list.size() - shown, " more");
  return text + "]";
}

std::string ValueText(const proto::AttrDesc& attr) {
  if (!attr.has_type()) return "?";  // One that is newer than our schema.
  switch (attr.type()) {
    case proto::INT:
      return IntText(attr.i());
    case proto::LONG:
      return IntText(attr.l());
    case proto::FLOAT:
      return FloatText(attr.f());
    case proto::FLOAT64:
      return FloatText(attr.float64());
    case proto::BOOLEAN:
      return BoolText(attr.b());
    case proto::STRING:
      return StringText(attr.s());
    case proto::VAR:
      return QuoteIfOdd(attr.var_name());
    case proto::BLOCK:
      return BlockText(attr.block_idx());
    case proto::SCALAR:
      return ScalarText(attr.scalar());
    case proto::INTS:
      return ListText(attr.ints(), IntText);
    case proto::LONGS:
      return ListText(attr.longs(), IntText);
    case proto::FLOATS:
      return ListText(attr.floats(), FloatText<float>);
    case proto::FLOAT64S:
      return ListText(attr.float64s(), FloatText<double>);
    case proto::BOOLEANS:
      return ListText(attr.bools(), BoolText);
    case proto::STRINGS:
      return ListText(attr.strings(), StringText);
    case proto::VARS:
      return ListText(attr.vars_name(), QuoteIfOdd);
    case proto::BLOCKS:
      return ListText(attr.blocks_idx(), BlockText);
    case proto::SCALARS:
      return ListText(attr.scalars(), ScalarText);
  }
  return "?";
}

// Arguments are never abbreviated: people search the text for a variable's readers and writers.
std::string SlotsText(const std::vector<Slot>& slots) {
  const auto append_name = [](std::string* out, const std::string& name) {
    *out += QuoteIfOdd(name);
  };
  std::vector<std::string> parts;
  for (const Slot& slot : slots) {
    if (slot.args.empty()) continue;
    const std::string args = absl::StrJoin(slot.args, ", ", append_name);
    parts.push_back(absl::StrCat(QuoteIfOdd(slot.name), "=",
                                 slot.args.size() == 1 ? args : absl::StrCat("[", args, "]")));
  }
  return absl::StrCat("(", absl::StrJoin(parts, ", "), ")");
}

std::string OpLine(const Op& op, bool with_role) {
  std::vector<std::string> attrs;
  for (const Attr& attr : op.attrs) {
    const std::string& name = attr->name();
    if (std::ranges::any_of(kBookkeeping, [&](const char* each) { return name == each; })) continue;
    if (name == "op_role" && !with_role) continue;
    attrs.push_back(absl::StrCat(QuoteIfOdd(name), "=", ValueText(*attr)));
  }
  std::string text =
      absl::StrCat(QuoteIfOdd(op.type), SlotsText(op.inputs), " -> ", SlotsText(op.outputs));
  if (!attrs.empty()) absl::StrAppend(&text, " {", absl::StrJoin(attrs, ", "), "}");
  return text;
}

std::string VarText(const Var& var) {
  std::string text = absl::StrCat("var ", QuoteIfOdd(var.name), ": ");
  if (var.is_tensor()) {
    absl::StrAppend(&text, DataTypeName(var.dtype()), " ", ShapeText(var.shape()),
                    var.is_sparse() ? " selected_rows" : "");
  } else {
    text += absl::AsciiStrToLower(proto::VarType::Type_Name(var.kind()));
  }
  return var.persistable() ? text + " persistable" : text;
}

std::string VersionText(int64_t version) {
  if (version <= 0) return "Paddle 1.5 or older, or built from source";
  return absl::StrCat("Paddle ", version / 1'000'000, ".", version / 1000 % 1000, ".",
                      version % 1000);
}

}  // namespace

std::string OpText(const Op& op) { return OpLine(op, /*with_role=*/false); }

std::string ProgramText(const Program& program) {
  std::string text =
      absl::StrCat("version: ", VersionText(program.header.version().version()), "\n");
  if (program.header.has_blockmap_plan()) {
    const proto::PlanStamp& stamp = program.header.blockmap_plan();
    absl::StrAppend(&text, "stamp: ", QuoteIfOdd(stamp.program()), " of plan ",
                    QuoteIfOdd(stamp.fingerprint()), "\n");
  }
  for (size_t index = 0; index < program.blocks.size(); ++index) {
    const OpBlock& block = program.blocks[index];
    absl::StrAppend(&text, "\nblock ", index);
    if (index > 0) absl::StrAppend(&text, " in block ", block.header.parent_idx());
    if (block.header.forward_block_idx() >= 0) {
      absl::StrAppend(&text, ", backward of block ", block.header.forward_block_idx());
    }
    text += ":\n";
    for (const Var& var : block.vars) absl::StrAppend(&text, "  ", VarText(var), "\n");
    for (const Op& op : block.ops)
      absl::StrAppend(&text, "  ", OpLine(op, /*with_role=*/true), "\n");
  }
  return text;
}

}  // namespace blockmap
