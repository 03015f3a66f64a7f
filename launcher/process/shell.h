// Words to and from shell text.
#pragma once

#include <string>
#include <vector>

#include "absl/strings/string_view.h"

namespace blockmap::launcher {

// What a shell reads back as that one word. A word with control characters, or that is not UTF-8,
// stays on one line and needs bash.
std::string ShellWord(absl::string_view word);
std::string ShellLine(const std::vector<std::string>& words);

// Runs the user's shell `text` with `arguments` added to its end, which no shell reads.
std::vector<std::string> ShellCommand(absl::string_view text,
                                      const std::vector<std::string>& arguments);

}  // namespace blockmap::launcher
