// Where the files of one configuration's search lie.
#pragma once

#include <filesystem>
#include <string>

#include "absl/strings/str_cat.h"

namespace blockmap::tuner {

class Workspace {
 public:
  using Path = std::filesystem::path;

  // An empty `out` means beside the configuration. Several configurations may share a folder.
  Workspace(const Path& config, const Path& out)
      : home_(out.empty() ? config.parent_path() : out), name_(config.stem()) {}

  Path history() const { return home_ / (name_ + "_history.csv"); }
  Path report() const { return home_ / (name_ + "_report.html"); }
  Path default_best() const { return home_ / "best_cfg"; }

  Path folder() const { return home_ / (name_ + "_search"); }
  Path lock() const { return folder() / "lock"; }
  Path state() const { return folder() / "state.json"; }
  Path plans() const { return folder() / "plans"; }
  Path trials() const { return folder() / "trials"; }
  Path trial(int id) const { return trials() / absl::StrCat(id); }
  // For the plans and the log of a search that may yet be refused.
  Path staging() const { return folder() / "staging"; }
  // Of the latest command that was no trial.
  Path scratch_log() const { return folder() / "command.log"; }

 private:
  Path home_;
  std::string name_;
};

}  // namespace blockmap::tuner
