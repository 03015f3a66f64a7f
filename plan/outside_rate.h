// How a trainer's program says that its learning rate is the trainers' to set.
#pragma once

namespace blockmap {

// On the first push. Its value is the rate's name.
inline constexpr const char* kOutsideRateAttribute = "outside_rate";

}  // namespace blockmap
