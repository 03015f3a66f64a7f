#include "runtime/reading/mapped_export.h"

#include <algorithm>

#include "base/status.h"
#include "base/text.h"
#include "runtime/tensors/mapped_file.h"

namespace blockmap::reading {
namespace {

constexpr size_t kMinBytesInHugePages = size_t{8} << 20;

absl::Status Naming(const std::filesystem::path& path, const absl::Status& status) {
  if (status.ok()) return status;
  if (!absl::IsDataLoss(status))
    return BadInput(Quote(path.string()), " cannot be used: ", status.message());
  return BadInput(Quote(path.string()), " is damaged: ", status.message(),
                  "; export or copy it again");
}

absl::StatusOr<std::vector<int64_t>> IdsIn(const TensorFile& file, const std::string& name,
                                           bool are_keys) {
  const auto found = file.tensors().find(name);
  if (found == file.tensors().end() || found->second.dtype != proto::VarType::INT64) {
    return absl::DataLossError("it lacks " + Quote(name));
  }
  const std::span<const std::byte> bytes = found->second.bytes;
  std::vector<int64_t> ids(bytes.size() / sizeof(int64_t));
  std::ranges::copy(bytes, reinterpret_cast<std::byte*>(ids.data()));
  if (are_keys) std::ranges::transform(ids, ids.begin(), CodeOfKey);
  return ids;
}

absl::StatusOr<Variable> Mapped(const TensorFile& file, const std::string& name,
                                const Variable::Description& description) {
  const int64_t width = Variable(name, description, {}).width();
  ASSIGN_OR_RETURN(RowArray rows, RowArray::Map(file, name, description.dtype, width,
                                                description.is_hashed ? name + kKeysSuffix : ""));
  if (!description.is_hashed && file.tensors().at(name).shape != description.shape) {
    return absl::DataLossError(Quote(name) + " has another shape than its metadata says");
  }
  return Variable(name, description, std::move(rows));
}

absl::StatusOr<Variable> Changed(const TensorFile& file, const std::string& name,
                                 const Variable::Description& description, const Step& loaded) {
  ASSIGN_OR_RETURN(const Variable* const earlier, loaded.Find(name));
  const Variable::Description& was = earlier->description();
  if (was.dtype != description.dtype || was.shape != description.shape ||
      was.is_hashed != description.is_hashed) {
    return BadInput("its ", Quote(name), " is of another model than the one that is loaded");
  }
  const bool is_hashed = description.is_hashed;
  checkpoint::RowSet rows;
  ASSIGN_OR_RETURN(rows.ids, IdsIn(file, name + (is_hashed ? kKeysSuffix : kIdsSuffix), is_hashed));
  if (is_hashed) {
    ASSIGN_OR_RETURN(rows.removed, IdsIn(file, name + kEvictedSuffix, true));
  }
  ASSIGN_OR_RETURN(const RowArray values, RowArray::Map(file, is_hashed ? name : name + kRowsSuffix,
                                                        description.dtype, earlier->width()));
  if (values.size() != std::ssize(rows.ids))
    return absl::DataLossError("its rows of " + Quote(name) + " do not add up");
  std::byte* const out = rows.columns.emplace_back(values.size() * earlier->row_bytes()).data();
  for (int64_t i = 0; i < values.size(); ++i) values.Read(i, out + i * earlier->row_bytes());
  Variable next = earlier->Next(description);
  RETURN_IF_ERROR(next.Change(rows));
  return next;
}

absl::Status CheckFollows(const checkpoint::ExportNotes& delta, const Step* loaded) {
  const checkpoint::StepId& since = *delta.since;
  if (loaded != nullptr && loaded->id() == since) return absl::OkStatus();
  const std::string own =
      absl::StrCat("it has only what changed from step ", since.step, " to step ", delta.step.step);
  if (loaded == nullptr) {
    return BadInput(own, "; first load a whole export of step ", since.step,
                    ", or export without --since");
  }
  if (loaded->id().step == since.step)
    return BadInput(own, " of another run than the one that is loaded");
  return BadInput(own, ", and step ", loaded->id().step,
                  " is loaded; apply the deltas in order, or load a whole export");
}

absl::StatusOr<std::shared_ptr<const Step>> MakeStep(const ExportFile& file, const Step* loaded) {
  const checkpoint::ExportNotes& notes = file.notes;
  if (notes.since) RETURN_IF_ERROR(CheckFollows(notes, loaded));
  Step::Variables variables;
  for (const auto& [name, table] : notes.tables) {
    const bool is_change =
        notes.since && (table.is_hashed || !file.tensors.tensors().contains(name));
    ASSIGN_OR_RETURN(Variable variable, is_change ? Changed(file.tensors, name, table, *loaded)
                                                  : Mapped(file.tensors, name, table));
    variables.emplace(name, std::move(variable));
  }
  for (const auto& [name, tensor] : file.tensors.tensors()) {
    // The others are parts or the state of tables.
    const size_t mark = name.find('@');
    if (notes.tables.contains(name.substr(0, mark)) || notes.tables.contains(name) ||
        tensor.bytes.empty() || tensor.dtype == proto::VarType::RAW) {
      continue;
    }
    ASSIGN_OR_RETURN(Variable variable, Mapped(file.tensors, name, {tensor.dtype, tensor.shape}));
    variables.emplace(name, std::move(variable));
  }
  return Step::Make(notes.step, std::move(variables), notes.since ? loaded : nullptr);
}

}  // namespace

absl::StatusOr<std::optional<ExportFile>> ExportFile::Open(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(TensorFile tensors, TensorFile::Open(path));
  for (const auto& each : tensors.tensors()) {
    if (each.second.bytes.size() >= kMinBytesInHugePages) AskForHugePages(each.second.bytes);
  }
  absl::StatusOr<std::optional<checkpoint::ExportNotes>> notes =
      checkpoint::ReadExportNotes(tensors, /*checks_values=*/true);
  RETURN_IF_ERROR(Naming(path, notes.status()));
  if (!*notes) return std::nullopt;
  return ExportFile{std::move(tensors), **std::move(notes)};
}

absl::StatusOr<std::shared_ptr<const Step>> StepOf(const ExportFile& file, const Step* loaded) {
  absl::StatusOr<std::shared_ptr<const Step>> step = MakeStep(file, loaded);
  RETURN_IF_ERROR(Naming(file.tensors.path(), step.status()));
  return step;
}

}  // namespace blockmap::reading
