#include <google/protobuf/io/coded_stream.h>

#include <array>

#include "absl/strings/match.h"
#include "transpiler/program/codec.h"

namespace blockmap {
namespace {

using google::protobuf::io::CodedOutputStream;

void AppendVarint(std::string& out, uint64_t value) {
  std::array<uint8_t, 10> bytes{};
  const uint8_t* end = CodedOutputStream::WriteVarint64ToArray(value, bytes.data());
  out.append(reinterpret_cast<const char*>(bytes.data()), end - bytes.data());
}

void AppendTag(std::string& out, uint32_t field) {
  constexpr uint32_t kLengthDelimited = 2;
  AppendVarint(out, field << 3U | kLengthDelimited);
}

void AppendField(std::string& out, uint32_t field, const std::string& body) {
  AppendTag(out, field);
  AppendVarint(out, body.size());
  out += body;
}

class Writer {
 public:
  const std::string& Write(const OpBlock& block) {
    block_ = block.header.SerializeAsString();
    for (const Var& var : block.vars) {
      item_.clear();
      AppendField(item_, proto::VarDesc::kNameFieldNumber, var.name);
      item_ += var.desc.bytes();
      AppendField(block_, proto::BlockDesc::kVarsFieldNumber, item_);
    }
    for (const Op& op : block.ops) {
      item_.clear();
      AppendSlots(proto::OpDesc::kInputsFieldNumber, op.inputs);
      AppendSlots(proto::OpDesc::kOutputsFieldNumber, op.outputs);
      AppendField(item_, proto::OpDesc::kTypeFieldNumber, op.type);
      for (const Attr& attr : op.attrs) {
        AppendField(item_, proto::OpDesc::kAttrsFieldNumber, attr.bytes());
      }
      item_ += op.other_fields;
      AppendField(block_, proto::BlockDesc::kOpsFieldNumber, item_);
    }
    return block_;
  }

 private:
  void AppendSlots(uint32_t field, const std::vector<Slot>& slots) {
    for (const Slot& slot : slots) {
      slot_.clear();
      AppendField(slot_, proto::SlotDesc::kParameterFieldNumber, slot.name);
      for (const std::string& arg : slot.args) {
        AppendField(slot_, proto::SlotDesc::kArgumentsFieldNumber, arg);
      }
      slot_ += slot.other_fields;
      AppendField(item_, field, slot_);
    }
  }

  // One buffer for each level of nesting, reused throughout.
  std::string block_;
  std::string item_;
  std::string slot_;
};

}  // namespace

std::string SerializeProgram(const Program& program) {
  std::string bytes;
  proto::ProgramDesc header = program.header;
  if (header.has_blockmap_plan()) {
    AppendField(bytes, proto::ProgramDesc::kBlockmapPlanFieldNumber,
                header.blockmap_plan().SerializeAsString());
    header.clear_blockmap_plan();
  }
  const std::string trailer = header.SerializeAsString();
  Writer writer;
  for (const OpBlock& block : program.blocks) {
    const std::string& body = writer.Write(block);
    if (&block == &program.top()) bytes.reserve(bytes.size() + body.size() + trailer.size() + 16);
    AppendField(bytes, proto::ProgramDesc::kBlocksFieldNumber, body);
  }
  bytes += trailer;
  return bytes;
}

bool StartsWithPlanStamp(absl::string_view bytes) {
  std::string tag;
  AppendTag(tag, proto::ProgramDesc::kBlockmapPlanFieldNumber);
  return absl::StartsWith(bytes, tag);
}

}  // namespace blockmap
