#pragma once

#include <string>

#include "launcher/tuner/findings.h"

namespace blockmap::tuner {

// The class that the report's style sheet gives a setting's mark and row.
const char* StyleOf(const Findings& findings, Setting setting);

// An SVG element: each tried setting's metric against its peak memory, and the limit. A mark links
// to "#s<setting>".
std::string ChartSvg(const Findings& findings);

}  // namespace blockmap::tuner
