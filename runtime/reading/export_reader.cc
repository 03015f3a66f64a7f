#include "blockmap/export_reader.h"

#include <mutex>

#include "base/status.h"
#include "base/text.h"
#include "runtime/reading/fork_guard.h"
#include "runtime/reading/mapped_export.h"

namespace blockmap {
namespace {

class HeldStep final : public ExportedStep {
 public:
  explicit HeldStep(std::shared_ptr<const reading::Step> step) : step_(std::move(step)) {}

  const reading::Step& get() const { return *step_; }
  int64_t step() const override { return step_->id().step; }

  std::vector<Variable> Variables() const override {
    std::vector<Variable> variables;
    for (const auto& [name, each] : step_->variables()) {
      variables.push_back({name, DataTypeName(each.description().dtype),
                           each.description().is_hashed, each.rows(), each.width()});
    }
    return variables;
  }

  absl::Status Lookup(const std::string& variable, std::span<const int64_t> ids,
                      std::span<std::byte> rows) const override {
    ASSIGN_OR_RETURN(const reading::Variable* const found, step_->Find(variable));
    if (const int64_t bytes = std::ssize(ids) * found->row_bytes(); std::ssize(rows) != bytes) {
      return BadInput(Counted(std::ssize(ids), "row"), " of ", Quote(variable), " have ", bytes,
                      " bytes, not ", rows.size());
    }
    return found->Lookup(ids, rows.data(), /*is_exact=*/false);
  }

 private:
  const std::shared_ptr<const reading::Step> step_;
};

class MappedReader final : public ExportReader {
 public:
  absl::Status Load(const std::filesystem::path& path) override {
    ASSIGN_OR_RETURN(const std::optional<reading::ExportFile> file,
                     reading::ExportFile::Open(path));
    if (!file) {
      return BadInput(Quote(path.string()),
                      " lacks the metadata that this reader needs; write it "
                      "with this release's `blockmap export`");
    }
    const reading::ForkGuard guard;
    const std::lock_guard one_load(load_mutex_);
    ASSIGN_OR_RETURN(auto step, reading::StepOf(*file, current_ ? &current_->get() : nullptr));
    auto other = std::make_shared<const HeldStep>(std::move(step));
    {
      const std::lock_guard lock(mutex_);
      current_.swap(other);
    }
    // If a request still holds the step before, its rows are freed by the next load.
    other.reset();
    current_->get().Fold();
    return absl::OkStatus();
  }

  std::shared_ptr<const ExportedStep> Current() const override {
    const reading::ForkGuard guard;
    const std::lock_guard lock(mutex_);
    return current_;
  }

 private:
  std::mutex load_mutex_;
  mutable std::mutex mutex_;
  std::shared_ptr<const HeldStep> current_;  // Changing it takes both locks.
};

}  // namespace

absl::StatusOr<std::unique_ptr<ExportReader>> ExportReader::Open(
    const std::filesystem::path& path) {
  auto reader = std::make_unique<MappedReader>();
  RETURN_IF_ERROR(reader->Load(path));
  return reader;
}

}  // namespace blockmap
