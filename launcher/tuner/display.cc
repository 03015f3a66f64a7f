#include "launcher/tuner/display.h"

#include <unistd.h>

#include <iostream>

#include "absl/strings/str_cat.h"
#include "base/log.h"
#include "launcher/local/progress.h"

namespace blockmap::tuner {

void Display::Say(const std::string& message) {
  Show({});
  Log("tune", message);
}

void Display::Show(const std::vector<std::string>& parts) {
  const int columns = launcher::TerminalColumns(STDERR_FILENO).value_or(0);
  std::string line;
  for (const std::string& part : parts) {
    const std::string longer = line.empty() ? part : absl::StrCat(line, "  ", part);
    if (std::ssize(longer) < columns) line = longer;
  }
  if (line != drawn_) std::cerr << "\r\x1b[K" + line;
  drawn_ = line;
}

}  // namespace blockmap::tuner
