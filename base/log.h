#pragma once

#include "absl/strings/string_view.h"

namespace blockmap {

// Writes "<UTC time> <role>: <message>" to standard error as one line. There are no levels and no
// limit on length, since people debug from the block map line and it must never be missing or cut.
void Log(absl::string_view role, absl::string_view message);

}  // namespace blockmap
