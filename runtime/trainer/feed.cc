#include "runtime/trainer/feed.h"

#include <algorithm>
#include <cstring>

#include "absl/algorithm/container.h"
#include "base/status.h"
#include "base/text.h"
#include "runtime/executor/elements.h"
#include "runtime/tensors/stored_type.h"

namespace blockmap {
namespace {

// The shape of one sample as the program takes it, if the file's is that one.
std::optional<Shape> SampleShape(std::span<const int64_t> declared,
                                 std::span<const int64_t> stored) {
  if (ElementCount(declared)) {
    if (!SameButForOnes(declared, stored)) return std::nullopt;
    return Shape(declared.begin(), declared.end());
  }
  const auto fits = [](int64_t wanted, int64_t size) { return wanted < 0 || wanted == size; };
  if (!std::ranges::equal(declared, stored, fits)) return std::nullopt;
  return Shape(stored.begin(), stored.end());
}

template <typename Integer>
Integer LoadUnaligned(const std::byte* bytes) {
  Integer value = 0;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

}  // namespace

std::string Feed::Context() const { return "the data in " + Quote(file_.path().string()); }

absl::StatusOr<Feed> Feed::Open(const std::filesystem::path& path,
                                const std::vector<ProgramInput>& inputs) {
  Feed feed;
  ASSIGN_OR_RETURN(feed.file_, TensorFile::Open(path));
  RETURN_IF_ERROR(InContext(feed.Context(), feed.AddColumns(inputs)));
  return feed;
}

absl::StatusOr<Feed::Column> Feed::Fit(const ProgramInput& input, const StoredTensor& tensor) {
  if (tensor.dtype != input.dtype) {
    return BadInput("it is ", StoredTypeText(tensor), " but the program takes ",
                    DataTypeName(input.dtype), "; save it with astype('", DataTypeName(input.dtype),
                    "')");
  }
  Column column = {input, tensor.bytes};
  if (ElementCount(input.shape) == 1 && ElementCount(tensor.shape) == 1) {
    column.per_sample = false;
    return column;
  }
  if (input.goes_to_pservers || input.shape.empty()) {
    return BadInput("it is ", ShapeText(tensor.shape), " but the program takes one number");
  }
  const std::span<const int64_t> declared = std::span(input.shape).subspan(1);
  const std::optional<Shape> sample =
      tensor.shape.empty() ? std::nullopt
                           : SampleShape(declared, std::span(tensor.shape).subspan(1));
  if (!sample) {
    std::string wanted = "[samples";
    for (const int64_t size : declared) wanted += size < 0 ? ", any" : absl::StrCat(", ", size);
    return BadInput("it is ", ShapeText(tensor.shape), " but the program takes ", wanted, "]");
  }
  absl::c_copy(*sample, column.input.shape.begin() + 1);
  return column;
}

absl::Status Feed::AddColumns(const std::vector<ProgramInput>& inputs) {
  const auto& tensors = file_.tensors();
  std::vector<std::string> absent;
  for (const ProgramInput& input : inputs) {
    if (!tensors.contains(input.name)) absent.push_back(input.name);
  }
  if (!absent.empty()) {
    std::vector<std::string> present;
    present.reserve(tensors.size());
    for (const auto& entry : tensors) present.push_back(entry.first);
    return BadInput("it has no tensor for the program's input", absent.size() == 1 ? " " : "s ",
                    QuoteSome(absent), "; it has ", present.empty() ? "none" : QuoteSome(present));
  }
  const ProgramInput* first = nullptr;
  for (const ProgramInput& input : inputs) {
    const StoredTensor& tensor = tensors.at(input.name);
    absl::StatusOr<Column> column = Fit(input, tensor);
    if (!column.ok()) return InContext("tensor " + Quote(input.name), column.status());
    columns_.push_back(*std::move(column));
    if (!columns_.back().per_sample) continue;
    if (first == nullptr) {
      first = &input;
      samples_ = tensor.shape[0];
    } else if (tensor.shape[0] != samples_) {
      return BadInput(Quote(first->name), " has ", Counted(samples_, "sample"), " but ",
                      Quote(input.name), " has ", tensor.shape[0],
                      "; give each tensor a row for every sample");
    }
  }
  if (first == nullptr) return BadInput("the program has no input that takes samples");
  return absl::OkStatus();
}

absl::Status Feed::CheckRanges(const Column& column, int64_t count) const {
  const DataType dtype = column.input.dtype;
  if (!column.per_sample || (dtype != proto::VarType::INT64 && dtype != proto::VarType::INT32)) {
    return absl::OkStatus();  // The op that takes them checks them too.
  }
  const int element_bytes = DataTypeBytes(dtype);
  const int64_t per_sample = std::ssize(column.bytes) / element_bytes / samples_;
  for (const IndexRange& range : column.input.ranges) {
    for (int64_t i = 0; i < count * per_sample; ++i) {
      const std::byte* element = column.bytes.data() + i * element_bytes;
      const int64_t value = dtype == proto::VarType::INT64 ? LoadUnaligned<int64_t>(element)
                                                           : LoadUnaligned<int32_t>(element);
      if ((value >= 0 && value < range.count) || value == range.exempt) continue;
      return BadInput("tensor ", Quote(column.input.name), " has ", value, " in row ",
                      i / per_sample, ", which is out of range: the ", range.of, " are 0 to ",
                      range.count - 1);
    }
  }
  return absl::OkStatus();
}

absl::Status Feed::CheckRanges(int64_t count) const {
  if (count == 0) return absl::OkStatus();
  for (const Column& column : columns_) {
    RETURN_IF_ERROR(InContext(Context(), CheckRanges(column, count)));
  }
  return absl::OkStatus();
}

void Feed::LoadColumn(Column& column, std::span<const int64_t> rows, Tensor& tensor) const {
  if (rows.empty()) return;
  if (column.per_sample) column.input.shape[0] = std::ssize(rows);
  tensor.Resize(column.input.dtype, column.input.shape);
  auto* next = tensor.data<std::byte>();
  if (!column.per_sample) {
    absl::c_copy(column.bytes, next);
    return;
  }
  const int64_t row_bytes = std::ssize(column.bytes) / samples_;
  for (const int64_t row : rows) {
    next = std::copy_n(column.bytes.data() + row * row_bytes, row_bytes, next);
  }
}

void Feed::Load(std::span<const int64_t> rows, Scope& scope) {
  for (Column& column : columns_) LoadColumn(column, rows, scope[column.input.name]);
}

void Feed::LoadKnown(std::span<const int64_t> rows, Scope& scope) {
  for (Column& column : columns_) {
    const auto found = scope.find(column.input.name);
    if (found != scope.end()) LoadColumn(column, rows, found->second);
  }
}

}  // namespace blockmap
