#include "transpiler/report/diff.h"

#include <iostream>
#include <memory>

#include "base/status.h"
#include "base/text.h"
#include "blockmap/block_map.h"
#include "cli/command.h"
#include "plan/log_line.h"
#include "transpiler/report/log_folder.h"

namespace blockmap::cli {
namespace {

struct DiffArguments {
  std::string before;
  std::string after;
};

struct Side {
  BlockMap map;
  bool is_logged = false;
};

absl::StatusOr<Side> ReadSide(const std::string& path) {
  ASSIGN_OR_RETURN(Input input, Input::Open(path));
  if (!HoldsLogs(input)) {
    ASSIGN_OR_RETURN(BlockMap map, input.ReadMap());
    return Side{std::move(map)};
  }
  LogComparison logs;
  RETURN_IF_ERROR(AddLogs(input, logs));
  RETURN_IF_ERROR(InContext(Quote(path), logs.Verdict()));
  const BlockMap* map = logs.Latest().map;
  if (map == nullptr) return BadInput(Quote(path), " has no line with owners");
  return Side{*map, /*is_logged=*/true};
}

// What is left of it in a log, which has no shapes and no frozen tables.
BlockMap AsLogged(Side side) {
  if (!side.is_logged) {
    FindBlockMaps(BlockMapLogLine(side.map), [&](Sighting line) {
      if (line.map) side.map = std::move(line.map->map);
    });
  }
  return std::move(side.map);
}

absl::Status Diff(const DiffArguments& arguments) {
  ASSIGN_OR_RETURN(Side before, ReadSide(arguments.before));
  ASSIGN_OR_RETURN(Side after, ReadSide(arguments.after));
  std::cout << (before.is_logged || after.is_logged
                    ? LoggedDiffText(AsLogged(std::move(before)), AsLogged(std::move(after)))
                    : DiffText(before.map, after.map));
  return absl::OkStatus();
}

}  // namespace

Run DiffCommand(Flags& flags) {
  const auto arguments = std::make_shared<DiffArguments>();
  flags.Text("before", arguments->before, "A plan, a block_map.json, a log or a folder of logs",
             Flags::kRequired);
  flags.Text("after", arguments->after, "The one to compare it with", Flags::kRequired);
  return [arguments] { return Diff(*arguments); };
}

}  // namespace blockmap::cli
