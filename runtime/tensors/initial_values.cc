#include "runtime/tensors/initial_values.h"

#include <algorithm>
#include <vector>

#include "absl/container/flat_hash_map.h"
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

}  // namespace

absl::StatusOr<TensorFile> OpenInitialValues(const std::filesystem::path& path,
                                             const BlockMap& map) {
  ASSIGN_OR_RETURN(TensorFile file, TensorFile::Open(path));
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

std::string DescribeStart(uint64_t seed, const std::optional<TensorFile>& initial_values) {
  if (!initial_values) return absl::StrCat("--seed ", seed, " and no --init");
  constexpr size_t kSampleBytes = 4096;
  SequenceHash hash;
  for (const auto& [name, tensor] : initial_values->tensors()) {
    const absl::string_view bytes(reinterpret_cast<const char*>(tensor.bytes.data()),
                                  tensor.bytes.size());
    hash.Add(name)
        .Add(bytes.substr(0, kSampleBytes))
        .Add(bytes.substr(bytes.size() / 2, kSampleBytes));
  }
  return absl::StrCat("--seed ", seed, " and an --init with the hash ", HashText(hash.value()));
}

}  // namespace blockmap
