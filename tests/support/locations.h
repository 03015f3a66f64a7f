// Where tests find their inputs and put their outputs.
#pragma once

#include <filesystem>
#include <string>

namespace blockmap::test {

// A path under the checkout, such as "examples/digits/main.pb".
std::filesystem::path SourcePath(const std::string& relative);

// The `blockmap` executable of this build.
std::filesystem::path BlockmapBinary();

// A fresh folder, removed with all that it holds when this goes out of scope.
class ScratchFolder {
 public:
  ScratchFolder();
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder();

  const std::filesystem::path& path() const { return path_; }
  std::filesystem::path operator/(const std::string& name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

}  // namespace blockmap::test
