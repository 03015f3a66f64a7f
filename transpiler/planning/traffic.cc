#include "transpiler/planning/traffic.h"

#include <algorithm>
#include <cmath>

#include "base/input_file.h"
#include "base/json_reader.h"
#include "base/status.h"
#include "base/text.h"
#include "plan/figures.h"
#include "plan/profile.h"

namespace blockmap {
namespace {

int64_t RowCount(const Variable& variable) { return variable.elements() / variable.row_elements(); }

// `touched` may end before the variable does, or after.
Heat HeatOf(const Variable& variable, const std::vector<RangeRate>& touched, int trainers) {
  const auto row_bytes = static_cast<double>(variable.row_elements() * variable.element_bytes());
  const int whole_trips =
      (variable.pull_rows ? 0 : 1) + (variable.push_rows || variable.frozen() ? 0 : 1);
  const int64_t rows = RowCount(variable);
  Heat heat;
  int64_t first = 0;
  const auto extend = [&](int64_t end, double touches) {
    heat.Extend(end, trainers * (static_cast<double>(end - first) * whole_trips * row_bytes +
                                 touches * (row_bytes + sizeof(int64_t))));
    first = end;
  };
  if (variable.hashing) {
    // Keys fall on all shards alike, and any difference between them is chance.
    double touches = 0;
    for (const RangeRate& range : touched) touches += range.touches;
    extend(rows, touches);
  }
  for (const RangeRate& range : touched) {
    if (first == rows) break;
    const int64_t end = std::min(range.end_row, rows);
    extend(end, range.touches * static_cast<double>(end - first) /
                    static_cast<double>(range.end_row - first));
  }
  if (first < rows) extend(rows, 0);
  return heat;
}

int64_t WholeBytes(double bytes) {
  return std::llround(std::min(bytes, static_cast<double>(kMaxTrafficBytes)));
}

}  // namespace

absl::StatusOr<std::vector<Heat>> ReadTraffic(const std::filesystem::path& profile,
                                              const BlockMap& map,
                                              std::vector<std::string>& warnings) {
  ASSIGN_OR_RETURN(const std::string text, ReadFileIf(CheckStartsAsJsonObject, profile));
  const absl::StatusOr<Profile> tables = ParseProfile(text);
  if (!tables.ok()) return InContext(Quote(profile.string()), tables.status());
  std::vector<Heat> traffic;
  traffic.reserve(map.variables.size());
  bool fits = tables->empty();
  for (const Variable& variable : map.variables) {
    const bool by_rows = variable.push_rows || variable.pull_rows;
    const auto found = by_rows ? tables->find(variable.name) : tables->end();
    if (found == tables->end()) {
      if (by_rows) {
        warnings.push_back(absl::StrCat("the profile has no table ", Quote(variable.name),
                                        ", so its rows count as untouched"));
      }
      traffic.push_back(HeatOf(variable, {}, map.trainers));
      continue;
    }
    fits = true;
    if (const int64_t rows = found->second.back().end_row; rows != RowCount(variable)) {
      warnings.push_back(absl::StrCat("table ", Quote(variable.name), " has ",
                                      Counted(RowCount(variable), "row"), " but had ", rows,
                                      " in the profile, so only the rows of both count"));
    }
    traffic.push_back(HeatOf(variable, found->second, map.trainers));
  }
  if (fits) return traffic;
  return BadInput(Quote(profile.string()),
                  " is the profile of another model: this one has none of ", "its tables, such as ",
                  Quote(tables->begin()->first));
}

void StateTraffic(const std::vector<Heat>& traffic, const std::vector<Placeable>& variables,
                  BlockMap& map) {
  std::vector<double> of_group(variables.size());
  double total = 0;
  double bound = 1;  // Which also says that there is a profile.
  for (size_t index = 0; index < variables.size(); ++index) {
    const Heat& heat = traffic[index];
    Variable& variable = map.variables[index];
    for (Block& block : variable.blocks) {
      const Rows rows = RowsOf(variable, block);
      block.traffic_bytes = WholeBytes(heat.Between(rows.first, rows.first + rows.count));
    }
    total += heat.total();
    if (variables[index].whole) of_group[variables[index].group] += heat.total();
    bound = std::max(bound, heat.HottestRow());
  }
  map.lower_bound_traffic_bytes = WholeBytes(std::max(
      {bound, std::ranges::max(of_group), total / static_cast<double>(map.pservers.size())}));
}

}  // namespace blockmap
