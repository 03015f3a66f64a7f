// A program in PIR, the format of Paddle 3, as its JSON file has it. docs/pir.md describes both.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "plan/program/program.h"

namespace blockmap::pir {

// The last version that a release of Paddle is known to write, that of 3.3.
inline constexpr int kMaxVersion = 4;

inline constexpr absl::string_view kCombine = "builtin.combine";
inline constexpr absl::string_view kSplit = "builtin.split";

// How a plan's file starts.
inline constexpr absl::string_view kAdditionsStart = R"({"blockmap":)";

using ValueId = int64_t;
inline constexpr ValueId kNoValue = 0;  // Stands for an operand that is left out.

// A result of an op of the top block.
struct Value {
  int producer = 0;
  // Without a name. Absent if the op makes no such result, and of kind RAW if that is no tensor.
  std::optional<Var> type;
  bool is_persistable = false;
};

// An op of the top block, together with those in its regions.
struct Operation {
  std::string name;  // "pd_op.adam_"
  std::vector<ValueId> operands;
  std::vector<ValueId> results;
  std::vector<Attr> attrs;

  bool has_regions = false;
  std::vector<ValueId> captured;  // The outer values that ops in its regions use.
  std::vector<ValueId> changed;   // Those of them that they change in place.

  // The variable that it reads from the scope or the feed, or else the one that it sets there.
  std::string source_name;
  std::string target_name;

  std::string json;  // All of it, for writing it again.
};

// What a plan's file has beside the program. Paddle skips it, and would not know these ops.
struct Additions {
  struct OwnOp {
    size_t before = 0;  // The index of the op of Paddle's that follows it.
    Op op;
  };
  proto::PlanStamp stamp;
  absl::flat_hash_map<ValueId, std::string> names;
  std::vector<Var> vars;
  std::vector<OwnOp> ops;
};

// Every operand is kNoValue or an earlier op's result.
struct Document {
  std::string base_code;  // As JSON.
  std::vector<Operation> ops;
  absl::flat_hash_map<ValueId, Value> values;
  ValueId max_id = 0;  // Also of the values within regions.
  std::optional<Additions> additions;
};

// Whether a text that starts so is meant to be PIR.
bool StartsAsPir(absl::string_view start);

absl::StatusOr<Document> ParseDocument(absl::string_view text);

}  // namespace blockmap::pir
