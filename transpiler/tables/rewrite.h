// Edits of one table in a one-process program. They look at the top blocks alone, since a table
// that is used in another is not pulled by rows.
#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "plan/program/edit.h"
#include "transpiler/tables/config.h"
#include "transpiler/tables/indexed_program.h"

namespace blockmap {

class TableRewriter {
 public:
  // `table` must be declared in `main`.
  TableRewriter(std::string table, IndexedProgram& main, IndexedProgram& startup);

  const Var& declaration() const;
  // Null if there is none, or several.
  Op* optimizer() const;

  // These two need an optimizer. The old one's state goes.
  void ReplaceOptimizer(const TableConfig::Optimizer& wanted, const NameMaker& names);
  void SetBounds(double low, double high) const;
  void ReplaceInitializer(const TableConfig::Initializer& wanted);

  // Gives the table, and all that is shaped by it, a row for each virtual shard. Refuses an update
  // that would touch every key. Returns the bytes of a key's row and state.
  absl::StatusOr<int64_t> MakeHashed();

 private:
  std::optional<int> OptimizerNumber() const;
  void RemoveIfUnused(const std::string& name);
  std::string AddState(const std::string& name, const Shape& shape, double value);
  std::vector<std::string> ShapedLikeTheTable() const;
  absl::Status CheckIsLazy(const std::vector<std::string>& stored) const;
  absl::Status ReshapeInitializer(const std::string& name, const Shape& shape);

  const std::string table_;
  IndexedProgram& main_;
  IndexedProgram& startup_;
};

}  // namespace blockmap
