// Looks rows up in what `blockmap export` writes, without a pserver or a network library.
// docs/serving.md has an example.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace blockmap {

// A model's variables at one step. It never changes, and any number of threads may use it at once.
class ExportedStep {
 public:
  struct Variable {
    std::string name;
    std::string dtype;  // That of training, such as "float32", whatever --rows has stored.
    bool is_hashed = false;
    int64_t rows = 0;  // For a hashed table, the keys that have one.
    int64_t row_elements = 0;
  };

  virtual ~ExportedStep() = default;

  virtual int64_t step() const = 0;
  virtual std::vector<Variable> Variables() const = 0;
  // Writes the row of each id, as a trainer's lookup gives it. Any key may be given for a hashed
  // table. `rows` must have the size of the result, and be aligned for the variable's type.
  virtual absl::Status Lookup(const std::string& variable, std::span<const int64_t> ids,
                              std::span<std::byte> rows) const = 0;
};

// Any thread may call it. A call that fails changes nothing.
class ExportReader {
 public:
  // Checks every byte of the file, and maps it. So replace it by a rename, and never write to it.
  static absl::StatusOr<std::unique_ptr<ExportReader>> Open(const std::filesystem::path& path);
  virtual ~ExportReader() = default;

  // Goes on to a delta that follows the current step, or to any whole export.
  virtual absl::Status Load(const std::filesystem::path& path) = 0;
  // Hold the result for one request. The rows that deltas replace stay in memory while it is held.
  virtual std::shared_ptr<const ExportedStep> Current() const = 0;
};

}  // namespace blockmap
