// What a folder holds, to compare before and after a command.
#pragma once

#include <filesystem>
#include <map>
#include <string>

namespace blockmap::test {

// By relative path: each entry's mode, and for a file also its checksum and when it was written.
std::map<std::string, std::string> FolderState(const std::filesystem::path& folder);

// Makes `folder` the working folder of the test, and of the commands that it starts.
class WorkingFolder {
 public:
  explicit WorkingFolder(const std::filesystem::path& folder) {
    std::filesystem::current_path(folder);
  }
  WorkingFolder(const WorkingFolder&) = delete;
  WorkingFolder& operator=(const WorkingFolder&) = delete;
  ~WorkingFolder() { std::filesystem::current_path(earlier_); }

 private:
  const std::filesystem::path earlier_ = std::filesystem::current_path();
};

}  // namespace blockmap::test
