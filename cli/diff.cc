#include "transpiler/report/diff.h"

#include <iostream>
#include <memory>

#include "base/status.h"
#include "blockmap/block_map.h"
#include "cli/command.h"

namespace blockmap::cli {
namespace {

struct DiffArguments {
  std::string before;
  std::string after;
};

absl::Status Diff(const DiffArguments& arguments) {
  ASSIGN_OR_RETURN(const BlockMap before, ReadBlockMap(arguments.before));
  ASSIGN_OR_RETURN(const BlockMap after, ReadBlockMap(arguments.after));
  std::cout << DiffText(before, after);
  return absl::OkStatus();
}

}  // namespace

Run DiffCommand(Flags& flags) {
  const auto arguments = std::make_shared<DiffArguments>();
  flags.Text("before", arguments->before, "A plan folder or a block_map.json", Flags::kRequired);
  flags.Text("after", arguments->after, "The one to compare it with", Flags::kRequired);
  return [arguments] { return Diff(*arguments); };
}

}  // namespace blockmap::cli
