// What a program needs from a feed.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "blockmap/block_map.h"
#include "plan/program/program.h"

namespace blockmap {

// Ids or labels go from 0 to `count` - 1, or are the `exempt` value.
struct IndexRange {
  std::string of;  // "rows of table 'words'"
  int64_t count = 0;
  std::optional<int64_t> exempt;
};

struct ProgramInput {
  std::string name;
  DataType dtype = proto::VarType::FP32;
  Shape shape;                     // As declared: -1 where any size will do.
  bool goes_to_pservers = false;   // A setting of the update, such as a rate.
  std::vector<IndexRange> ranges;  // Known only where no op computes with the values first.
};

// The declared tensors that are read before anything writes them, in order of first use.
std::vector<ProgramInput> FindInputs(const BlockMap& map, const Program& program);

}  // namespace blockmap
