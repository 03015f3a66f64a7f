#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/io/tokenizer.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>
#include <google/protobuf/text_format.h>
#include <google/protobuf/wire_format_lite.h>

#include <algorithm>
#include <tuple>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "base/input_file.h"
#include "base/status.h"
#include "base/text.h"
#include "plan/codec/codec.h"
#include "plan/pir/codec.h"

namespace blockmap {
namespace {

using google::protobuf::internal::WireFormatLite;

constexpr absl::string_view kHowToSave =
    "save the program with paddle.save(program, 'main.json') in Paddle 3, or else with "
    "open(path, 'wb').write(program.desc.serialize_to_string())";

bool Parse(absl::string_view bytes, google::protobuf::MessageLite& message) {
  return message.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()));
}

// Hands each length-delimited field to `take`, and appends to `rest` the fields that it leaves.
// This is how programs and blocks are read an op at a time, never as one tree of messages.
enum class Taken { kYes, kNo, kMalformed };
template <typename Take>
bool SplitFields(absl::string_view bytes, std::string& rest, const Take& take) {
  google::protobuf::io::CodedInputStream input(reinterpret_cast<const uint8_t*>(bytes.data()),
                                               static_cast<int>(bytes.size()));
  while (input.CurrentPosition() < std::ssize(bytes)) {
    const int start = input.CurrentPosition();
    const uint32_t tag = input.ReadTag();
    Taken taken = Taken::kNo;
    if (WireFormatLite::GetTagWireType(tag) == WireFormatLite::WIRETYPE_LENGTH_DELIMITED) {
      int length = 0;
      if (!input.ReadVarintSizeAsInt(&length) || !input.Skip(length)) return false;
      taken = take(WireFormatLite::GetTagFieldNumber(tag),
                   bytes.substr(input.CurrentPosition() - length, length));
    } else if (!WireFormatLite::SkipField(&input, tag)) {
      return false;
    }
    if (taken == Taken::kMalformed) return false;
    if (taken == Taken::kNo) rest.append(bytes.data() + start, input.CurrentPosition() - start);
  }
  return true;
}

// Decodes each distinct encoding once.
template <typename Message>
class Interner {
 public:
  const Encoded<Message>* Get(absl::string_view bytes) {
    if (const auto found = known_.find(bytes); found != known_.end()) return &found->second;
    Message message;
    if (!Parse(bytes, message)) return nullptr;
    const Encoded<Message> encoded(std::move(message));
    return &known_.try_emplace(encoded.bytes(), encoded).first->second;
  }

 private:
  absl::flat_hash_map<absl::string_view, Encoded<Message>> known_;  // Keys view their values.
};

class BinaryReader {
 public:
  absl::StatusOr<Program> Read(absl::string_view bytes) {
    Program program;
    std::string header;
    const bool whole = SplitFields(bytes, header, [&](int field, absl::string_view body) {
      if (field != proto::ProgramDesc::kBlocksFieldNumber) return Taken::kNo;
      too_large_ = std::ssize(program.blocks) == kMaxOpBlocks;
      return !too_large_ && ReadBlock(body, program.blocks.emplace_back()) ? Taken::kYes
                                                                           : Taken::kMalformed;
    });
    if (too_large_) {
      return BadInput("the program is past the limit of ", kMaxOpsAndVars, " ops and variables in ",
                      kMaxOpBlocks, " blocks");
    }
    if (!whole || !Parse(header, program.header) || program.blocks.empty()) {
      return BadInput("not a Paddle ProgramDesc, or one that is cut short or damaged; ",
                      kHowToSave);
    }
    return program;
  }

 private:
  // Growing a list of a million ops would move them all, again and again.
  void Reserve(absl::string_view bytes, OpBlock& block) {
    int64_t vars = 0;
    int64_t ops = 0;
    scratch_.clear();
    const bool whole = SplitFields(bytes, scratch_, [&](int field, absl::string_view /*body*/) {
      vars += field == proto::BlockDesc::kVarsFieldNumber ? 1 : 0;
      ops += field == proto::BlockDesc::kOpsFieldNumber ? 1 : 0;
      return Taken::kYes;
    });
    if (!whole || vars + ops > kMaxOpsAndVars) return;
    block.vars.reserve(vars);
    block.ops.reserve(ops);
  }

  bool ReadBlock(absl::string_view bytes, OpBlock& block) {
    Reserve(bytes, block);
    std::string header;
    const bool whole = SplitFields(bytes, header, [&](int field, absl::string_view body) {
      const bool is_var = field == proto::BlockDesc::kVarsFieldNumber;
      if (!is_var && field != proto::BlockDesc::kOpsFieldNumber) return Taken::kNo;
      too_large_ = ++ops_and_vars_ > kMaxOpsAndVars;
      if (too_large_) return Taken::kMalformed;
      return (is_var ? ReadVar(body, block) : ReadOp(body, block)) ? Taken::kYes
                                                                   : Taken::kMalformed;
    });
    return whole && Parse(header, block.header) && block.header.has_idx();
  }

  bool ReadVar(absl::string_view bytes, OpBlock& block) {
    absl::string_view name;
    scratch_.clear();
    const bool whole = SplitFields(bytes, scratch_, [&](int field, absl::string_view body) {
      if (field != proto::VarDesc::kNameFieldNumber) return Taken::kNo;
      name = body;
      return Taken::kYes;
    });
    const auto* desc = whole ? var_descs_.Get(scratch_) : nullptr;
    if (desc == nullptr || !(*desc)->has_type()) return false;
    block.vars.push_back({std::string(name), *desc});
    return true;
  }

  bool ReadOp(absl::string_view bytes, OpBlock& block) {
    if (!Parse(bytes, framed_) || framed_.type().empty()) return false;
    Op& op = block.ops.emplace_back();
    op.type = framed_.type();
    op.inputs = SlotsOf(framed_.inputs());
    op.outputs = SlotsOf(framed_.outputs());
    op.attrs.reserve(framed_.attrs_size());
    for (const std::string& encoded : framed_.attrs()) {
      const Attr* attr = attrs_.Get(encoded);
      if (attr == nullptr) return false;
      op.attrs.push_back(*attr);
    }
    return framed_.unknown_fields().empty() ||
           framed_.unknown_fields().SerializeToString(&op.other_fields);
  }

  static std::vector<Slot> SlotsOf(const google::protobuf::RepeatedPtrField<proto::SlotDesc>& in) {
    std::vector<Slot> slots;
    slots.reserve(in.size());
    for (const proto::SlotDesc& desc : in) {
      Slot& slot = slots.emplace_back(
          Slot{desc.parameter(), {desc.arguments().begin(), desc.arguments().end()}});
      if (!desc.unknown_fields().empty()) {
        // These bytes were just parsed, so they fit.
        std::ignore = desc.unknown_fields().SerializeToString(&slot.other_fields);
      }
    }
    return slots;
  }

  proto::FramedOp framed_;  // Reused, so that reading an op allocates only what the op keeps.
  std::string scratch_;
  Interner<proto::AttrDesc> attrs_;
  Interner<proto::VarDesc> var_descs_;
  int64_t ops_and_vars_ = 0;
  bool too_large_ = false;
};

struct FirstError : google::protobuf::io::ErrorCollector {
#if GOOGLE_PROTOBUF_VERSION >= 4022000
  void RecordError(int line, int column, absl::string_view message) override {
#else
  void AddError(int line, int column, const std::string& message) override {
#endif
    if (text.empty()) {
      text = absl::StrCat("line ", line + 1, ", column ", column + 1, ": ", Quote(message));
    }
  }
  std::string text;
};

// Paddle 3 renamed two fields and kept their numbers, so only its text form differs.
void UndoPaddle3Renames(proto::VarType& type) {
  const auto fix_level = [](proto::VarType::LodTensor& tensor) {
    if (tensor.has_legacy_lod_level()) tensor.set_lod_level(tensor.legacy_lod_level());
    tensor.clear_legacy_lod_level();
  };
  if (type.has_dense_tensor()) type.set_allocated_lod_tensor(type.release_dense_tensor());
  if (type.has_lod_tensor()) fix_level(*type.mutable_lod_tensor());
  if (type.has_tensor_array()) fix_level(*type.mutable_tensor_array());
  if (type.has_reader()) {
    proto::VarType::Reader& reader = *type.mutable_reader();
    reader.mutable_lod_tensor()->MergeFrom(reader.dense_tensor());
    reader.clear_dense_tensor();
    std::ranges::for_each(*reader.mutable_lod_tensor(), fix_level);
  }
}

absl::StatusOr<Program> ParseText(absl::string_view text) {
  const absl::string_view start = absl::StripLeadingAsciiWhitespace(text);
  if (absl::StartsWith(start, "{ // block")) {
    return BadInput("this is the summary that print(program) gives, which leaves things out; ",
                    kHowToSave);
  }
  if (pir::StartsAsPir(start)) {
    ASSIGN_OR_RETURN(pir::Document document, pir::ParseDocument(text));
    return pir::Raise(std::move(document));
  }
  proto::ProgramDesc desc;
  FirstError error;
  google::protobuf::TextFormat::Parser parser;
  parser.RecordErrorsTo(&error);
  google::protobuf::io::ArrayInputStream input(text.data(), static_cast<int>(text.size()));
  if (!parser.Parse(&input, &desc)) {
    return BadInput("not a Paddle ProgramDesc in text form, or one that is cut short (", error.text,
                    "); ", kHowToSave);
  }
  for (proto::BlockDesc& block : *desc.mutable_blocks()) {
    for (proto::VarDesc& var : *block.mutable_vars()) UndoPaddle3Renames(*var.mutable_type());
  }
  return BinaryReader().Read(desc.SerializeAsString());
}

// A binary program holds the bytes 8 and 16, the tags of its first block's index and parent.
bool IsText(absl::string_view bytes) {
  return std::ranges::none_of(bytes.substr(0, 4096), [](char c) {
    return static_cast<uint8_t>(c) < ' ' && !absl::ascii_isspace(c);
  });
}

// Both forms begin with a field: the binary one with its number, and text with its name.
bool StartsWithField(absl::string_view start) {
  const google::protobuf::Descriptor& schema = *proto::ProgramDesc::descriptor();
  if (!IsText(start)) {
    google::protobuf::io::CodedInputStream input(reinterpret_cast<const uint8_t*>(start.data()),
                                                 static_cast<int>(start.size()));
    return WireFormatLite::GetTagFieldNumber(input.ReadTag()) != 0;
  }
  start = absl::StripPrefix(start, "\xEF\xBB\xBF");
  google::protobuf::io::ArrayInputStream input(start.data(), static_cast<int>(start.size()));
  FirstError ignored;
  google::protobuf::io::Tokenizer words(&input, &ignored);
  words.set_comment_style(google::protobuf::io::Tokenizer::SH_COMMENT_STYLE);
  return !words.Next() || schema.FindFieldByName(words.current().text) != nullptr;
}

// The parser fails at once on such a start, and says best what the file is instead.
absl::Status CheckStartsAsProgram(absl::string_view start) {
  if (pir::StartsAsPir(start) || StartsWithField(start)) return absl::OkStatus();
  return ParseProgram(start).status();
}

}  // namespace

absl::StatusOr<Program> ParseProgram(absl::string_view bytes) {
  if (bytes.empty()) return BadInput("the file is empty; ", kHowToSave);
  if (absl::StartsWith(bytes, "\xFF\xFE") || absl::StartsWith(bytes, "\xFE\xFF")) {
    return BadInput("the file is UTF-16 text; save it as UTF-8");
  }
  ASSIGN_OR_RETURN(Program program, IsText(bytes)
                                        ? ParseText(absl::StripPrefix(bytes, "\xEF\xBB\xBF"))
                                        : BinaryReader().Read(bytes));
  RETURN_IF_ERROR(CheckStructure(program));
  return program;
}

absl::StatusOr<Program> ReadProgram(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(ProgramWithBytes read, ReadProgramWithBytes(path));
  return std::move(read.program);
}

absl::StatusOr<ProgramWithBytes> ReadProgramWithBytes(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(std::string bytes, ReadFileIf(CheckStartsAsProgram, path));
  absl::StatusOr<Program> program = ParseProgram(bytes);
  if (!program.ok()) return InContext(Quote(path.string()), program.status());
  return ProgramWithBytes{*std::move(program), std::move(bytes)};
}

}  // namespace blockmap
