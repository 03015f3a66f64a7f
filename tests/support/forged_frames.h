// Frames as a peer that breaks the rules would send them.
#pragma once

#include <functional>
#include <string>

#include "runtime/wire/message.h"

namespace blockmap::test {

// The header's sizes are left as they are if what they count is empty.
std::string FrameBytes(wire::Header header, const std::string& payload = "");
// `message` is a Control in protobuf's text format.
std::string ControlBytes(const std::string& message, const std::string& attachment = "",
                         wire::RequestId request = 0);

// Any kind of frame or message, mostly with small numbers in its fields, since others are refused
// at once. `draw` gives a number from 0 to 255.
std::string RandomFrame(const std::function<int()>& draw);

}  // namespace blockmap::test
