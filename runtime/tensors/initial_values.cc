#include "runtime/tensors/initial_values.h"

#include <algorithm>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "runtime/checkpoint/folder.h"
#include "transpiler/base/hash.h"
#include "transpiler/base/status.h"
#include "transpiler/base/text.h"

namespace blockmap {
namespace {

absl::Status CheckFits(const StoredTensor& tensor, const Persistable& persistable) {
  if (persistable.dtype.empty()) return BadInput("in the program it is no tensor; leave it out");
  if (DataTypeName(tensor.dtype) != persistable.dtype) {
    return BadInput("it is ", DataTypeName(tensor.dtype), " but the program's is ",
                    persistable.dtype, "; save it with astype('", persistable.dtype, "')");
  }
  if (!SameButForOnes(tensor.shape, persistable.shape)) {
    const Shape reversed(tensor.shape.rbegin(), tensor.shape.rend());
    return BadInput(
        "it is ", ShapeText(tensor.shape), " but the program's is ", ShapeText(persistable.shape),
        reversed == persistable.shape ? "; transpose it" : "; give the weights of this model");
  }
  return absl::OkStatus();
}

// A folder has files of other kinds too, so a missing one is the only sign of a wrong name.
absl::StatusOr<TensorFile> OpenFolder(const std::filesystem::path& folder, const BlockMap& map) {
  if (checkpoint::LooksLikeCheckpoints(folder)) {
    return BadInput(Quote(folder.string()),
                    " is a checkpoint; start from it with --continue-from, ",
                    "or export it for --init");
  }
  std::vector<std::string> names;
  for (const Persistable& each : map.persistables) {
    if (!each.dtype.empty()) names.push_back(each.name);
  }
  ASSIGN_OR_RETURN(TensorFile file, TensorFile::OpenPaddleFolder(folder, names));
  std::vector<std::string> absent;
  for (const Persistable& each : map.persistables) {
    const bool is_needed =
        each.kind == PersistableClass::kParameter || each.kind == PersistableClass::kFrozen;
    if (is_needed && !file.tensors().contains(each.name)) absent.push_back(each.name);
  }
  if (absent.empty()) return file;
  return BadInput("the folder ", Quote(folder.string()), " has no file for ", QuoteSome(absent),
                  "; give a safetensors file, or a folder that save_persistables has written for ",
                  "this program, without `filename`");
}

}  // namespace

absl::StatusOr<TensorFile> OpenInitialValues(const std::filesystem::path& path,
                                             const BlockMap& map) {
  std::error_code no_folder;
  ASSIGN_OR_RETURN(TensorFile file, std::filesystem::is_directory(path, no_folder)
                                        ? OpenFolder(path, map)
                                        : TensorFile::Open(path));
  const std::string context = "the initial values in " + Quote(path.string());
  if (file.tensors().empty()) return BadInput(context, ": the file has no tensors");
  absl::flat_hash_map<absl::string_view, const Persistable*> persistables;
  for (const Persistable& each : map.persistables) persistables[each.name] = &each;

  std::vector<std::string> unknown;
  for (const auto& [name, tensor] : file.tensors()) {
    const auto found = persistables.find(name);
    if (found == persistables.end()) {
      unknown.push_back(name);
    } else if (absl::Status fits = CheckFits(tensor, *found->second); !fits.ok()) {
      return InContext(absl::StrCat(context, ": tensor ", Quote(name)), fits);
    }
  }
  if (unknown.empty()) return file;
  // A misspelt name would otherwise leave its parameter at random values, unnoticed.
  std::vector<std::string> absent;
  for (const Variable& variable : map.variables) {
    if (!file.tensors().contains(variable.name)) absent.push_back(variable.name);
  }
  return BadInput(context, ": the program has no persistable named ", QuoteSome(unknown),
                  "; rename or remove ", unknown.size() == 1 ? "it" : "them",
                  absent.empty() ? "" : ". Parameters that the file lacks: ", QuoteSome(absent));
}

std::string SampledHash(const TensorFile& file) {
  constexpr size_t kSampleBytes = 4096;
  SequenceHash hash;
  for (const auto& [name, tensor] : file.tensors()) {
    const absl::string_view bytes(reinterpret_cast<const char*>(tensor.bytes.data()),
                                  tensor.bytes.size());
    hash.Add(name)
        .Add(bytes.substr(0, kSampleBytes))
        .Add(bytes.substr(bytes.size() / 2, kSampleBytes));
  }
  return HashText(hash.value());
}

std::string DescribeStart(uint64_t seed, const std::optional<TensorFile>& initial_values) {
  if (!initial_values) return absl::StrCat("--seed ", seed, " and no --init");
  return absl::StrCat("--seed ", seed, " and an --init with the hash ",
                      SampledHash(*initial_values));
}

}  // namespace blockmap
