#include <google/protobuf/io/coded_stream.h>

#include <array>

#include "absl/strings/match.h"
#include "plan/codec/codec.h"
#include "plan/pir/codec.h"

namespace blockmap {
namespace {

using google::protobuf::io::CodedOutputStream;

class Varint {
 public:
  explicit Varint(uint64_t value)
      : size_(CodedOutputStream::WriteVarint64ToArray(value, bytes_.data()) - bytes_.data()) {}
  const char* data() const { return reinterpret_cast<const char*>(bytes_.data()); }
  size_t size() const { return size_; }

 private:
  std::array<uint8_t, 10> bytes_{};
  size_t size_;
};

void AppendVarint(std::string& out, uint64_t value) {
  if (value < 0x80) return out.push_back(static_cast<char>(value));
  const Varint varint(value);
  out.append(varint.data(), varint.size());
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

// Writes the body in place, behind one byte for its length. Only a longer length moves it.
template <typename AppendBody>
void AppendMessage(std::string& out, uint32_t field, const AppendBody& append_body) {
  AppendTag(out, field);
  out.push_back(0);
  const size_t start = out.size();
  append_body();
  const Varint length(out.size() - start);
  out[start - 1] = *length.data();
  if (length.size() > 1) out.insert(start, length.data() + 1, length.size() - 1);
}

void AppendSlots(std::string& out, uint32_t field, const std::vector<Slot>& slots) {
  for (const Slot& slot : slots) {
    AppendMessage(out, field, [&] {
      AppendField(out, proto::SlotDesc::kParameterFieldNumber, slot.name);
      for (const std::string& arg : slot.args) {
        AppendField(out, proto::SlotDesc::kArgumentsFieldNumber, arg);
      }
      out += slot.other_fields;
    });
  }
}

void AppendBlockBody(std::string& out, const OpBlock& block) {
  out += block.header.SerializeAsString();
  for (const Var& var : block.vars) {
    AppendMessage(out, proto::BlockDesc::kVarsFieldNumber, [&] {
      AppendField(out, proto::VarDesc::kNameFieldNumber, var.name);
      out += var.desc.bytes();
    });
  }
  for (const Op& op : block.ops) {
    AppendMessage(out, proto::BlockDesc::kOpsFieldNumber, [&] {
      AppendSlots(out, proto::OpDesc::kInputsFieldNumber, op.inputs);
      AppendSlots(out, proto::OpDesc::kOutputsFieldNumber, op.outputs);
      AppendField(out, proto::OpDesc::kTypeFieldNumber, op.type);
      for (const Attr& attr : op.attrs) {
        AppendField(out, proto::OpDesc::kAttrsFieldNumber, attr.bytes());
      }
      out += op.other_fields;
    });
  }
}

}  // namespace

std::string SerializeProgram(const Program& program) {
  if (program.pir != nullptr) return pir::Lower(program);
  std::string bytes;
  proto::ProgramDesc header = program.header;
  if (header.has_blockmap_plan()) {
    AppendField(bytes, proto::ProgramDesc::kBlockmapPlanFieldNumber,
                header.blockmap_plan().SerializeAsString());
    header.clear_blockmap_plan();
  }
  for (const OpBlock& block : program.blocks) {
    AppendMessage(bytes, proto::ProgramDesc::kBlocksFieldNumber,
                  [&] { AppendBlockBody(bytes, block); });
  }
  bytes += header.SerializeAsString();
  return bytes;
}

bool StartsWithPlanStamp(absl::string_view bytes) {
  std::string tag;
  AppendTag(tag, proto::ProgramDesc::kBlockmapPlanFieldNumber);
  return absl::StartsWith(bytes, tag) || absl::StartsWith(bytes, pir::kAdditionsStart);
}

}  // namespace blockmap
