// Programs to and from bytes.
#pragma once

#include <filesystem>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "plan/program/program.h"
#include "plan/program/structure.h"

namespace blockmap {

// Reads PIR, or a ProgramDesc in binary or text form. The result has passed CheckStructure.
absl::StatusOr<Program> ParseProgram(absl::string_view bytes);
absl::StatusOr<Program> ReadProgram(const std::filesystem::path& path);

struct ProgramWithBytes {
  Program program;
  std::string bytes;
};
// For a caller that needs the file's bytes too, since a pipe can be read only once.
absl::StatusOr<ProgramWithBytes> ReadProgramWithBytes(const std::filesystem::path& path);

// PIR if it was read from that, and else the binary form. A plan stamp is written first, where
// StartsWithPlanStamp finds it.
std::string SerializeProgram(const Program& program);
bool StartsWithPlanStamp(absl::string_view bytes);

}  // namespace blockmap
