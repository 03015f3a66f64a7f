// --dump-dir: readable text after each pass, numbered so that each diffs against the one before.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "plan/plan.h"
#include "transpiler/analysis/model.h"

namespace blockmap {

// Does nothing if the folder is empty. The first failure to write is kept for `status`.
class Dumps {
 public:
  explicit Dumps(std::filesystem::path folder) : folder_(std::move(folder)) {}

  void After(absl::string_view pass, const Program& main, const Program& startup);
  void After(absl::string_view pass, const Model& model);
  void After(absl::string_view pass, const BlockMap& map);
  void After(absl::string_view pass, const Plan& plan);

  const absl::Status& status() const { return status_; }

 private:
  void Write(absl::string_view pass, const std::string& text);

  std::filesystem::path folder_;
  int count_ = 0;
  absl::Status status_;
};

}  // namespace blockmap
