#include "tests/support/locations.h"

#include <cstdlib>
#include <stdexcept>

namespace blockmap::test {

std::filesystem::path SourcePath(const std::string& relative) {
  return std::filesystem::path(BLOCKMAP_SOURCE_DIR) / relative;
}

std::filesystem::path BlockmapBinary() {
  return std::filesystem::path(BLOCKMAP_BINARY_DIR) / "blockmap";
}

ScratchFolder::ScratchFolder() {
  std::string pattern = std::filesystem::temp_directory_path() / "blockmap-test-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr) throw std::runtime_error("cannot make " + pattern);
  path_ = pattern;
}

ScratchFolder::~ScratchFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

}  // namespace blockmap::test
