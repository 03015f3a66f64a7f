// Reads the dimensions of a configuration.
#pragma once

#include "base/config_value.h"
#include "launcher/tuner/space.h"

namespace blockmap::tuner {

inline constexpr const char* kBatchSize = "batch_size";

// Notes faults in `root`, and the space is then of no use.
Space ReadSpace(const ConfigValue& root);

// Notes a fault in `parent` unless `key` can be the name of a command's flag.
void CheckParameterKey(const ConfigValue& parent, const std::string& key);

}  // namespace blockmap::tuner
