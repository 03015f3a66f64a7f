#include "transpiler/report/lookup.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/str_join.h"
#include "base/abridge.h"
#include "base/nearest.h"
#include "base/status.h"
#include "base/text.h"
#include "plan/figures.h"
#include "plan/map_layout.h"
#include "plan/map_text.h"

namespace blockmap {
namespace {

absl::Status UnknownName(const BlockMap& map, const std::string& name) {
  std::vector<absl::string_view> known;
  known.reserve(map.variables.size() + map.persistables.size());
  for (const Variable& variable : map.variables) known.emplace_back(variable.name);
  for (const Persistable& persistable : map.persistables) known.emplace_back(persistable.name);
  const absl::string_view nearest = Nearest(name, known);
  return BadInput("the map has no variable ", Quote(name),
                  nearest.empty() ? "" : "; the nearest name is " + Quote(nearest));
}

absl::StatusOr<std::string> OwnerOfRow(const BlockMap& map, const Variable& variable, int64_t row) {
  const int64_t rows = variable.shape.empty() ? 1 : variable.shape[0];
  if (row < 0 || row >= rows) {
    return BadInput(Quote(variable.name), " has ", Counted(rows, "row"),
                    ", counted from 0, so there is no row ", row);
  }
  std::string text;
  for (const Block& block : variable.blocks) {
    const Rows held = RowsOf(variable, block);
    if (row < held.first || row >= held.first + held.count) continue;
    absl::StrAppend(&text, "row ", row, " of ", QuoteIfOdd(Abridged(variable.name)),
                    " is on pserver ", block.pserver, " (",
                    OneLine(Abridged(map.pservers[block.pserver])), "), as row ", row - held.first,
                    " of block ", QuoteIfOdd(block.name), " (id ", block.id, ", rows ",
                    RowsText(held), ")\n");
    for (const int replica : block.replicas) {
      absl::StrAppend(&text, "  with a replica on pserver ", replica, " (",
                      OneLine(Abridged(map.pservers[replica])), ")\n");
    }
  }
  if (!text.empty()) return text;
  return absl::FailedPreconditionError(absl::StrCat("no block holds row ", row, " of ",
                                                    Quote(variable.name),
                                                    "; `blockmap verify` lists a plan's faults"));
}

std::string WhereUncut(const Persistable& persistable) {
  if (persistable.kind == PersistableClass::kReplicated) {
    return absl::StrCat("it is replicated, whole on each pserver that needs it",
                        persistable.pserver < 0
                            ? ""
                            : absl::StrCat(", of which the first is ", persistable.pserver),
                        persistable.replicas.empty()
                            ? ""
                            : ", and the others are " + absl::StrJoin(persistable.replicas, ", "));
  }
  if (persistable.kind == PersistableClass::kFrozen)
    return "it is frozen, and no pserver serves it";
  if (persistable.kind == PersistableClass::kTrainer) return "each trainer keeps its own";
  return "the map lacks its parameter";
}

}  // namespace

absl::StatusOr<std::string> LookUp(const BlockMap& map, const std::string& name,
                                   std::optional<int64_t> row) {
  std::string preface;
  auto variable = std::ranges::find(map.variables, name, &Variable::name);
  if (variable == map.variables.end() && !name.empty()) {
    variable = std::ranges::find(map.variables, name, &Variable::gradient);
  }
  if (variable == map.variables.end()) {
    const auto persistable = std::ranges::find(map.persistables, name, &Persistable::name);
    if (persistable == map.persistables.end()) return UnknownName(map, name);
    if (persistable->kind == PersistableClass::kState) {
      variable = std::ranges::find(map.variables, persistable->parameter, &Variable::name);
    }
    if (variable == map.variables.end()) {
      return absl::StrCat(QuoteIfOdd(name), " has no blocks: ", WhereUncut(*persistable), "\n");
    }
  }
  if (variable->name != name) {
    preface = absl::StrCat(QuoteIfOdd(name), " is cut with ", QuoteIfOdd(variable->name), "\n");
  }
  if (!row) return preface + VariableTable(*variable);
  if (variable->hashing) {
    const int64_t key = std::exchange(*row, Hashing::ShardOf(*row));
    absl::StrAppend(&preface, "key ", key, " is in virtual shard ", *row, ", and ");
  }
  ASSIGN_OR_RETURN(const std::string owner, OwnerOfRow(map, *variable, *row));
  return preface + owner;
}

absl::StatusOr<std::string> LookUpLogged(const BlockMap& map, const std::string& name) {
  const auto variable = std::ranges::find(map.variables, name, &Variable::name);
  if (variable == map.variables.end()) return UnknownName(map, name);
  Columns table("rrrl");
  table.Add({"offset", "size", "pserver", "endpoint"});
  for (const Block& block : variable->blocks) {
    table.Add({block.offset_elements, block.size_elements, OwnersText(block),
               OneLine(Abridged(map.pservers[block.pserver]))});
  }
  return absl::StrCat(QuoteIfOdd(name), ": ", Counted(std::ssize(variable->blocks), "block"), "\n",
                      table.Text());
}

}  // namespace blockmap
