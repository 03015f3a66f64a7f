#include "runtime/trainer/weights.h"

#include <unistd.h>

#include <cerrno>
#include <deque>
#include <functional>

#include "absl/algorithm/container.h"
#include "base/files.h"
#include "base/status.h"
#include "plan/keys.h"
#include "runtime/tensors/safetensors.h"

namespace blockmap {
namespace {

// Fills `to` with a tensor's bytes from `start`.
using Source = std::function<absl::Status(int64_t start, std::span<std::byte> to)>;

Source FromMemory(std::span<const std::byte> bytes) {
  return [bytes](int64_t start, std::span<std::byte> to) {
    absl::c_copy(bytes.subspan(start, to.size()), to.data());
    return absl::OkStatus();
  };
}

Source FromKeys(Client& client, int variable, std::span<const int64_t> keys) {
  const Variable& table = client.map().variables[variable];
  const int64_t row_bytes = table.row_elements() * table.element_bytes();
  return [=, &client](int64_t start, std::span<std::byte> to) {
    const int64_t skipped = start % row_bytes;
    const int64_t count = (skipped + std::ssize(to) + row_bytes - 1) / row_bytes;
    std::vector<std::byte> rows(count * row_bytes);
    RETURN_IF_ERROR(client.ReadRows(variable, keys.subspan(start / row_bytes, count), rows));
    return FromMemory(rows)(skipped, to);
  };
}

}  // namespace

absl::Status CheckWeightsCanBeWritten(const std::filesystem::path& path) {
  std::error_code absent;
  if (std::filesystem::is_directory(path, absent)) return FileError("write", path, EISDIR);
  const std::filesystem::path folder = path.parent_path() / ".";
  return access(folder.c_str(), W_OK) == 0 ? absl::OkStatus() : FileError("write", path, errno);
}

absl::Status WriteWeights(const std::filesystem::path& path, Client& client, const Scope& scope) {
  std::vector<TensorHeading> headings;
  std::vector<Source> sources;
  std::deque<std::vector<int64_t>> key_lists;
  for (const Persistable& persistable : client.map().persistables) {
    const std::string& name = persistable.name;
    const std::optional<DataType> dtype = DataTypeNamed(persistable.dtype);
    const absl::StatusOr<int> served = client.Find(name);
    const auto own = scope.find(name);
    if (dtype && served.ok() && client.map().variables[*served].hashing) {
      ASSIGN_OR_RETURN(key_lists.emplace_back(), client.ReadKeys(*served));
      const std::span<const int64_t> keys = key_lists.back();
      headings.push_back({name + kKeysSuffix, proto::VarType::INT64, {std::ssize(keys)}});
      sources.push_back(FromMemory(std::as_bytes(keys)));
      headings.push_back({name, *dtype, {std::ssize(keys), persistable.shape[1]}});
      sources.push_back(FromKeys(client, *served, keys));
    } else if (dtype && served.ok()) {
      headings.push_back({name, *dtype, persistable.shape});
      sources.emplace_back(
          [&, unit = DataTypeBytes(*dtype)](int64_t start, std::span<std::byte> to) {
            return client.Read(name, start / unit, to);
          });
    } else if (own != scope.end() && own->second.has_value() && persistable.updates == 0) {
      headings.push_back({name, own->second.dtype(), own->second.shape()});
      sources.push_back(FromMemory(own->second.bytes()));
    }
  }
  return WriteTensorFile(path, headings,
                         [&](size_t index, int64_t offset, std::span<std::byte> to) {
                           return sources[index](offset * DataTypeBytes(headings[index].dtype), to);
                         });
}

}  // namespace blockmap
