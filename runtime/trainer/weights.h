// The file of trained weights.
#pragma once

#include <filesystem>

#include "blockmap/client.h"
#include "runtime/executor/tensor.h"

namespace blockmap {

// So that a wrong path shows before training, and not after.
absl::Status CheckWeightsCanBeWritten(const std::filesystem::path& path);

// Writes the variables that pservers serve, a piece at a time, and what the trainer keeps in
// `scope`: frozen and unused parameters, and its own state. The optimizer's state is left out.
absl::Status WriteWeights(const std::filesystem::path& path, Client& client, const Scope& scope);

}  // namespace blockmap
