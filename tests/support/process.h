// Runs the `blockmap` executable as a user would.
#pragma once

#include <string>
#include <vector>

namespace blockmap::test {

struct Outcome {
  int status = -1;  // The exit status, or 128 plus the signal that ended the process.
  std::string out;
  std::string err;
};

// No shell is involved, and standard input is empty.
Outcome RunBlockmap(const std::vector<std::string>& arguments);

}  // namespace blockmap::test
