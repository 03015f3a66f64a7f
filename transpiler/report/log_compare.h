// Says whether the processes of a job logged the same block map in each epoch.
#pragma once

#include <cstdint>
#include <string>
#include <unordered_map>
#include <vector>

#include "absl/status/status.h"
#include "transpiler/report/input.h"
#include "transpiler/report/log_epochs.h"
#include "transpiler/report/log_parse.h"

namespace blockmap {

// Keeps each distinct map once, however many logs hold it.
class LogComparison {
 public:
  // A file may have any size. A pipe is refused once it looks endless. Without `needs_line`, a file
  // that has no block map line does not count as a log.
  absl::Status AddLog(Input& input, bool needs_line = true);

  // The distinct maps that processes started with, who logged each and how they differ, what moved
  // in each later epoch, and the lines that are cut or missing.
  std::string Report() const;
  // OK if every log has a line, all are whole and all agree. Bad input if no log has a line.
  absl::Status Verdict() const;
  // Whether the logs so far show that the job started without this pserver.
  bool StartedWithout(int64_t pserver) const;

  struct LatestMap {
    const BlockMap* map = nullptr;  // Null if no line is whole.
    std::string name;               // As the report has it: "map 1" or "epoch 3".
  };
  // That of the last run's last epoch, or else of its start, or else the commonest whole one.
  LatestMap Latest() const;

 private:
  // The first few lines of a list in the report, and how many it has in all.
  struct Listing {
    std::vector<std::string> lines;
    size_t count = 0;

    void Add(std::string line);
  };
  struct Group {
    LoggedMap logged;
    Listing sources;  // Of the lines without an epoch: "'serverlog.0' line 3 (pserver 0)"
  };

  size_t GroupOf(LoggedMap logged);
  // The maps that processes started with: whole lines first, and among them the commonest.
  std::vector<const Group*> RankedGroups() const;
  // Indexes into `groups_` of the maps that the job was started with in turn. Empty if its
  // processes do not agree on them.
  std::vector<size_t> Starts() const;
  // How the report names a group that processes started with: "map 2".
  std::string NameOf(size_t group) const;
  bool Disagree() const;
  std::string EpochsReport() const;

  std::vector<Group> groups_;
  std::unordered_multimap<uint64_t, size_t> groups_by_hash_;
  std::vector<RoleLines> roles_;
  Listing cut_lines_;
  std::vector<std::string> logs_without_line_;
  std::vector<std::string> logs_of_several_runs_;
  int64_t logs_ = 0;
  int64_t lines_ = 0;
};

// How two maps differ in what a log line tells of them.
std::string LoggedDiffText(const BlockMap& before, const BlockMap& after);

}  // namespace blockmap
