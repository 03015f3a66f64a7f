// What the user sees on standard error while the search runs.
#pragma once

#include <string>
#include <vector>

namespace blockmap::tuner {

// Logs lines, and on a terminal keeps one below them that is redrawn.
class Display {
 public:
  Display() = default;
  Display(const Display&) = delete;
  Display& operator=(const Display&) = delete;
  ~Display() { Show({}); }

  void Say(const std::string& message);
  // Leaves out the parts that do not fit, since a line that wraps cannot be redrawn.
  void Show(const std::vector<std::string>& parts);

 private:
  std::string drawn_;
};

}  // namespace blockmap::tuner
