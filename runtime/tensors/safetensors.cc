#include "runtime/tensors/safetensors.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <cstring>
#include <nlohmann/json.hpp>
#include <numeric>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"
#include "transpiler/base/files.h"
#include "transpiler/base/status.h"
#include "transpiler/base/text.h"

namespace blockmap {
namespace {

using Json = nlohmann::json;
using proto::VarType;

static_assert(std::endian::native == std::endian::little, "safetensors are little-endian");

constexpr size_t kLengthBytes = 8;
constexpr uint64_t kMostHeaderBytes = 100'000'000;  // The format's own limit.
constexpr int64_t kPieceBytes = 8 << 20;
constexpr absl::string_view kMetadataKey = "__metadata__";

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
  const auto& code_text = code->get_ref<const std::string&>();
  const auto* type = std::ranges::find(kTypeCodes, code_text, &TypeCode::code);
  if (type == kTypeCodes.end()) return BadInput("its type ", Quote(code_text), " is unknown");
  const std::optional<int64_t> elements = ElementCount(*shape);
  const int64_t size = range->back() - range->front();
  if (!elements || *elements * DataTypeBytes(type->dtype) != size) {
    return BadInput("it is ", DataTypeName(type->dtype), " ", ShapeText(*shape), " but has ", size,
                    " bytes; save the file again");
  }
  if (range->back() > std::ssize(data)) {
    return BadInput("the file ends before it does; copy or save the file again");
  }
  return StoredTensor{type->dtype, *shape, data.subspan(range->front(), size)};
}

absl::StatusOr<std::map<std::string, StoredTensor>> Parse(std::span<const std::byte> file) {
  const absl::string_view text(reinterpret_cast<const char*>(file.data()), file.size());
  if (text.size() <= kLengthBytes || text[kLengthBytes] != '{') return NotSafetensors(text);
  uint64_t length = 0;
  std::memcpy(&length, text.data(), kLengthBytes);
  if (length > kMostHeaderBytes) return NotSafetensors(text);
  if (length > text.size() - kLengthBytes) {
    return BadInput("the file ends within its header; copy or save it again");
  }
  const Json header = Json::parse(text.substr(kLengthBytes, length), nullptr, false);
  if (!header.is_object()) return BadInput("its header is not JSON; save the file again");

  const std::span<const std::byte> data = file.subspan(kLengthBytes + length);
  std::map<std::string, StoredTensor> tensors;
  std::vector<std::pair<const std::byte*, size_t>> ranges;
  for (const auto& entry : header.items()) {
    if (entry.key() == kMetadataKey) continue;
    absl::StatusOr<StoredTensor> tensor = ParseEntry(entry.value(), data);
    if (!tensor.ok()) return InContext("tensor " + Quote(entry.key()), tensor.status());
    ranges.emplace_back(tensor->bytes.data(), tensor->bytes.size());
    tensors[entry.key()] = *std::move(tensor);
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
  return tensors;
}

absl::StatusOr<std::string> Header(const std::vector<TensorHeading>& headings,
                                   const std::vector<size_t>& order) {
  Json header = Json::object();
  int64_t offset = 0;
  for (const size_t index : order) {
    const TensorHeading& heading = headings[index];
    const auto* type = std::ranges::find(kTypeCodes, heading.dtype, &TypeCode::dtype);
    const std::optional<int64_t> elements = ElementCount(heading.shape);
    if (type == kTypeCodes.end() || !elements || heading.name == kMetadataKey ||
        !IsUtf8(heading.name) || header.contains(heading.name)) {
      return BadInput("a safetensors file cannot hold ", Quote(heading.name), ", which is ",
                      DataTypeName(heading.dtype), " ", ShapeText(heading.shape));
    }
    const int64_t end = offset + *elements * DataTypeBytes(heading.dtype);
    header[heading.name] = {
        {"dtype", type->code}, {"shape", heading.shape}, {"data_offsets", {offset, end}}};
    offset = end;
  }
  std::string text = header.dump();
  text.append(-text.size() % kLengthBytes, ' ');
  const uint64_t length = text.size();
  return std::string(reinterpret_cast<const char*>(&length), kLengthBytes) + text;
}

absl::Status WriteAll(int file, std::span<const std::byte> bytes,
                      const std::filesystem::path& path) {
  while (!bytes.empty()) {
    const ssize_t written = write(file, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) return FileError("write", path, errno);
    bytes = bytes.subspan(std::max<ssize_t>(written, 0));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<TensorFile> TensorFile::Open(const std::filesystem::path& path) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const FileDescriptor descriptor(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat facts {};
  if (descriptor.get() < 0 || fstat(descriptor.get(), &facts) != 0) {
    return FileError("read", path, errno);
  }
  const std::string context = "cannot read " + Quote(path.string());
  if (!S_ISREG(facts.st_mode)) {
    return BadInput(context, ": it is a folder, pipe or device; give a safetensors file");
  }
  const auto size = static_cast<size_t>(facts.st_size);
  if (size == 0) return InContext(context, NotSafetensors(""));
  void* address = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor.get(), 0);
  if (address == MAP_FAILED) return FileError("map", path, errno);

  TensorFile file;
  file.path_ = path;
  file.mapping_.reset(static_cast<const std::byte*>(address),
                      [address, size](const std::byte*) { munmap(address, size); });
  auto tensors = Parse({file.mapping_.get(), size});
  RETURN_IF_ERROR(InContext(context, tensors.status()));
  file.tensors_ = *std::move(tensors);
  return file;
}

absl::Status WriteTensorFile(const std::filesystem::path& path,
                             const std::vector<TensorHeading>& headings, TensorSource source) {
  // With the widest types first, every tensor is aligned for its own.
  std::vector<size_t> order(headings.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](size_t i) { return -DataTypeBytes(headings[i].dtype); });
  ASSIGN_OR_RETURN(const std::string header, Header(headings, order));

  const std::string partial = absl::StrCat(path.string(), ".partial-", getpid());
  const FileDescriptor file(open(partial.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
  if (file.get() < 0) return FileError("write", path, errno);
  const absl::Cleanup remove_partial = [&] { unlink(partial.c_str()); };
  RETURN_IF_ERROR(WriteAll(file.get(), std::as_bytes(std::span(header)), path));
  std::vector<std::byte> piece;
  for (const size_t index : order) {
    const int64_t element_bytes = DataTypeBytes(headings[index].dtype);
    const int64_t size = ElementCount(headings[index].shape).value_or(0) * element_bytes;
    for (int64_t done = 0; done < size; done += kPieceBytes) {
      piece.resize(std::min(kPieceBytes, size - done));
      RETURN_IF_ERROR(source(index, done / element_bytes, piece));
      RETURN_IF_ERROR(WriteAll(file.get(), piece, path));
    }
  }
  if (fsync(file.get()) != 0 || rename(partial.c_str(), path.c_str()) != 0) {
    return FileError("write", path, errno);
  }
  return absl::OkStatus();
}

bool SameButForOnes(std::span<const int64_t> a, std::span<const int64_t> b) {
  Shape left(a.begin(), a.end());
  Shape right(b.begin(), b.end());
  std::erase(left, 1);
  std::erase(right, 1);
  return left == right;
}

std::string QuoteSome(std::span<const std::string> names) {
  constexpr size_t kMostShown = 8;
  std::string text;
  for (const std::string& name : names.first(std::min(names.size(), kMostShown))) {
    absl::StrAppend(&text, text.empty() ? "" : ", ", Quote(name));
  }
  if (names.size() > kMostShown)
    absl::StrAppend(&text, " and ", names.size() - kMostShown, " more");
  return text;
}

}  // namespace blockmap
