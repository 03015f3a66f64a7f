#include <filesystem>
#include <iostream>
#include <limits>
#include <memory>
#include <utility>

#include "base/files.h"
#include "base/status.h"
#include "base/text.h"
#include "blockmap/block_map.h"
#include "cli/command.h"
#include "plan/codec/codec.h"
#include "plan/map_text.h"
#include "plan/program/print.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/checkpoint/report.h"
#include "transpiler/report/html.h"
#include "transpiler/report/input.h"
#include "transpiler/report/log_compare.h"
#include "transpiler/report/log_folder.h"
#include "transpiler/report/lookup.h"

namespace blockmap::cli {
namespace {

struct InspectArguments {
  std::vector<std::string> paths;
  std::string variable;
  std::optional<int64_t> row;
  std::string html;
};

absl::Status WritePage(const InspectArguments& arguments, BlockMap map) {
  for (const std::filesystem::path path : arguments.paths) {
    std::error_code absent;
    if (std::filesystem::equivalent(arguments.html, path, absent) ||
        std::filesystem::equivalent(arguments.html, path / "block_map.json", absent)) {
      return BadInput("--html ", Quote(arguments.html), " is an input; name another file");
    }
  }
  RETURN_IF_ERROR(WriteFile(arguments.html, BlockMapHtml(std::move(map))));
  std::cout << "Wrote " << QuoteIfOdd(arguments.html) << '\n';
  return absl::OkStatus();
}

absl::Status InspectMap(const InspectArguments& arguments, Input& input) {
  ASSIGN_OR_RETURN(BlockMap map, input.ReadMap());
  if (!arguments.variable.empty()) {
    ASSIGN_OR_RETURN(const std::string answer, LookUp(map, arguments.variable, arguments.row));
    std::cout << answer;
  } else if (arguments.html.empty()) {
    std::cout << BlockMapTable(map);
  }
  return arguments.html.empty() ? absl::OkStatus() : WritePage(arguments, std::move(map));
}

absl::Status InspectProgram(const InspectArguments& arguments, Input& input) {
  const std::string name = Quote(input.path().string());
  if (!arguments.variable.empty() || !arguments.html.empty()) {
    return BadInput(name, " is a program; --variable and --html need a plan, a map or logs");
  }
  ASSIGN_OR_RETURN(const std::string bytes, input.ReadAll());
  const absl::StatusOr<Program> program = ParseProgram(bytes);
  if (!program.ok()) return InContext(name, program.status());
  std::cout << ProgramText(*program);
  return absl::OkStatus();
}

absl::Status InspectLogs(const InspectArguments& arguments, const LogComparison& logs) {
  absl::Status verdict = logs.Verdict();
  if (absl::IsInvalidArgument(verdict)) return verdict;
  if (arguments.row) return BadInput("logs give no shapes; --row needs a plan or a map");
  std::cout << logs.Report();
  if (arguments.variable.empty() && arguments.html.empty()) return verdict;
  const LogComparison::LatestMap latest = logs.Latest();
  if (latest.map == nullptr) {
    return absl::FailedPreconditionError("--variable and --html need a whole line with owners");
  }
  BlockMap map = *latest.map;
  if (!arguments.variable.empty()) {
    ASSIGN_OR_RETURN(const std::string answer, LookUpLogged(map, arguments.variable));
    std::cout << "\nIn " << latest.name << ", " << answer;
  }
  if (!verdict.ok()) {
    map.warnings = {absl::StrCat(verdict.message(), ". This is the map that most lines give.")};
  }
  if (!arguments.html.empty()) RETURN_IF_ERROR(WritePage(arguments, std::move(map)));
  return verdict;
}

absl::Status Inspect(const InspectArguments& arguments) {
  if (arguments.row && arguments.variable.empty()) return BadInput("--row needs --variable NAME");
  if (arguments.paths.size() == 1 && checkpoint::LooksLikeCheckpoints(arguments.paths[0])) {
    if (!arguments.variable.empty() || !arguments.html.empty()) {
      return BadInput(
          "a checkpoint has no owners; --variable and --html need a plan, a map or logs");
    }
    return checkpoint::Inspect(arguments.paths[0], std::cout);
  }
  LogComparison logs;
  for (const std::string& path : arguments.paths) {
    ASSIGN_OR_RETURN(Input input, Input::Open(path));
    if (HoldsLogs(input)) {
      RETURN_IF_ERROR(AddLogs(input, logs));
    } else if (arguments.paths.size() > 1) {
      return BadInput(Quote(path), " is not a log, and only logs are inspected together; ",
                      "give it alone, or compare two plans with `blockmap diff`");
    } else {
      return input.kind() == Input::kProgram ? InspectProgram(arguments, input)
                                             : InspectMap(arguments, input);
    }
  }
  return InspectLogs(arguments, logs);
}

}  // namespace

Run InspectCommand(Flags& flags) {
  const auto arguments = std::make_shared<InspectArguments>();
  flags.Texts("paths", arguments->paths,
              "A plan, a block_map.json, a program, a checkpoint, or logs and folders of logs",
              Flags::kRequired);
  flags.Text("--variable", arguments->variable, "List only this variable's blocks",
             Flags::kOptional);
  flags.Number("--row", arguments->row, std::numeric_limits<int64_t>::min(),
               "Say who owns this row of the variable, or this key of a hashed table",
               Flags::kOptional);
  flags.Text("--html", arguments->html, "Draw the map on one self-contained page in this file",
             Flags::kOptional);
  return [arguments] { return Inspect(*arguments); };
}

}  // namespace blockmap::cli
