#include "runtime/trainer/weights.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "runtime/tensors/safetensors.h"
#include "transpiler/base/files.h"

namespace blockmap {

absl::Status CheckWeightsCanBeWritten(const std::filesystem::path& path) {
  std::error_code absent;
  if (std::filesystem::is_directory(path, absent)) return FileError("write", path, EISDIR);
  const std::filesystem::path folder = path.parent_path() / ".";
  return access(folder.c_str(), W_OK) == 0 ? absl::OkStatus() : FileError("write", path, errno);
}

absl::Status WriteWeights(const std::filesystem::path& path, Client& client, const Scope& scope) {
  std::vector<TensorHeading> headings;
  std::vector<const Tensor*> kept;  // Null for what pservers serve.
  for (const Persistable& persistable : client.map().persistables) {
    const std::optional<DataType> dtype = DataTypeNamed(persistable.dtype);
    const auto own = scope.find(persistable.name);
    if (dtype && client.Find(persistable.name).ok()) {
      headings.push_back({persistable.name, *dtype, persistable.shape});
      kept.push_back(nullptr);
    } else if (own != scope.end() && own->second.has_value() && persistable.updates == 0) {
      headings.push_back({persistable.name, own->second.dtype(), own->second.shape()});
      kept.push_back(&own->second);
    }
  }
  return WriteTensorFile(
      path, headings, [&](size_t index, int64_t offset, std::span<std::byte> to) {
        const Tensor* tensor = kept[index];
        if (tensor == nullptr) return client.Read(headings[index].name, offset, to);
        std::copy_n(tensor->data<std::byte>() + offset * DataTypeBytes(tensor->dtype()), to.size(),
                    to.data());
        return absl::OkStatus();
      });
}

}  // namespace blockmap
