#include "runtime/checkpoint/step_id.h"

#include <algorithm>

#include "base/hash.h"
#include "base/status.h"
#include "base/text.h"

namespace blockmap::checkpoint {
namespace {

// Deltas name these hashes, so they can change only with the format's version.
constexpr int64_t kSampledStrides = 4;
constexpr size_t kSampledKeys = 4096;

absl::Status AddSample(const Source& source, const std::string& name, SequenceHash& hash) {
  RowReader reader(source, name, /*with_state=*/false);
  const int64_t strides = (reader.size() - 1) / reader.stride() + 1;
  const int64_t gap = reader.is_hashed() ? 1 : (strides - 1) / kSampledStrides + 1;
  size_t keys = 0;
  hash.Add(name);
  for (int64_t stride = 0; stride < strides && keys < kSampledKeys; stride += gap) {
    const int64_t first = stride * reader.stride();
    ASSIGN_OR_RETURN(const RowSet rows,
                     reader.Read(first, std::min(first + reader.stride(), reader.size())));
    hash.Add(AsText(std::as_bytes(std::span(rows.ids)))).Add(AsText(rows.columns.front()));
    if (reader.is_hashed()) keys += rows.ids.size();
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<StepId> StepIdOf(const Source& source) {
  SequenceHash hash;
  // The sample could miss the few rows that a script has written between two saves of a step.
  hash.Add(source.manifest.step).Add(source.manifest.rewrites);
  for (const auto& [name, tensor] : source.manifest.tensors) {
    // What each trainer keeps for itself depends on their count.
    if (tensor.is_state() || tensor.kind == PersistableClass::kTrainer || tensor.bytes() == 0)
      continue;
    RETURN_IF_ERROR(AddSample(source, name, hash));
  }
  for (const auto& each : source.manifest.tables)
    RETURN_IF_ERROR(AddSample(source, each.first, hash));
  return StepId{source.manifest.step, HashText(hash.value())};
}

}  // namespace blockmap::checkpoint
