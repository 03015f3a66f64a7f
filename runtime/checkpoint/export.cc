#include "runtime/checkpoint/export.h"

#include <algorithm>
#include <deque>

#include "base/status.h"
#include "base/text.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/checkpoint/table_export.h"
#include "runtime/tensors/paddle_files.h"

namespace blockmap::checkpoint {

namespace {

namespace fs = std::filesystem;

absl::Status CheckTables(const ExportOptions& options, const Manifest& manifest,
                         const Manifest& earlier) {
  if (!options.since.empty() && manifest.tables.empty()) {
    return BadInput("--since is for hashed tables, and the checkpoint has none");
  }
  for (const auto& [name, table] : manifest.tables) {
    if (options.for_paddle) {
      return BadInput("Paddle's files have no form for the hashed table ", Quote(name),
                      "; leave out --format");
    }
    const auto same = earlier.tables.find(name);
    if (!options.since.empty() && (same == earlier.tables.end() || !same->second.IsLike(table))) {
      return BadInput("the checkpoint of --since is of another model: it has no such table as ",
                      Quote(name));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::string> Export(const ExportOptions& options) {
  if (options.out.empty()) return BadInput("--out is empty");
  ASSIGN_OR_RETURN(const fs::path path, Locate(options.checkpoint));
  const absl::StatusOr<Manifest> manifest = ReadManifest(path);
  RETURN_IF_ERROR(NamingCheckpoint(path, manifest.status()));
  std::error_code absent;
  if (fs::exists(options.out.parent_path() / kManifestFile, absent) &&
      ReadManifest(options.out.parent_path()).ok()) {
    return BadInput("--out ", Quote(options.out.string()), " is inside a checkpoint; name a place ",
                    "outside it");
  }
  if (!options.for_paddle && fs::is_directory(options.out, absent)) {
    return BadInput("--out ", Quote(options.out.string()),
                    " is a folder; name a file, or add --format paddle");
  }
  std::vector<TensorHeading> headings;
  std::vector<const SavedTensor*> tensors;
  int64_t bytes = 0;
  for (const auto& [name, tensor] : manifest->tensors) {
    const bool is_state =
        tensor.kind == PersistableClass::kState || tensor.kind == PersistableClass::kReplicated;
    if (is_state && !options.with_state && !options.for_paddle) continue;
    headings.push_back({name, tensor.dtype, tensor.shape});
    tensors.push_back(&tensor);
    bytes += tensor.bytes();
  }
  std::optional<TableExport::Source> since;
  absl::StatusOr<Manifest> earlier = Manifest();
  if (!options.since.empty()) {
    ASSIGN_OR_RETURN(const fs::path earlier_path, Locate(options.since));
    RETURN_IF_ERROR(
        NamingCheckpoint(earlier_path, (earlier = ReadManifest(earlier_path)).status()));
    since = {earlier_path, &*earlier};
  }
  RETURN_IF_ERROR(CheckTables(options, *manifest, *earlier));
  std::deque<TableExport> tables;
  std::vector<std::pair<TableExport*, size_t>> table_tensors;
  for (const auto& each : manifest->tables) {
    TableExport& table = tables.emplace_back(each.first, options.with_state,
                                             TableExport::Source{path, &*manifest}, since);
    ASSIGN_OR_RETURN(const std::vector<TensorHeading> own, table.Headings());
    for (size_t index = 0; index < own.size(); ++index) {
      headings.push_back(own[index]);
      table_tensors.emplace_back(&table, index);
      bytes += *ElementCount(own[index].shape) * DataTypeBytes(own[index].dtype);
    }
  }
  Reader reader(path, *manifest);
  const auto source = [&](size_t index, int64_t offset_elements, std::span<std::byte> values) {
    if (index < tensors.size()) {
      return NamingCheckpoint(path, reader.Read(*tensors[index], offset_elements, values));
    }
    const std::pair<TableExport*, size_t>& part = table_tensors[index - tensors.size()];
    return part.first->Fill(part.second, offset_elements * DataTypeBytes(headings[index].dtype),
                            values);
  };
  RETURN_IF_ERROR(
      (options.for_paddle ? WritePaddleFolder : WriteTensorFile)(options.out, headings, source));
  return absl::StrCat("Wrote ", Counted(std::ssize(headings), "variable"), " (", BytesText(bytes),
                      ") of step ", manifest->step, " to ", QuoteIfOdd(options.out.string()), "\n");
}

}  // namespace blockmap::checkpoint
