#include "runtime/serving/served_model.h"

#include <algorithm>

#include "base/status.h"
#include "base/text.h"
#include "runtime/serving/channel.h"

namespace blockmap::serving {
namespace {

absl::Status CheckIsServable(const checkpoint::Manifest& manifest, const BlockMap& map) {
  const auto is_same = [](const Variable& one, const Variable& other) {
    return one.name == other.name && one.dtype == other.dtype && one.shape == other.shape &&
           one.pull_rows == other.pull_rows && one.hashing.has_value() == other.hashing.has_value();
  };
  // Not by the fingerprint, since a model stays the same to its readers under another optimizer.
  if (!std::ranges::equal(VariablesOf(manifest), map.variables, is_same)) {
    return BadInput(
        "it is of another model than the one that is served; to serve it, start `blockmap serve` "
        "again");
  }
  for (const auto& [name, table] : manifest.tables) {
    if (table.unseen_keys) continue;
    return BadInput("it has format version 1, which does not say what unseen keys of ", Quote(name),
                    " read as; resume its job, and let that save a step");
  }
  for (const Variable& variable : map.variables) {
    if (variable.row_elements() * variable.element_bytes() <= kMaxPayloadBytes / 2) continue;
    return BadInput("a row of ", Quote(variable.name), " has more than ",
                    BytesText(kMaxPayloadBytes / 2));
  }
  return absl::OkStatus();
}

reading::Variable::Description DescriptionOf(const checkpoint::Manifest& manifest,
                                             const std::string& name) {
  if (const auto found = manifest.tables.find(name); found != manifest.tables.end()) {
    const checkpoint::SavedTable& table = found->second;
    return {
        table.dtype, {table.columns.front().width}, true, table.transit_dtype, table.unseen_keys};
  }
  const checkpoint::SavedTensor& tensor = manifest.tensors.at(name);
  return {tensor.dtype, tensor.shape, false, tensor.transit_dtype};
}

class BlockLoader {
 public:
  BlockLoader(const checkpoint::Source& source, const Variable& variable, const Block& block)
      : variable_(variable),
        description_(DescriptionOf(source.manifest, variable.name)),
        first_(block.offset_elements / variable.row_elements()),
        end_(first_ + block.size_elements / variable.row_elements()),
        reader_(source, variable.name, /*with_state=*/false) {}

  absl::StatusOr<reading::Variable> LoadWhole() {
    const int64_t row_bytes = variable_.row_elements() * variable_.element_bytes();
    reading::Variable loaded(variable_.name, description_,
                             variable_.hashing
                                 ? reading::RowArray()
                                 : reading::RowArray(first_, end_ - first_, row_bytes));
    for (int64_t row = first_; row < end_; row += reader_.stride()) {
      ASSIGN_OR_RETURN(const checkpoint::RowSet rows, reader_.Read(row, EndOf(row)));
      loaded.Load(rows);
    }
    return loaded;
  }

  // Where no chain leads from the earlier checkpoint, it compares each row with that in memory.
  absl::StatusOr<reading::Variable> LoadChanges(const reading::Variable& earlier,
                                                const std::string& checksum) {
    reading::Variable next = earlier.Next(description_);
    for (int64_t row = first_; row < end_; row += reader_.stride()) {
      ASSIGN_OR_RETURN(std::optional<checkpoint::RowSet> changes,
                       reader_.ReadChanges(row, EndOf(row), checksum));
      if (!changes) {
        ASSIGN_OR_RETURN(const checkpoint::RowSet now, reader_.Read(row, EndOf(row)));
        ASSIGN_OR_RETURN(const checkpoint::RowSet before, earlier.Read(row, EndOf(row)));
        changes = checkpoint::Difference(now, before);
      }
      RETURN_IF_ERROR(next.Change(*changes));
    }
    return next;
  }

 private:
  int64_t EndOf(int64_t row) const { return std::min(row + reader_.stride(), end_); }

  const Variable& variable_;
  const reading::Variable::Description description_;
  const int64_t first_;
  const int64_t end_;
  checkpoint::RowReader reader_;
};

}  // namespace

std::vector<Variable> VariablesOf(const checkpoint::Manifest& manifest) {
  std::vector<Variable> variables;
  for (const auto& [name, tensor] : manifest.tensors) {
    if (tensor.is_state() || tensor.bytes() == 0) continue;
    variables.push_back({.name = name,
                         .shape = tensor.shape,
                         .dtype = DataTypeName(tensor.dtype),
                         .pull_rows = tensor.is_table});
  }
  for (const auto& [name, table] : manifest.tables) {
    const int64_t width = table.columns.front().width;
    variables.push_back(
        {.name = name,
         .shape = {Hashing::kShards, width},
         .dtype = DataTypeName(table.dtype),
         .pull_rows = true,
         .hashing = Hashing{.key_bytes = width * DataTypeBytes(table.dtype) + kIndexBytes}});
  }
  return variables;
}

absl::StatusOr<std::shared_ptr<const reading::Step>> LoadStep(const checkpoint::Source& source,
                                                              const BlockMap& map, int pserver,
                                                              const reading::Step* earlier) {
  RETURN_IF_ERROR(checkpoint::NamingCheckpoint(source.path, CheckIsServable(source.manifest, map)));
  reading::Step::Variables variables;
  for (const Variable& variable : map.variables) {
    const auto block = std::ranges::find(variable.blocks, pserver, &Block::pserver);
    if (block == variable.blocks.end()) continue;
    BlockLoader loader(source, variable, *block);
    ASSIGN_OR_RETURN(
        reading::Variable loaded,
        earlier != nullptr && variable.pull_rows
            ? loader.LoadChanges(earlier->variables().at(variable.name), earlier->id().id)
            : loader.LoadWhole());
    variables.emplace(variable.name, std::move(loaded));
  }
  return reading::Step::Make({source.manifest.step, source.manifest.stated_checksum},
                             std::move(variables), earlier);
}

}  // namespace blockmap::serving
