// The JSON Lines that `blockmap train` leaves in its folder.
#pragma once

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

namespace blockmap::test {

// The events of one kind from a process such as "trainer_0", in order.
std::vector<nlohmann::json> ReadEvents(const std::filesystem::path& run, const std::string& process,
                                       const std::string& event = "step");

}  // namespace blockmap::test
