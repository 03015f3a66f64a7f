#include "tests/support/folder_state.h"

#include "absl/strings/str_cat.h"
#include "base/files.h"
#include "base/hash.h"

namespace blockmap::test {

namespace fs = std::filesystem;

std::map<std::string, std::string> FolderState(const fs::path& folder) {
  std::map<std::string, std::string> state;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
    std::string& facts = state[entry.path().lexically_relative(folder)];
    facts = absl::StrCat(static_cast<int>(entry.symlink_status().permissions()));
    if (!entry.is_regular_file()) continue;
    absl::StrAppend(&facts, " ", HashText(StableHash(ReadFile(entry.path()).value())), " ",
                    entry.last_write_time().time_since_epoch().count());
  }
  return state;
}

}  // namespace blockmap::test
