#include "transpiler/verify/verify.h"

#include <iostream>
#include <memory>

#include "base/status.h"
#include "base/text.h"
#include "cli/command.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/checkpoint/report.h"

namespace blockmap::cli {
namespace {

absl::Status VerifyAndReport(const std::string& folder) {
  if (checkpoint::LooksLikeCheckpoints(folder)) return checkpoint::Verify(folder, std::cout);
  ASSIGN_OR_RETURN(const Verdict verdict, VerifyFolder(folder));
  if (!verdict.faults.empty()) {
    for (const std::string& fault : verdict.faults) std::cout << fault << '\n';
    return absl::DataLossError(absl::StrCat("the plan in ", Quote(folder), " has ",
                                            verdict.faults.size() == kMaxFaults ? "at least " : "",
                                            Counted(std::ssize(verdict.faults), "fault"),
                                            "; transpile it again"));
  }
  const BlockMap& map = verdict.map;
  int64_t blocks = 0;
  for (const Variable& variable : map.variables) blocks += std::ssize(variable.blocks);
  std::cout << "Plan " << map.fingerprint
            << " is sound: " << Counted(std::ssize(map.variables), "variable") << " in "
            << Counted(blocks, "block") << " on " << Counted(std::ssize(map.pservers), "pserver")
            << ", " << Counted(std::ssize(map.programs), "program") << ".\n";
  const auto saved = std::filesystem::path(folder) / checkpoint::kFolderOfARun;
  return checkpoint::LooksLikeCheckpoints(saved) ? checkpoint::Verify(saved, std::cout)
                                                 : absl::OkStatus();
}

}  // namespace

Run VerifyCommand(Flags& flags) {
  auto folder = std::make_shared<std::string>();
  flags.Text("plan", *folder, "A plan's folder, a checkpoint or a folder of checkpoints",
             Flags::kRequired);
  return [folder] { return VerifyAndReport(*folder); };
}

}  // namespace blockmap::cli
