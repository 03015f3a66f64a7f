#include "runtime/checkpoint/export.h"

#include <algorithm>

#include "runtime/checkpoint/folder.h"
#include "runtime/checkpoint/reader.h"
#include "runtime/tensors/paddle_files.h"
#include "transpiler/base/status.h"
#include "transpiler/base/text.h"

namespace blockmap::checkpoint {

namespace fs = std::filesystem;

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
  Reader reader(path, *manifest);
  const auto source = [&](size_t index, int64_t offset_elements, std::span<std::byte> values) {
    return NamingCheckpoint(path, reader.Read(*tensors[index], offset_elements, values));
  };
  RETURN_IF_ERROR(
      (options.for_paddle ? WritePaddleFolder : WriteTensorFile)(options.out, headings, source));
  return absl::StrCat("Wrote ", Counted(std::ssize(headings), "variable"), " (", BytesText(bytes),
                      ") of step ", manifest->step, " to ", QuoteIfOdd(options.out.string()), "\n");
}

}  // namespace blockmap::checkpoint
