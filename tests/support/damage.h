// Random edits to a program that keep it well formed on the wire, so that they reach the analysis.
#pragma once

#include <random>

#include "plan/plan.h"

namespace blockmap::test {

// Makes one edit to either program, such as a person or a faulty tool might: an op dropped, moved,
// repeated or retyped, an argument or attribute changed, a variable renamed or redeclared.
void Damage(std::mt19937_64& random, ProgramPair& programs);

// Makes one edit to a text of JSON that mostly keeps it JSON: a number or a string is replaced, as
// a rule by another one of the text.
std::string DamageJson(std::mt19937_64& random, absl::string_view json);

}  // namespace blockmap::test
