#include "transpiler/report/log_compare.h"

#include <algorithm>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_join.h"
#include "transpiler/base/status.h"
#include "transpiler/base/text.h"
#include "transpiler/report/layout.h"
#include "transpiler/report/log_scan.h"

namespace blockmap {
namespace {

constexpr size_t kMostListed = 20;

using Lines = std::vector<std::string>;

std::string Listed(const Lines& lines) {
  std::string text;
  for (size_t i = 0; i < std::min(lines.size(), kMostListed); ++i) {
    absl::StrAppend(&text, "  ", lines[i], "\n");
  }
  if (lines.size() > kMostListed) {
    absl::StrAppend(&text, "  and ", lines.size() - kMostListed, " more\n");
  }
  return text;
}

std::string Section(absl::string_view title, const Lines& lines) {
  return lines.empty() ? "" : absl::StrCat(title, "\n", Listed(lines), "\n");
}

void CompareEndpoints(const Lines& usual, const Lines& other, Lines& differences) {
  if (usual == other) return;
  if (usual.size() != other.size()) {
    differences.push_back(absl::StrCat("endpoints: ", other.size(), ", not ", usual.size()));
  }
  const auto [mine, theirs] = std::ranges::mismatch(usual, other);
  if (mine == usual.end() || theirs == other.end()) return;
  const auto sorted = [](Lines lines) {
    std::ranges::sort(lines);
    return lines;
  };
  differences.push_back(absl::StrCat(
      sorted(usual) == sorted(other) ? "order of endpoints" : "endpoints", ": pserver ",
      mine - usual.begin(), " is ", OneLine(*theirs), ", not ", OneLine(*mine)));
}

void CompareVariable(const Variable& usual, const Variable& other, bool owners,
                     Lines& differences) {
  const auto range = [](const Block& block) {
    return std::pair(block.offset_elements, block.size_elements);
  };
  const auto range_text = [](const Block& block) {
    return absl::StrCat("(", block.offset_elements, ", ", block.size_elements, ")");
  };
  const auto [mine, theirs] = std::ranges::mismatch(usual.blocks, other.blocks, {}, range, range);
  Lines parts;
  if (usual.blocks.size() != other.blocks.size()) {
    parts.push_back(
        absl::StrCat(Counted(std::ssize(other.blocks), "block"), ", not ", usual.blocks.size()));
  }
  if (mine != usual.blocks.end() && theirs != other.blocks.end()) {
    parts.push_back(absl::StrCat("block ", mine - usual.blocks.begin(), " is ", range_text(*theirs),
                                 ", not ", range_text(*mine)));
  }
  if (!parts.empty()) {
    differences.push_back(
        absl::StrCat("blocks of ", Quote(usual.name), ": ", absl::StrJoin(parts, "; ")));
    return;
  }
  if (!owners) return;
  for (size_t b = 0; b < usual.blocks.size(); ++b) {
    if (usual.blocks[b].pserver == other.blocks[b].pserver) continue;
    differences.push_back(absl::StrCat("owners of ", Quote(usual.name), ": block ", b, " ",
                                       range_text(usual.blocks[b]), " is on pserver ",
                                       other.blocks[b].pserver, ", not ", usual.blocks[b].pserver));
    return;
  }
}

bool IsFluid(const LoggedMap& logged) {
  return logged.form == LoggedMap::kFluid || logged.form == LoggedMap::kFluidGradients;
}

// Compares what both lines tell, and names the first difference in each variable.
Lines Differences(const LoggedMap& usual, const LoggedMap& other) {
  Lines differences;
  const bool whole = usual.form == LoggedMap::kWhole && other.form == LoggedMap::kWhole;
  if (IsFluid(usual) != IsFluid(other)) differences.emplace_back("only one is from blockmap");
  if (whole && usual.map.fingerprint != other.map.fingerprint) {
    differences.push_back(absl::StrCat("fingerprint: ", QuoteIfOdd(other.map.fingerprint), ", not ",
                                       QuoteIfOdd(usual.map.fingerprint)));
  }
  if (whole) CompareEndpoints(usual.map.pservers, other.map.pservers, differences);
  absl::flat_hash_map<absl::string_view, const Variable*> unmatched;
  for (const Variable& each : usual.map.variables) unmatched.emplace(each.name, &each);
  for (const Variable& variable : other.map.variables) {
    if (const auto match = unmatched.extract(variable.name)) {
      CompareVariable(*match.mapped(), variable, whole, differences);
    } else {
      differences.push_back(absl::StrCat("variable ", Quote(variable.name), " is extra"));
    }
  }
  for (const Variable& variable : usual.map.variables) {
    if (!unmatched.contains(variable.name)) continue;
    differences.push_back(absl::StrCat("variable ", Quote(variable.name), " is missing"));
  }
  if (differences.empty() && usual.form == other.form && usual != other) {
    differences.emplace_back("order of variables");
  }
  return differences;
}

std::string Description(const LoggedMap& logged) {
  int64_t blocks = 0;
  for (const Variable& variable : logged.map.variables) blocks += std::ssize(variable.blocks);
  const std::string size =
      absl::StrCat(Counted(std::ssize(logged.map.variables),
                           logged.form == LoggedMap::kFluidGradients ? "gradient" : "variable"),
                   " in ", Counted(blocks, "block"));
  if (IsFluid(logged)) {
    return absl::StrCat(size, ", in the form of Paddle 0.13 and 0.14: pairs are (index, size), ",
                        "and owners and endpoints are not logged");
  }
  if (logged.form == LoggedMap::kBlocksOnly) return absl::StrCat(size, "; the rest is cut off");
  return absl::StrCat("plan ", QuoteIfOdd(logged.map.fingerprint), ", ", size, " on ",
                      Counted(std::ssize(logged.map.pservers), "pserver"));
}

// The index of the map with which the one at `index` is compared; its own if it is the first of
// its kind. Paddle's line of gradients has other names than its line of parameters.
template <typename Groups>
size_t ReferenceOf(const Groups& ranked, size_t index) {
  const auto of_gradients = [](const auto* group) {
    return group->logged.form == LoggedMap::kFluidGradients;
  };
  return std::ranges::find(ranked, of_gradients(ranked[index]), of_gradients) - ranked.begin();
}

}  // namespace

absl::Status LogComparison::AddLog(Input& input) {
  const std::string name = QuoteIfOdd(input.path().string());
  const int64_t lines_before = lines_;
  absl::flat_hash_set<std::string> roles;
  bool several_runs = false;
  LogScanner scanner([&](int64_t line, Sighting sighting) {
    std::string source = absl::StrCat(name, " line ", line);
    if (!sighting.role.empty()) {
      absl::StrAppend(&source, " (", sighting.role, ")");
      if (!roles.insert(sighting.role).second) several_runs = true;
    }
    AddSighting(source, std::move(sighting));
  });
  while (true) {
    ASSIGN_OR_RETURN(const absl::string_view piece, input.Read());
    if (piece.empty()) break;
    scanner.Feed(piece);
  }
  scanner.Finish();
  ++logs_;
  if (lines_ == lines_before) logs_without_line_.push_back(name);
  if (several_runs) logs_of_several_runs_.push_back(name);
  return absl::OkStatus();
}

void LogComparison::AddSighting(const std::string& source, Sighting sighting) {
  ++lines_;
  if (!sighting.cut.empty()) cut_lines_.push_back(absl::StrCat(source, " is cut ", sighting.cut));
  if (!sighting.map) return;
  auto group = std::ranges::find(groups_, *sighting.map, &Group::logged);
  if (group == groups_.end()) group = groups_.insert(group, {*std::move(sighting.map), {}});
  group->sources.push_back(source);
}

std::vector<const LogComparison::Group*> LogComparison::RankedGroups() const {
  std::vector<const Group*> ranked;
  ranked.reserve(groups_.size());
  for (const Group& group : groups_) ranked.push_back(&group);
  std::ranges::stable_sort(ranked, {}, [](const Group* group) {
    return std::pair(group->logged.form, -std::ssize(group->sources));
  });
  return ranked;
}

bool LogComparison::Disagree() const {
  const std::vector<const Group*> ranked = RankedGroups();
  for (size_t i = 1; i < ranked.size(); ++i) {
    const size_t reference = ReferenceOf(ranked, i);
    if (reference != i && !Differences(ranked[reference]->logged, ranked[i]->logged).empty()) {
      return true;
    }
  }
  return false;
}

const BlockMap* LogComparison::CommonestMap() const {
  const std::vector<const Group*> ranked = RankedGroups();
  const bool found = !ranked.empty() && ranked[0]->logged.form == LoggedMap::kWhole;
  return found ? &ranked[0]->logged.map : nullptr;
}

std::string LogComparison::Report() const {
  if (lines_ == 0) return "";
  std::string text;
  const std::vector<const Group*> ranked = RankedGroups();
  for (size_t i = 0; i < ranked.size(); ++i) {
    const Group& group = *ranked[i];
    text += Section(absl::StrCat("Map ", i + 1, ": ", Description(group.logged)), group.sources);
    const size_t reference = ReferenceOf(ranked, i);
    if (reference == i) continue;
    text += Section(absl::StrCat("Map ", i + 1, " differs from map ", reference + 1),
                    Differences(ranked[reference]->logged, group.logged));
  }
  text += Section("Cut lines", cut_lines_);
  text += Section("No block map line", logs_without_line_);
  if (Disagree()) {
    text += Section("Several runs, whose maps may rightly differ, are in", logs_of_several_runs_);
  }
  absl::StrAppend(&text, Counted(lines_, "block map line"), " in ", Counted(logs_, "log"));
  const absl::Status verdict = Verdict();
  if (!verdict.ok()) return absl::StrCat(text, ": ", verdict.message(), ".\n");
  return absl::StrCat(text, lines_ == 1 ? ": it is whole.\n" : ": all agree.\n");
}

absl::Status LogComparison::Verdict() const {
  if (lines_ == 0) {
    return BadInput("no block map line in ",
                    logs_ == 1 ? logs_without_line_[0] : Counted(logs_, "file"),
                    "; give a plan folder, a block_map.json, a program, or logs that hold the "
                    "standard error of a job's processes");
  }
  Lines faults;
  if (Disagree()) faults.emplace_back("the maps disagree");
  if (!cut_lines_.empty()) {
    faults.push_back(absl::StrCat(Counted(std::ssize(cut_lines_), "line"),
                                  cut_lines_.size() == 1 ? " is cut" : " are cut"));
  }
  if (!logs_without_line_.empty()) {
    faults.push_back(absl::StrCat("there is no block map line in ",
                                  Counted(std::ssize(logs_without_line_), "log")));
  }
  if (faults.empty()) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrJoin(faults, "; "));
}

}  // namespace blockmap
