#include "transpiler/report/log_compare.h"

#include <algorithm>
#include <array>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "base/hash.h"
#include "base/status.h"
#include "base/text.h"
#include "plan/map_layout.h"
#include "transpiler/report/epoch_changes.h"
#include "transpiler/report/log_restarts.h"
#include "transpiler/report/log_scan.h"

namespace blockmap {
namespace {

constexpr size_t kMaxListed = 20;
// What a pipe may give before its first block map line. Later only the bytes of one line count.
constexpr int64_t kMaxIdleBytes = int64_t{1} << 30;
constexpr int64_t kMaxIdleLines = 20'000'000;

using Lines = std::vector<std::string>;

// `lines` are at least the first kMaxListed of `count`.
std::string Section(absl::string_view title, const Lines& lines, size_t count) {
  if (count == 0) return "";
  std::string text = absl::StrCat(title, "\n");
  for (size_t i = 0; i < std::min(count, kMaxListed); ++i) {
    absl::StrAppend(&text, "  ", lines[i], "\n");
  }
  if (count > kMaxListed) absl::StrAppend(&text, "  and ", count - kMaxListed, " more\n");
  return text + "\n";
}

std::string Section(absl::string_view title, const Lines& lines) {
  return Section(title, lines, lines.size());
}

// Of all that a line tells.
uint64_t HashOf(const LoggedMap& logged) {
  SequenceHash hash;
  hash.Add(logged.form).Add(logged.map.fingerprint).Add(logged.map.pservers.size());
  for (const std::string& endpoint : logged.map.pservers) hash.Add(endpoint);
  for (const Variable& variable : logged.map.variables) {
    hash.Add(variable.name).Add(variable.blocks.size());
    for (const Block& block : variable.blocks) {
      hash.Add(block.offset_elements).Add(block.size_elements).Add(block.pserver);
      for (const int replica : block.replicas) hash.Add(replica);
    }
  }
  return hash.value();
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
    const std::string usual_owners = OwnersText(usual.blocks[b]);
    const std::string other_owners = OwnersText(other.blocks[b]);
    if (usual_owners == other_owners) continue;
    differences.push_back(absl::StrCat("owners of ", Quote(usual.name), ": block ", b, " ",
                                       range_text(usual.blocks[b]), " is on pserver ", other_owners,
                                       ", not ", usual_owners));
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
  if (whole && usual.map.fingerprint != other.map.fingerprint &&
      usual.map.variables == other.map.variables &&
      usual.map.pservers.size() == other.map.pservers.size()) {
    differences.emplace_back(
        "the layout is the same, so the model, mode, loss or table rules differ; `blockmap diff` "
        "of the two plans says which");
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

// For each map the index of the one with which it is compared; its own if it is the first of its
// kind. Paddle's line of gradients has other names than its line of parameters.
template <typename Groups>
std::vector<size_t> References(const Groups& ranked) {
  std::array<size_t, 2> first_of_kind = {ranked.size(), ranked.size()};
  std::vector<size_t> references;
  for (const auto* group : ranked) {
    size_t& first = first_of_kind[group->logged.form == LoggedMap::kFluidGradients ? 1 : 0];
    first = std::min(first, references.size());
    references.push_back(first);
  }
  return references;
}

// Once the processes agree on the job's starts, every whole map is that of one.
bool IsOfAStart(const LoggedMap& logged, const std::vector<size_t>& starts) {
  return !starts.empty() && logged.form == LoggedMap::kWhole;
}

RoleLines RoleNamed(absl::string_view name) {
  RoleLines role = {.is_trainer = absl::StartsWith(name, "trainer ")};
  int64_t index = 0;
  if (absl::ConsumePrefix(&name, "pserver ") && absl::SimpleAtoi(name, &index))
    role.pserver = index;
  return role;
}

}  // namespace

void LogComparison::Listing::Add(std::string line) {
  if (++count <= kMaxListed) lines.push_back(std::move(line));
}

absl::Status LogComparison::AddLog(Input& input, bool needs_line) {
  const std::string name = QuoteIfOdd(input.path().string());
  const int64_t lines_before = lines_;
  absl::flat_hash_set<std::string> started;
  absl::flat_hash_map<std::string, size_t> roles;  // Indexes into `roles_`.
  bool several_runs = false;
  LogScanner scanner([&](int64_t line, Sighting sighting) {
    std::string source = absl::StrCat(name, " line ", line);
    if (!sighting.role.empty()) {
      absl::StrAppend(&source, " (", sighting.role, ")");
      if (!sighting.epoch && !started.insert(sighting.role).second) several_runs = true;
    }
    ++lines_;
    if (!sighting.cut.empty()) cut_lines_.Add(absl::StrCat(source, " is cut ", sighting.cut));
    if (!sighting.map) return;
    const size_t group = GroupOf(*std::move(sighting.map));
    const auto [place, is_new] = roles.try_emplace(sighting.role, roles_.size());
    if (is_new) roles_.push_back(RoleNamed(sighting.role));
    if (!sighting.epoch) groups_[group].sources.Add(std::exchange(source, {}));
    roles_[place->second].lines.push_back({std::move(sighting.epoch), group, std::move(source)});
  });
  int64_t idle_bytes = 0;
  while (true) {
    ASSIGN_OR_RETURN(const absl::string_view piece, input.Read());
    if (piece.empty()) break;
    const int64_t ended_before = scanner.lines();
    scanner.Feed(piece);
    if (!input.may_be_endless()) continue;
    const bool has_map = lines_ > lines_before;
    idle_bytes = has_map && scanner.lines() > ended_before ? 0 : idle_bytes + std::ssize(piece);
    if (idle_bytes > kMaxIdleBytes || (!has_map && scanner.lines() > kMaxIdleLines)) {
      return BadInput(
          name, " has given ",
          idle_bytes > kMaxIdleBytes ? BytesText(kMaxIdleBytes) : Counted(kMaxIdleLines, "line"),
          has_map ? " without a line break" : " without a block map line",
          ", which is the limit for a pipe; if it is a log, save it to a file first");
    }
  }
  scanner.Finish();
  if (lines_ == lines_before && !needs_line) return absl::OkStatus();
  ++logs_;
  if (lines_ == lines_before) logs_without_line_.push_back(name);
  if (several_runs) logs_of_several_runs_.push_back(name);
  return absl::OkStatus();
}

size_t LogComparison::GroupOf(LoggedMap logged) {
  const uint64_t hash = HashOf(logged);
  for (auto [known, end] = groups_by_hash_.equal_range(hash); known != end; ++known) {
    if (groups_[known->second].logged == logged) return known->second;
  }
  groups_by_hash_.emplace(hash, groups_.size());
  groups_.push_back({std::move(logged), {}});
  return groups_.size() - 1;
}

std::vector<const LogComparison::Group*> LogComparison::RankedGroups() const {
  std::vector<const Group*> ranked;
  ranked.reserve(groups_.size());
  for (const Group& group : groups_) {
    if (group.sources.count > 0) ranked.push_back(&group);
  }
  std::ranges::stable_sort(ranked, {}, [](const Group* group) {
    return std::pair(group->logged.form, -static_cast<int64_t>(group->sources.count));
  });
  return ranked;
}

std::vector<size_t> LogComparison::Starts() const {
  std::vector<int64_t> pserver_counts;
  pserver_counts.reserve(groups_.size());
  for (const Group& group : groups_) {
    const bool is_whole = group.logged.form == LoggedMap::kWhole;
    pserver_counts.push_back(is_whole ? std::ssize(group.logged.map.pservers) : 0);
  }
  return MapsOfStarts(roles_, pserver_counts);
}

std::string LogComparison::NameOf(size_t group) const {
  const std::vector<const Group*> ranked = RankedGroups();
  return absl::StrCat("map ", std::ranges::find(ranked, &groups_[group]) - ranked.begin() + 1);
}

bool LogComparison::Disagree() const {
  for (const JobRun& run : SortIntoRuns(roles_)) {
    for (const auto& [number, accounts] : run.epochs) {
      if (accounts.size() > 1) return true;
    }
  }
  const std::vector<const Group*> ranked = RankedGroups();
  const std::vector<size_t> references = References(ranked);
  const std::vector<size_t> starts = Starts();
  for (size_t i = 1; i < ranked.size(); ++i) {
    if (references[i] == i || IsOfAStart(ranked[i]->logged, starts)) continue;
    const LoggedMap& usual = ranked[references[i]]->logged;
    const LoggedMap& other = ranked[i]->logged;
    // The counts come first, so that a large map is not walked for each of many small ones.
    if (usual.map.variables.size() != other.map.variables.size() ||
        !Differences(usual, other).empty()) {
      return true;
    }
  }
  return false;
}

bool LogComparison::StartedWithout(int64_t pserver) const {
  const auto first = std::ranges::find_if(groups_, [](const Group& group) {
    return group.logged.form == LoggedMap::kWhole && group.sources.count > 0;
  });
  return first != groups_.end() && pserver >= std::ssize(first->logged.map.pservers);
}

LogComparison::LatestMap LogComparison::Latest() const {
  const std::vector<JobRun> runs = SortIntoRuns(roles_);
  if (!runs.empty() && !runs.back().epochs.empty()) {
    const EpochAccount& last = runs.back().epochs.rbegin()->second.front();
    return {&groups_[last.map].logged.map, absl::StrCat("epoch ", last.note.number)};
  }
  if (const std::vector<size_t> starts = Starts(); !starts.empty()) {
    return {&groups_[starts.back()].logged.map, NameOf(starts.back())};
  }
  const std::vector<const Group*> ranked = RankedGroups();
  if (ranked.empty() || ranked[0]->logged.form != LoggedMap::kWhole) return {};
  return {&ranked[0]->logged.map, "map 1"};
}

std::string LogComparison::EpochsReport() const {
  const std::vector<JobRun> runs = SortIntoRuns(roles_);
  const std::vector<const Group*> ranked = RankedGroups();
  std::string text;
  for (size_t run = 0; run < runs.size(); ++run) {
    const LoggedMap* before = ranked.empty() ? nullptr : &ranked[0]->logged;
    if (const std::optional<size_t> first = runs[run].first_map) before = &groups_[*first].logged;
    for (const auto& [number, accounts] : runs[run].epochs) {
      const std::string name =
          absl::StrCat("Epoch ", number, runs.size() > 1 ? absl::StrCat(" of run ", run + 1) : "");
      const LoggedMap& usual = groups_[accounts.front().map].logged;
      for (size_t i = 0; i < std::min(accounts.size(), kMaxListed); ++i) {
        const EpochAccount& account = accounts[i];
        const LoggedMap& logged = groups_[account.map].logged;
        text += Section(absl::StrCat(name, i == 0 ? "" : " with another map", ", after ",
                                     Counted(account.note.step, "step"), ": ",
                                     OneLine(account.note.reason), "\n  ", Description(logged)),
                        account.sources);
        if (i > 0) {
          text += Section("That map differs from the epoch's first", Differences(usual, logged));
        } else if (before != nullptr && before->form == LoggedMap::kWhole) {
          text += Section(absl::StrCat("What changed in epoch ", number),
                          EpochChanges(before->map, usual.map));
        }
      }
      before = &usual;
    }
  }
  return text;
}

std::string LogComparison::Report() const {
  if (lines_ == 0) return "";
  std::string text;
  const std::vector<const Group*> ranked = RankedGroups();
  const std::vector<size_t> references = References(ranked);
  const std::vector<size_t> starts = Starts();
  for (size_t i = 0; i < std::min(ranked.size(), kMaxListed); ++i) {
    const Group& group = *ranked[i];
    text += Section(absl::StrCat("Map ", i + 1, ": ", Description(group.logged)),
                    group.sources.lines, group.sources.count);
    const size_t reference = references[i];
    if (reference == i || IsOfAStart(group.logged, starts)) continue;
    text += Section(absl::StrCat("Map ", i + 1, " differs from map ", reference + 1),
                    Differences(ranked[reference]->logged, group.logged));
  }
  if (ranked.size() > kMaxListed) {
    absl::StrAppend(&text, "And ", Counted(std::ssize(ranked) - int64_t{kMaxListed}, "more map"),
                    "\n\n");
  }
  if (starts.size() > 1) {
    Listing restarts;
    for (size_t i = 1; i < starts.size(); ++i) {
      restarts.Add(absl::StrCat(NameOf(starts[i]), " after ", NameOf(starts[i - 1])));
    }
    text += Section("The job was started again with another map", restarts.lines, restarts.count);
  }
  text += EpochsReport();
  text += Section("Cut lines", cut_lines_.lines, cut_lines_.count);
  text += Section("No block map line", logs_without_line_);
  if (Disagree()) {
    text += Section("Several runs, whose maps may rightly differ, are in", logs_of_several_runs_);
  }
  absl::StrAppend(&text, Counted(lines_, "block map line"), " in ", Counted(logs_, "log"));
  const absl::Status verdict = Verdict();
  if (!verdict.ok()) return absl::StrCat(text, ": ", verdict.message(), ".\n");
  return absl::StrCat(text, lines_ == 1 ? ": it is whole.\n" : ": all agree.\n");
}

std::string LoggedDiffText(const BlockMap& before, const BlockMap& after) {
  const Lines differences = Differences({.map = before}, {.map = after});
  if (differences.empty()) return "The maps are the same.\n";
  return Section("The second map differs from the first", differences);
}

absl::Status LogComparison::Verdict() const {
  if (lines_ == 0) {
    return BadInput("no block map line in ",
                    logs_ == 1   ? logs_without_line_[0]
                    : logs_ == 0 ? "any file"
                                 : Counted(logs_, "file"),
                    "; give a plan folder, a block_map.json, a program, or logs that hold the "
                    "standard error of a job's processes");
  }
  Lines faults;
  if (Disagree()) faults.emplace_back("the maps disagree");
  if (cut_lines_.count > 0) {
    faults.push_back(absl::StrCat(Counted(static_cast<int64_t>(cut_lines_.count), "line"),
                                  cut_lines_.count == 1 ? " is cut" : " are cut"));
  }
  if (!logs_without_line_.empty()) {
    faults.push_back(absl::StrCat("there is no block map line in ",
                                  Counted(std::ssize(logs_without_line_), "log")));
  }
  if (faults.empty()) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrJoin(faults, "; "));
}

}  // namespace blockmap
