#include "runtime/tensors/safetensors.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <nlohmann/json.hpp>
#include <numeric>

#include "absl/strings/match.h"
#include "base/abridge.h"
#include "base/json_reader.h"
#include "base/status.h"
#include "base/text.h"
#include "plan/program/rank.h"
#include "runtime/tensors/mapped_file.h"

namespace blockmap {
namespace {

using Json = nlohmann::ordered_json;
using proto::VarType;

static_assert(std::endian::native == std::endian::little, "safetensors are little-endian");

constexpr size_t kLengthBytes = 8;
constexpr size_t kAlignedBytes = 64;
constexpr int64_t kPieceBytes = 4 << 20;
constexpr absl::string_view kMetadataKey = "__metadata__";
constexpr const char* kNotesKey = "notes";
// More than the tensors that fit in a header.
constexpr int64_t kMaxHeaderValues = 2'000'000;

struct TypeCode {
  DataType dtype;
  const char* code;
};
constexpr std::array<TypeCode, 16> kTypeCodes = {{{VarType::FP64, "F64"},
                                                  {VarType::FP32, "F32"},
                                                  {VarType::FP16, "F16"},
                                                  {VarType::BF16, "BF16"},
                                                  {VarType::FP8_E4M3FN, "F8_E4M3"},
                                                  {VarType::FP8_E5M2, "F8_E5M2"},
                                                  {VarType::COMPLEX64, "C64"},
                                                  {VarType::INT64, "I64"},
                                                  {VarType::INT32, "I32"},
                                                  {VarType::INT16, "I16"},
                                                  {VarType::INT8, "I8"},
                                                  {VarType::UINT64, "U64"},
                                                  {VarType::UINT32, "U32"},
                                                  {VarType::UINT16, "U16"},
                                                  {VarType::UINT8, "U8"},
                                                  {VarType::BOOL, "BOOL"}}};

absl::Status NotSafetensors(absl::string_view bytes) {
  const bool is_numpy = absl::StartsWith(bytes, "PK\3\4") || absl::StartsWith(bytes, "\x93NUMPY");
  return BadInput(bytes.empty() ? "it is empty, so it is " : "it is ",
                  is_numpy ? "a NumPy or zip file, " : "", "not a safetensors file",
                  "; write one with safetensors.numpy.save_file");
}

std::optional<std::vector<int64_t>> Sizes(const Json& entry, const char* key) {
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array()) return std::nullopt;
  std::vector<int64_t> sizes;
  for (const Json& size : *list) {
    if (!size.is_number_unsigned() || size.get<int64_t>() < 0) return std::nullopt;
    sizes.push_back(size.get<int64_t>());
  }
  return sizes;
}

absl::StatusOr<StoredTensor> ParseEntry(const Json& entry, std::span<const std::byte> data) {
  const std::optional<Shape> shape = Sizes(entry, "shape");
  const std::optional<std::vector<int64_t>> range = Sizes(entry, "data_offsets");
  const auto code = entry.find("dtype");
  if (!shape || !range || range->size() != 2 || code == entry.end() || !code->is_string()) {
    return BadInput("its entry in the header is damaged; save the file again");
  }
  if (shape->size() > kMaxRank) return BadInput("it has more than ", kMaxRank, " dimensions");
  const auto& code_text = code->get_ref<const std::string&>();
  const auto* type = std::ranges::find(kTypeCodes, code_text, &TypeCode::code);
  // The format gains types. Only the reader of such a tensor has cause to refuse it.
  const DataType dtype = type == kTypeCodes.end() ? VarType::RAW : type->dtype;
  const std::optional<int64_t> elements = ElementCount(*shape);
  const int64_t size = range->back() - range->front();
  const bool is_known = dtype != VarType::RAW;
  if (!elements || size < 0 || (is_known && *elements * DataTypeBytes(dtype) != size)) {
    return BadInput("it is ", is_known ? DataTypeName(dtype) : Quote(Abridged(code_text)), " ",
                    ShapeText(*shape), " but has ", size, " bytes; save the file again");
  }
  if (range->back() > std::ssize(data)) {
    return BadInput("the file ends before it does; copy or save the file again");
  }
  return StoredTensor{dtype, *shape, data.subspan(range->front(), size)};
}

absl::Status AddEntry(const std::string& name, const Json& entry, std::span<const std::byte> data,
                      std::map<std::string, StoredTensor>& tensors) {
  ASSIGN_OR_RETURN(StoredTensor tensor, ParseEntry(entry, data));
  const size_t count = tensors.size();
  // Writers mostly sort the names, and the hint then spares a search.
  tensors.try_emplace(tensors.end(), name, std::move(tensor));
  if (tensors.size() > count) return absl::OkStatus();
  return BadInput("the header lists it twice; save the file again");
}

// Fills `tensors` as their entries are parsed, and returns the notes.
absl::StatusOr<std::string> ParseHeader(absl::string_view text, std::span<const std::byte> data,
                                        std::map<std::string, StoredTensor>& tensors) {
  absl::Status fault;
  const auto add = [&](const std::string& name, const Json& entry) {
    if (!fault.ok()) return;
    const absl::Status added = AddEntry(name, entry, data, tensors);
    if (!added.ok()) fault = InContext("tensor " + Quote(Abridged(name)), added);
  };
  const auto take = [&](std::span<const JsonStep> place, const Json& object) {
    if (place.size() != 1 || place[0].key == kMetadataKey) return false;
    add(place[0].key, object);
    return true;
  };
  const JsonDocument header = ReadJson(text, {.max_values = kMaxHeaderValues, .take = take});
  if (header.fault) {
    return BadInput(header.fault->details.empty() ? "in its header, " + header.fault->message
                                                  : "its header is not JSON",
                    "; save the file again");
  }
  std::string notes;
  for (const auto& [key, value] : header.root.get_ref<const Json::object_t&>()) {
    if (key != kMetadataKey) {
      add(key, value);
    } else if (const auto found = value.find(kNotesKey);
               found != value.end() && found->is_string()) {
      notes = *found;
    }
  }
  RETURN_IF_ERROR(fault);
  return notes;
}

}  // namespace

absl::Status TensorFile::Parse(int64_t max_header_bytes) {
  const absl::string_view text(reinterpret_cast<const char*>(bytes_.data()), bytes_.size());
  if (text.size() <= kLengthBytes || text[kLengthBytes] != '{') return NotSafetensors(text);
  uint64_t length = 0;
  std::memcpy(&length, text.data(), kLengthBytes);
  if (length > static_cast<uint64_t>(max_header_bytes)) {
    if (length > text.size()) return NotSafetensors(text);
    return BadInput("its header has ", length, " bytes, and the limit is ", max_header_bytes,
                    "; save fewer tensors or less metadata in one file");
  }
  if (length > text.size() - kLengthBytes) {
    return BadInput("the file ends within its header; copy or save it again");
  }
  const std::span<const std::byte> data = bytes_.subspan(kLengthBytes + length);
  ASSIGN_OR_RETURN(notes_, ParseHeader(text.substr(kLengthBytes, length), data, tensors_));

  std::vector<std::pair<const std::byte*, size_t>> ranges;
  ranges.reserve(tensors_.size() + 1);
  for (const auto& [name, tensor] : tensors_) {
    ranges.emplace_back(tensor.bytes.data(), tensor.bytes.size());
  }
  // The format leaves no byte over, which catches a file whose line ends were converted.
  std::ranges::sort(ranges);
  ranges.emplace_back(data.data() + data.size(), 0);
  const std::byte* next = data.data();
  for (const auto& [start, size] : ranges) {
    if (start != next) {
      return BadInput("its tensors overlap or leave bytes over; copy or save the file again");
    }
    next += size;
  }
  return absl::OkStatus();
}

absl::StatusOr<TensorFile> TensorFile::Open(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const MappedFile mapped, MapFile(path, "a safetensors file"));
  TensorFile file;
  file.path_ = path;
  file.memory_ = {mapped.memory};
  file.bytes_ = mapped.bytes;
  RETURN_IF_ERROR(InContext("cannot read " + Quote(path.string()), file.Parse(kMaxHeaderBytes)));
  return file;
}

absl::StatusOr<TensorFile> TensorFile::FromBytes(std::string bytes, int64_t max_header_bytes) {
  const auto kept = std::make_shared<const std::string>(std::move(bytes));
  return FromMemory(std::as_bytes(std::span(*kept)), kept, max_header_bytes);
}

absl::StatusOr<TensorFile> TensorFile::FromMemory(std::span<const std::byte> bytes,
                                                  std::shared_ptr<const void> owner,
                                                  int64_t max_header_bytes) {
  TensorFile file;
  file.memory_ = {std::move(owner)};
  file.bytes_ = bytes;
  RETURN_IF_ERROR(file.Parse(max_header_bytes));
  // These are trainers' states, of which every tensor is used.
  for (const auto& [name, tensor] : file.tensors_) {
    if (tensor.dtype != VarType::RAW) continue;
    return BadInput("tensor ", Quote(Abridged(name)), ": its type is unknown");
  }
  return file;
}

absl::StatusOr<TensorLayout> LayOutTensors(const std::vector<TensorHeading>& headings,
                                           const std::string& notes,
                                           std::optional<size_t> aligned) {
  TensorLayout layout = {.order = std::vector<size_t>(headings.size()),
                         .positions = std::vector<int64_t>(headings.size())};
  // With the widest types first, every tensor is aligned for its own.
  std::iota(layout.order.begin(), layout.order.end(), 0);
  std::ranges::stable_sort(layout.order, {},
                           [&](size_t i) { return -DataTypeBytes(headings[i].dtype); });
  nlohmann::json header = nlohmann::json::object();
  if (!notes.empty()) header[std::string(kMetadataKey)] = {{kNotesKey, notes}};
  if (aligned) header[std::string(kMetadataKey)]["format"] = "pt";
  for (const size_t index : layout.order) {
    const TensorHeading& heading = headings[index];
    const auto* type = std::ranges::find(kTypeCodes, heading.dtype, &TypeCode::dtype);
    const std::optional<int64_t> elements = ElementCount(heading.shape);
    if (type == kTypeCodes.end() || !elements || heading.name == kMetadataKey ||
        !IsUtf8(heading.name) || header.contains(heading.name)) {
      return BadInput("a safetensors file cannot hold ", Quote(heading.name), ", which is ",
                      DataTypeName(heading.dtype), " ", ShapeText(heading.shape));
    }
    const int64_t start = layout.positions[index] = layout.bytes;
    layout.bytes += *elements * DataTypeBytes(heading.dtype);
    header[heading.name] = {
        {"dtype", type->code}, {"shape", heading.shape}, {"data_offsets", {start, layout.bytes}}};
  }
  std::string text = header.dump();
  text.append(-text.size() % kLengthBytes, ' ');
  if (aligned) {
    const size_t start = kLengthBytes + text.size() + layout.positions[*aligned];
    text.append(-start % kAlignedBytes / kLengthBytes * kLengthBytes, ' ');
  }
  const uint64_t length = text.size();
  layout.header = std::string(reinterpret_cast<const char*>(&length), kLengthBytes) + text;
  for (int64_t& position : layout.positions) position += std::ssize(layout.header);
  layout.bytes += std::ssize(layout.header);
  return layout;
}

absl::StatusOr<std::string> TensorFileBytes(const std::map<std::string, StoredTensor>& tensors,
                                            const std::string& notes) {
  std::vector<TensorHeading> headings;
  headings.reserve(tensors.size());
  for (const auto& [name, tensor] : tensors) headings.push_back({name, tensor.dtype, tensor.shape});
  ASSIGN_OR_RETURN(TensorLayout layout, LayOutTensors(headings, notes));
  std::string file = std::move(layout.header);
  file.reserve(layout.bytes);
  for (const size_t index : layout.order) {
    const std::span<const std::byte> bytes = tensors.at(headings[index].name).bytes;
    file.append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  }
  return file;
}

absl::Status WriteTensorValues(const TensorHeading& heading, size_t index, TensorSource source,
                               WritableFile& file) {
  const int64_t element_bytes = DataTypeBytes(heading.dtype);
  const int64_t size = ElementCount(heading.shape).value_or(0) * element_bytes;
  std::vector<std::byte> piece;
  for (int64_t done = 0; done < size; done += kPieceBytes) {
    piece.resize(std::min(kPieceBytes, size - done));
    RETURN_IF_ERROR(source(index, done / element_bytes, piece));
    RETURN_IF_ERROR(file.Write(piece));
  }
  return absl::OkStatus();
}

absl::Status WriteTensorFile(const std::filesystem::path& path,
                             const std::vector<TensorHeading>& headings, TensorSource source,
                             const std::string& notes, std::optional<size_t> aligned) {
  ASSIGN_OR_RETURN(const TensorLayout layout, LayOutTensors(headings, notes, aligned));
  return WriteWhole(path, [&](const std::filesystem::path& partial) -> absl::Status {
    ASSIGN_OR_RETURN(const std::unique_ptr<WritableFile> file, FileSystem::Real().Create(partial));
    RETURN_IF_ERROR(file->Write(std::as_bytes(std::span(layout.header))));
    for (const size_t index : layout.order) {
      RETURN_IF_ERROR(WriteTensorValues(headings[index], index, source, *file));
    }
    return file->Close(/*sync=*/true);
  });
}

bool SameButForOnes(std::span<const int64_t> a, std::span<const int64_t> b) {
  Shape left(a.begin(), a.end());
  Shape right(b.begin(), b.end());
  std::erase(left, 1);
  std::erase(right, 1);
  return left == right;
}

std::string QuoteSome(std::span<const std::string> names) {
  constexpr size_t kMaxShown = 8;
  std::string text;
  for (const std::string& name : names.first(std::min(names.size(), kMaxShown))) {
    absl::StrAppend(&text, text.empty() ? "" : ", ", Quote(name));
  }
  if (names.size() > kMaxShown) absl::StrAppend(&text, " and ", names.size() - kMaxShown, " more");
  return text;
}

}  // namespace blockmap
