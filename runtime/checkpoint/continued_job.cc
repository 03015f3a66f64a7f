#include "runtime/checkpoint/continued_job.h"

#include <deque>
#include <nlohmann/json.hpp>
#include <set>

#include "base/status.h"
#include "runtime/checkpoint/reader.h"

namespace blockmap::checkpoint {
namespace {

using Tensors = std::map<std::string, StoredTensor>;

absl::StatusOr<TensorFile> FileOf(const Tensors& tensors) {
  if (tensors.empty()) return TensorFile();
  ASSIGN_OR_RETURN(std::string bytes, TensorFileBytes(tensors, /*notes=*/""));
  return TensorFile::FromBytes(std::move(bytes));
}

}  // namespace

absl::Status CarryStatesOver(const std::filesystem::path& path, const Manifest& manifest,
                             const BlockMap& map, const ModelChanges& changes,
                             const Continuation& continuation, JobRecord& job) {
  nlohmann::json origins = nlohmann::json::object();
  for (const auto& [name, origin] : continuation.origins) {
    origins[name] = {origin.name, origin.elements};
  }
  const std::string text = nlohmann::json{
      {"origins", origins},
      {"log", continuation.changed},
      {"renames", changes.renames},
      {"left_out",
       changes.left_out}}.dump();
  Tensors frozen;
  Tensors own = {{kOriginsTensor,
                  {proto::VarType::UINT8, {std::ssize(text)}, std::as_bytes(std::span(text))}}};
  std::set<std::string> served;
  for (const Variable& variable : map.variables) served.insert(variable.name);
  // They are read by the manifest, since pservers may have held them in the earlier model.
  Reader reader(path, manifest);
  std::deque<std::vector<std::byte>> memory;
  for (const Persistable& each : map.persistables) {
    const auto origin = continuation.origins.find(each.name);
    const bool is_frozen = each.kind == PersistableClass::kFrozen;
    if (origin == continuation.origins.end() || served.contains(each.name) ||
        !(is_frozen || each.kind == PersistableClass::kTrainer)) {
      continue;
    }
    const SavedTensor& saved = manifest.tensors.at(origin->second.name);
    RETURN_IF_ERROR(reader.Read(saved, 0, memory.emplace_back(saved.bytes())));
    (is_frozen ? frozen : own)[each.name] = {saved.dtype, saved.shape, memory.back()};
  }
  ASSIGN_OR_RETURN(job.frozen, FileOf(frozen));
  for (TrainerRecord& trainer : job.trainers) {
    Tensors tensors = own;
    for (const auto& [saved_name, tensor] : trainer.state.tensors()) {
      const std::optional<std::string> name = NameInModel(saved_name, changes);
      if (!name || saved_name == kOriginsTensor) continue;
      // What no plan names, such as a script's own state, goes along.
      if (!manifest.tensors.contains(saved_name)) {
        tensors.try_emplace(*name, tensor);
      } else if (own.contains(*name) && continuation.origins.at(*name).name == saved_name) {
        tensors[*name] = tensor;
      }
    }
    ASSIGN_OR_RETURN(trainer.state, FileOf(tensors));
  }
  return absl::OkStatus();
}

}  // namespace blockmap::checkpoint
