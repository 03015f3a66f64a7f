// A file that `blockmap inspect` was given. It is opened once and never rewound, so a pipe will do.
#pragma once

#include <filesystem>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "base/input_file.h"
#include "blockmap/block_map.h"

namespace blockmap {

class Input {
 public:
  enum Kind { kFolder, kMap, kProgram, kLog };

  // Tells the kind by the first bytes and, where those are damaged, by the extension.
  static absl::StatusOr<Input> Open(const std::filesystem::path& path);

  Kind kind() const { return kind_; }
  const std::filesystem::path& path() const { return file_.path(); }
  bool may_be_endless() const { return !file_.has_size(); }

  // The next piece of the file, valid until the next call. Empty at the end.
  absl::StatusOr<absl::string_view> Read();
  // In place of Read: all of the file, up to kMaxFileBytes.
  absl::StatusOr<std::string> ReadAll();
  // In place of Read, for a plan's folder or a map.
  absl::StatusOr<BlockMap> ReadMap();

 private:
  explicit Input(InputFile file) : file_(std::move(file)) {}

  InputFile file_;
  Kind kind_ = kFolder;
  std::string piece_;
  bool piece_unread_ = false;
};

}  // namespace blockmap
