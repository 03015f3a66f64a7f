// Fixtures as programs and plans, and plans as text to compare.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "blockmap/transpile.h"
#include "plan/plan.h"

namespace blockmap::test {

// A file of tests/fixtures/programs, such as "sgd_v1/main.pb".
std::filesystem::path FixturePath(const std::string& relative);

// The fixtures that have a main.pb, in order of name.
std::vector<std::string> FixtureNames();
ProgramPair FixturePrograms(const std::string& fixture);

// Makes the plan and verifies it.
absl::StatusOr<Plan> VerifiedPlan(const ProgramPair& programs, const TranspileOptions& options);

// Two trainers. Blocks may be small, so that a fixture's `w` and `table` are split over all
// pservers.
TranspileOptions SmallBlocks(int pservers, Mode mode = Mode::kSync);
Plan RealPlan(const std::string& fixture, int pservers, Mode mode = Mode::kSync);

// The top block as "type(inputs) -> outputs", an op a line, after an empty first line. Only ops
// whose line holds `containing` are listed.
std::string Listing(const Program& program, const std::string& containing = "");
std::string Listing(const OpBlock& block, const std::string& containing = "");

// "name: offset+size@pserver ...", a variable a line, after an empty first line.
std::string Layout(const BlockMap& map);

// Every program, serialized.
std::string AllBytes(const Plan& plan);

// Gives a variable another name throughout both programs.
void Rename(const std::string& from, const std::string& to, ProgramPair& programs);

}  // namespace blockmap::test
