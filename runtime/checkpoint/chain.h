// A large block of a table is saved as a chain: all its rows once, and then those that each later
// checkpoint has changed. A checkpoint has hard links to the earlier files of its chains. So each
// is whole by itself, and may be copied, moved or removed without regard to the others.
#pragma once

#include <variant>

#include "runtime/checkpoint/piece_file.h"
#include "runtime/checkpoint/row_reader.h"

namespace blockmap::checkpoint {

// The names of a block's files in one save. No other save of any job has the same.
struct ChainFiles {
  ChainFiles(const std::filesystem::path& checkpoint, int64_t job_token, int64_t block_id);

  std::filesystem::path whole;
  std::filesystem::path changes;
};

// Whether it is such a name. Checkpoints that have the same one share that file.
bool IsChainFile(const std::string& name);
bool IsFileOfChanges(const std::string& name);

struct ChangedBlock {
  int64_t id = 0;  // In the map.
  std::variant<ChangedRows, TablePart> changes;
  int64_t steps = 0;  // Since the parent.
};

class ChainWriter {
 public:
  // `disk` must outlive it.
  explicit ChainWriter(FileSystem& disk) : disk_(disk) {}

  // False once the disk has turned out to have no hard links.
  bool can_link() const { return can_link_; }

  // Writes the changes, and links to what `parent` has of the block. A chain that would grow too
  // long or too heavy is compacted instead, from its files alone. Returns a manifest of the block.
  absl::StatusOr<Manifest> Extend(const Source& parent, const ChangedBlock& block,
                                  const ChainFiles& files,
                                  absl::FunctionRef<absl::Status()> check_cancelled);

 private:
  absl::Status LinkAll(const Manifest& part, const std::filesystem::path& from,
                       const std::filesystem::path& to);

  FileSystem& disk_;
  bool can_link_ = true;
};

}  // namespace blockmap::checkpoint
