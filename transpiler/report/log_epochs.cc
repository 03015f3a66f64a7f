#include "transpiler/report/log_epochs.h"

#include <algorithm>
#include <functional>
#include <tuple>
#include <utility>

#include "absl/container/flat_hash_map.h"

namespace blockmap {
namespace {

// A pserver logs its plan once in each run, and never when it joins a running job. A trainer logs
// it whenever it is started, so its lines do not count runs.
size_t RunsBegun(const RoleLines& role) {
  if (!role.pserver) return 0;
  return std::ranges::count_if(role.lines, [](const EpochLine& line) { return !line.note; });
}

class RunSorter {
 public:
  // For a pserver that began every run.
  void AddCounting(const RoleLines& role) {
    size_t run = 0;
    bool has_begun = false;
    for (const EpochLine& line : role.lines) {
      if (line.note) {
        Record(run, line);
        continue;
      }
      if (std::exchange(has_begun, true)) ++run;
      if (!RunAt(run).first_map) runs_[run].first_map = line.map;
    }
  }

  // For any other process. Each of its lines goes to the run in which it has the most company.
  void AddMatching(const RoleLines& role) {
    size_t run = 0;
    const EpochLine* last = nullptr;
    for (const EpochLine& line : role.lines) {
      if (!line.note) continue;
      const bool is_repeat = last != nullptr && last->note == line.note && last->map == line.map;
      if (last != nullptr && line.note->number <= last->note->number && !is_repeat) ++run;
      run = BestRunFrom(run, line);
      Record(run, line);
      last = &line;
    }
  }

  std::vector<JobRun> Finish() && {
    for (JobRun& run : runs_) {
      for (auto& [number, accounts] : run.epochs) {
        std::ranges::stable_sort(accounts, std::greater(),
                                 [](const EpochAccount& each) { return each.sources.size(); });
      }
    }
    return std::move(runs_);
  }

 private:
  // Bounds the work for each line of a log that holds any number of runs.
  static constexpr size_t kMaxRunsSearched = 1000;

  JobRun& RunAt(size_t run) {
    if (run >= runs_.size()) runs_.resize(run + 1);
    return runs_[run];
  }

  size_t BestRunFrom(size_t first, const EpochLine& line) const {
    size_t best = first;
    int best_likeness = 0;
    for (size_t run = first; run < std::min(runs_.size(), first + kMaxRunsSearched); ++run) {
      const auto epoch = runs_[run].epochs.find(line.note->number);
      if (epoch == runs_[run].epochs.end()) continue;
      const int likeness = 1 + (epoch->second.front().note == line.note ? 1 : 0) +
                           (accounts_.contains(Key(run, line.note->number, line.map)) ? 2 : 0);
      if (likeness <= best_likeness) continue;
      best = run;
      best_likeness = likeness;
    }
    return best;
  }

  void Record(size_t run, const EpochLine& line) {
    std::vector<EpochAccount>& accounts = RunAt(run).epochs[line.note->number];
    const auto [known, is_new] =
        accounts_.try_emplace(Key(run, line.note->number, line.map), accounts.size());
    if (is_new) accounts.push_back({*line.note, line.map});
    accounts[known->second].sources.push_back(line.source);
  }

  using Key = std::tuple<size_t, int64_t, size_t>;  // A run, an epoch's number and a map.

  std::vector<JobRun> runs_;
  absl::flat_hash_map<Key, size_t> accounts_;  // The index of each within its epoch.
};

}  // namespace

std::vector<JobRun> SortIntoRuns(const std::vector<RoleLines>& roles) {
  size_t runs = 1;
  for (const RoleLines& role : roles) runs = std::max(runs, RunsBegun(role));
  RunSorter sorter;
  std::vector<const RoleLines*> others;
  for (const RoleLines& role : roles) {
    if (RunsBegun(role) == runs && !role.lines.front().note) {
      sorter.AddCounting(role);
    } else {
      others.push_back(&role);
    }
  }
  // Those that saw most come first, since they tell the runs apart best.
  std::ranges::stable_sort(others, std::greater(),
                           [](const RoleLines* role) { return role->lines.size(); });
  for (const RoleLines* role : others) sorter.AddMatching(*role);
  return std::move(sorter).Finish();
}

}  // namespace blockmap
