#include "tests/support/plans.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "base/status.h"
#include "plan/codec/codec.h"
#include "tests/support/locations.h"
#include "transpiler/pipeline.h"

namespace blockmap::test {
namespace {

std::string SlotsText(const std::vector<Slot>& slots) {
  std::vector<std::string> names;
  ForEachArg(slots, [&](const std::string& name) { names.push_back(name); });
  return absl::StrJoin(names, ", ");
}

}  // namespace

std::filesystem::path FixturePath(const std::string& relative) {
  return SourcePath("tests/fixtures/programs/" + relative);
}

std::vector<std::string> FixtureNames() {
  std::vector<std::string> names;
  for (const auto& folder : std::filesystem::directory_iterator(FixturePath(""))) {
    if (exists(folder.path() / "main.pb")) names.push_back(folder.path().filename());
  }
  std::ranges::sort(names);
  return names;
}

ProgramPair FixturePrograms(const std::string& fixture) {
  return {ReadProgram(FixturePath(fixture + "/main.pb")).value(),
          ReadProgram(FixturePath(fixture + "/startup.pb")).value()};
}

absl::StatusOr<Plan> VerifiedPlan(const ProgramPair& programs, const TranspileOptions& options) {
  ASSIGN_OR_RETURN(Plan plan, MakePlan(programs.main, programs.startup, options));
  RETURN_IF_ERROR(CheckOwnPlan(plan));
  return plan;
}

TranspileOptions SmallBlocks(int pservers, Mode mode) {
  return {
      .pservers = absl::StrCat(pservers), .trainers = 2, .mode = mode, .min_block_elements = 1024};
}

Plan RealPlan(const std::string& fixture, int pservers, Mode mode) {
  return VerifiedPlan(FixturePrograms(fixture), SmallBlocks(pservers, mode)).value();
}

std::string Listing(const Program& program, const std::string& containing) {
  return Listing(program.top(), containing);
}

std::string Listing(const OpBlock& block, const std::string& containing) {
  std::string text = "\n";
  for (const Op& op : block.ops) {
    const std::string outputs = SlotsText(op.outputs);
    const std::string line = absl::StrCat(op.type, "(", SlotsText(op.inputs), ")",
                                          outputs.empty() ? "" : " -> ", outputs, "\n");
    if (absl::StrContains(line, containing)) text += line;
  }
  return text;
}

std::string Layout(const BlockMap& map) {
  std::string text = "\n";
  for (const Variable& variable : map.variables) {
    text += variable.name + ":";
    for (const Block& block : variable.blocks) {
      absl::StrAppend(&text, " ", block.offset_elements, "+", block.size_elements, "@",
                      block.pserver);
    }
    text += "\n";
  }
  return text;
}

std::string AllBytes(const Plan& plan) {
  std::string bytes;
  ForEachProgram(plan, [&](const std::string&, const Program& program) {
    bytes += SerializeProgram(program);
  });
  return bytes;
}

void Rename(const std::string& from, const std::string& to, ProgramPair& programs) {
  const auto rename = [&](std::string& name) {
    if (name == from) name = to;
  };
  for (Program* program : {&programs.main, &programs.startup}) {
    for (OpBlock& block : program->blocks) {
      for (Var& var : block.vars) rename(var.name);
      for (Op& op : block.ops) {
        ForEachArg(op.inputs, rename);
        ForEachArg(op.outputs, rename);
      }
    }
  }
}

}  // namespace blockmap::test
