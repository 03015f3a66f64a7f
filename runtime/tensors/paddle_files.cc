#include "runtime/tensors/paddle_files.h"

#include <algorithm>
#include <cstring>

#include "absl/algorithm/container.h"
#include "absl/strings/str_split.h"
#include "base/status.h"
#include "base/text.h"
#include "runtime/tensors/mapped_file.h"

namespace blockmap {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kMaxLodLevels = 256;
constexpr size_t kMaxDescriptionBytes = 1024;

// Once it has run past the end, it gives zeros and empty spans.
class Cursor {
 public:
  explicit Cursor(std::span<const std::byte> bytes) : rest_(bytes) {}

  std::span<const std::byte> Take(uint64_t count) {
    is_past_end_ |= count > rest_.size();
    if (is_past_end_) return {};
    return std::exchange(rest_, rest_.subspan(count)).first(count);
  }
  template <typename T>
  T Number() {
    T number = 0;
    absl::c_copy(Take(sizeof(T)), reinterpret_cast<std::byte*>(&number));
    return number;
  }
  bool is_past_end() const { return is_past_end_; }

 private:
  std::span<const std::byte> rest_;
  bool is_past_end_ = false;
};

std::string PaddleHeader(const TensorHeading& heading) {
  proto::VarType::Tensor description;
  description.set_data_type(heading.dtype);
  description.mutable_dims()->Add(heading.shape.begin(), heading.shape.end());
  const std::string text = description.SerializeAsString();
  const auto size = static_cast<uint32_t>(text.size());
  // Two versions and the count of LoD levels, all zero.
  return absl::StrCat(std::string(16, '\0'),
                      absl::string_view(reinterpret_cast<const char*>(&size), sizeof size), text);
}

// Paddle makes a folder of what comes before a slash.
absl::Status CheckIsFileName(const std::string& name) {
  for (const absl::string_view part : absl::StrSplit(name, '/')) {
    if (part.empty() || part == "." || part == ".." || part.find('\0') != absl::string_view::npos) {
      return BadInput("no file of a folder can be named ", Quote(name), "; use safetensors");
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<StoredTensor> ParsePaddleTensor(std::span<const std::byte> file) {
  Cursor cursor(file);
  uint32_t versions = cursor.Number<uint32_t>();
  const auto levels = cursor.Number<uint64_t>();
  for (uint64_t level = 0; level < std::min(levels, kMaxLodLevels); ++level) {
    cursor.Take(cursor.Number<uint64_t>());
  }
  versions |= cursor.Number<uint32_t>();
  const std::span<const std::byte> text = cursor.Take(cursor.Number<uint32_t>());
  proto::VarType::Tensor description;
  const bool has_header =
      versions == 0 && levels <= kMaxLodLevels && !cursor.is_past_end() &&
      text.size() <= kMaxDescriptionBytes &&
      description.ParsePartialFromArray(text.data(), static_cast<int>(text.size()));
  StoredTensor tensor = {description.data_type(),
                         {description.dims().begin(), description.dims().end()}};
  const std::optional<int64_t> elements = ElementCount(tensor.shape);
  if (!has_header || !description.has_data_type() || !elements ||
      DataTypeBytes(tensor.dtype) == 0) {
    return BadInput("it is not a dense tensor as Paddle's save_persistables writes one");
  }
  // Bytes may be left over: Fluid's trainers write a split parameter's beta power once a block.
  tensor.bytes = cursor.Take(*elements * DataTypeBytes(tensor.dtype));
  if (cursor.is_past_end()) return BadInput("it ends before its values do; copy or save it again");
  return tensor;
}

absl::StatusOr<TensorFile> TensorFile::OpenPaddleFolder(const fs::path& folder,
                                                        std::span<const std::string> names) {
  TensorFile file;
  file.path_ = folder;
  for (const std::string& name : names) {
    const fs::path path = folder / name;
    if (std::error_code absent; !CheckIsFileName(name).ok() || !fs::exists(path, absent)) continue;
    ASSIGN_OR_RETURN(const MappedFile mapped, MapFile(path, "a file for each variable"));
    absl::StatusOr<StoredTensor> tensor = ParsePaddleTensor(mapped.bytes);
    RETURN_IF_ERROR(InContext("cannot read " + Quote(path.string()), tensor.status()));
    file.memory_.push_back(mapped.memory);
    file.tensors_[name] = *std::move(tensor);
  }
  return file;
}

absl::Status WritePaddleFolder(const fs::path& folder, const std::vector<TensorHeading>& headings,
                               TensorSource source) {
  for (const TensorHeading& heading : headings) RETURN_IF_ERROR(CheckIsFileName(heading.name));
  if (std::error_code absent; fs::exists(folder, absent) &&
                              !(fs::is_directory(folder, absent) && fs::is_empty(folder, absent))) {
    return BadInput(Quote(folder.string()), " is there already; name a new or empty folder");
  }
  FileSystem& disk = FileSystem::Real();
  return WriteWhole(folder, [&](const fs::path& partial) -> absl::Status {
    RETURN_IF_ERROR(disk.CreateFolder(partial));
    for (size_t index = 0; index < headings.size(); ++index) {
      const fs::path path = partial / headings[index].name;
      const std::string header = PaddleHeader(headings[index]);
      RETURN_IF_ERROR(disk.CreateFolder(path.parent_path()));
      ASSIGN_OR_RETURN(const std::unique_ptr<WritableFile> file, disk.Create(path));
      RETURN_IF_ERROR(file->Write(std::as_bytes(std::span(header))));
      RETURN_IF_ERROR(WriteTensorValues(headings[index], index, source, *file));
      RETURN_IF_ERROR(file->Close(/*sync=*/true));
    }
    return disk.SyncFolder(partial);
  });
}

}  // namespace blockmap
