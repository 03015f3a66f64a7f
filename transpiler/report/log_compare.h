// Says whether the processes of a job logged the same block map.
#pragma once

#include <cstdint>
#include <string>
#include <unordered_map>
#include <vector>

#include "absl/status/status.h"
#include "transpiler/report/input.h"
#include "transpiler/report/log_parse.h"

namespace blockmap {

// Keeps each distinct map once, however many logs hold it.
class LogComparison {
 public:
  // A file may have any size. A pipe is refused once it looks endless. Without `needs_line`, a file
  // that has no block map line does not count as a log.
  absl::Status AddLog(Input& input, bool needs_line = true);

  // The distinct maps, who logged each, how they differ, and the lines that are cut or missing.
  std::string Report() const;
  // OK if every log has a line, all are whole and all agree. Bad input if no log has a line.
  absl::Status Verdict() const;
  // The map that most whole lines give. Null if there is none.
  const BlockMap* CommonestMap() const;

 private:
  // The first few lines of a list in the report, and how many it has in all.
  struct Listing {
    std::vector<std::string> lines;
    size_t count = 0;

    void Add(std::string line);
  };
  struct Group {
    LoggedMap logged;
    Listing sources;  // "'serverlog.0' line 3 (pserver 0)"
  };

  void AddSighting(const std::string& source, Sighting sighting);
  // Whole lines first, and among them the commonest.
  std::vector<const Group*> RankedGroups() const;
  bool Disagree() const;

  std::vector<Group> groups_;
  std::unordered_multimap<uint64_t, size_t> groups_by_hash_;
  Listing cut_lines_;
  std::vector<std::string> logs_without_line_;
  std::vector<std::string> logs_of_several_runs_;
  int64_t logs_ = 0;
  int64_t lines_ = 0;
};

// How two maps differ in what a log line tells of them.
std::string LoggedDiffText(const BlockMap& before, const BlockMap& after);

}  // namespace blockmap
