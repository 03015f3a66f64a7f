#include "runtime/checkpoint/initial_values.h"

#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "base/hash.h"
#include "base/status.h"
#include "base/text.h"
#include "plan/keys.h"
#include "runtime/checkpoint/export_notes.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/tensors/stored_type.h"

namespace blockmap {
namespace {

absl::Status CheckFits(const StoredTensor& tensor, const Persistable& persistable) {
  if (persistable.dtype.empty()) return BadInput("in the program it is no tensor; leave it out");
  if (DataTypeName(tensor.dtype) != persistable.dtype) {
    return BadInput("it is ", StoredTypeText(tensor), " but the program's is ", persistable.dtype,
                    "; save it with astype('", persistable.dtype, "')");
  }
  if (!SameButForOnes(tensor.shape, persistable.shape)) {
    const Shape reversed(tensor.shape.rbegin(), tensor.shape.rend());
    return BadInput(
        "it is ", ShapeText(tensor.shape), " but the program's is ", ShapeText(persistable.shape),
        reversed == persistable.shape ? "; transpose it" : "; give the weights of this model");
  }
  return absl::OkStatus();
}

// The keys of a hashed table, and for each a row of the table and perhaps of its state.
absl::Status CheckKeys(const TensorFile& file, const Variable& table,
                       const std::vector<const Persistable*>& with_state,
                       absl::flat_hash_set<std::string>& checked) {
  const std::string keys_name = table.name + kKeysSuffix;
  const auto keys = file.tensors().find(keys_name);
  const bool has_keys = keys != file.tensors().end();
  if (has_keys && (keys->second.dtype != proto::VarType::INT64 || keys->second.shape.size() != 1 ||
                   !file.tensors().contains(table.name))) {
    return BadInput(Quote(keys_name), " must be a vector of int64, with rows in ",
                    Quote(table.name));
  }
  if (file.tensors().contains(table.name + kEvictedSuffix)) {
    return BadInput("it has only what changed in ", Quote(table.name), "; export without --since");
  }
  checked.insert(keys_name);
  for (const Persistable* persistable : with_state) {
    const Persistable& each = *persistable;
    const auto rows = file.tensors().find(each.name);
    if (rows == file.tensors().end()) continue;
    if (!has_keys)
      return BadInput(Quote(table.name), " is hashed; give its keys as ", Quote(keys_name));
    const bool is_row_wise =
        each.name != table.name && rows->second.shape == Shape{keys->second.shape[0], 1};
    Persistable wanted = each;
    wanted.shape = {keys->second.shape[0], is_row_wise ? 1 : table.row_elements()};
    RETURN_IF_ERROR(InContext("tensor " + Quote(each.name), CheckFits(rows->second, wanted)));
    checked.insert(each.name);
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
  absl::flat_hash_set<absl::string_view> hashed;
  for (const Variable& variable : map.variables) {
    if (variable.hashing) hashed.insert(variable.name);
  }
  for (const Persistable& each : map.persistables) {
    const bool is_needed =
        (each.kind == PersistableClass::kParameter || each.kind == PersistableClass::kFrozen) &&
        !hashed.contains(each.name);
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
  const absl::StatusOr<std::optional<checkpoint::ExportNotes>> notes =
      checkpoint::ReadExportNotes(file, /*checks_values=*/false);
  if (!notes.ok()) return BadInput(context, ": ", notes.status().message());
  if (*notes && (*notes)->since)
    return BadInput(context, ": it has only what changed; export without --since");
  absl::flat_hash_map<absl::string_view, const Persistable*> persistables;
  absl::flat_hash_map<absl::string_view, std::vector<const Persistable*>> with_state;
  for (const Persistable& each : map.persistables) {
    persistables[each.name] = &each;
    with_state[each.parameter.empty() ? each.name : each.parameter].push_back(&each);
  }

  absl::flat_hash_set<std::string> of_hashed_tables;
  for (const Variable& variable : map.variables) {
    if (!variable.hashing) continue;
    RETURN_IF_ERROR(
        InContext(context, CheckKeys(file, variable, with_state[variable.name], of_hashed_tables)));
  }
  std::vector<std::string> unknown;
  for (const auto& [name, tensor] : file.tensors()) {
    if (of_hashed_tables.contains(name)) continue;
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
