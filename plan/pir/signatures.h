// How PIR's ops correspond to a ProgramDesc's. PIR has operands by position, and a ProgramDesc has
// slots by name.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"

namespace blockmap::pir {

// An op that has no signature keeps its name, with this prefix. So it is never taken for the
// ProgramDesc's op of the same name, which may compute something else.
inline constexpr absl::string_view kPaddleDialect = "pd_op.";

struct Signature {
  struct Operand {
    std::string slot;
    std::string attribute;  // If there is one, a constant operand becomes that.
  };
  std::string type;
  std::vector<Operand> operands;
  std::vector<std::string> results;
  std::vector<std::pair<std::string, std::string>> renamed_attributes;
};

// Null for the many ops that only trainers run. It also serves an op's form that works in place.
const Signature* FindSignature(absl::string_view name);

bool IsOptimizerNamed(absl::string_view name);

// The operand whose memory that result of the op has.
std::optional<size_t> OperandChangedInPlace(absl::string_view name, size_t result);

}  // namespace blockmap::pir
