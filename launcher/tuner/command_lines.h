// The arguments of `blockmap` that plan and launch a setting.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "launcher/tuner/config.h"

namespace blockmap::tuner {

using Words = std::vector<std::string>;

Words TranspileWords(const Config& config, Setting setting, const std::filesystem::path& plan);

// `plan` is empty if the trainer sends its own.
Words LaunchWords(const Config& config, const Stage& stage, Setting setting,
                  const std::filesystem::path& plan, const std::filesystem::path& log_folder);

// The same for the search stage. What a trial trains is thrown away, so it saves only if told
// where.
Words TrialWords(const Config& config, Setting setting, const std::filesystem::path& plan,
                 const std::filesystem::path& log_folder);

}  // namespace blockmap::tuner
