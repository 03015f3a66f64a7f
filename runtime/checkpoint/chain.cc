#include "runtime/checkpoint/chain.h"

#include <algorithm>
#include <set>

#include "base/hash.h"
#include "base/status.h"

namespace blockmap::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr const char* kWholePrefix = "block_";
constexpr const char* kChangesPrefix = "changes_";

template <typename AnyManifest, typename Visit>
void ForEachVariable(AnyManifest& manifest, const Visit& visit) {
  for (auto& each : manifest.tensors) visit(each.second);
  for (auto& each : manifest.tables) visit(each.second);
}

// Cuts a piece down to its share of the window. Returns false if it has none.
bool Clip(Piece& piece, const Piece& window, bool is_hashed, int64_t element_bytes) {
  const int64_t begin = std::max(piece.offset_elements, window.offset_elements);
  const int64_t end = std::min(piece.end(), window.end());
  if (begin >= end) return false;
  if (is_hashed) {
    piece.before += begin - piece.offset_elements;
    piece.after += piece.end() - end;
  } else {
    piece.position += (begin - piece.offset_elements) * element_bytes;
  }
  piece.offset_elements = begin;
  piece.size_elements = end - begin;
  return true;
}

// What the parent has of the ranges that `changes` are for, whatever layout saved it.
Manifest Inherited(const Manifest& parent, const Manifest& changes) {
  Manifest part;
  std::map<int, int> files;
  const auto add_file = [&](Piece& piece) {
    const auto [found, is_new] = files.try_emplace(piece.file, part.files.size());
    if (is_new) part.files.push_back(parent.files[piece.file]);
    piece.file = found->second;
  };
  const auto inherit = [&](const auto& wanted, const auto& earlier, auto& kept, bool is_hashed) {
    for (const auto& [name, changed] : wanted) {
      const Piece& window = changed.changes.front().piece;
      auto& saved = kept[name] = changed;
      saved.changes.clear();
      for (Piece piece : earlier.at(name).pieces) {
        if (!Clip(piece, window, is_hashed, DataTypeBytes(saved.dtype))) continue;
        add_file(saved.pieces.emplace_back(piece));
      }
      // The rows of a change are found by their ids, so its position stays.
      for (Change change : earlier.at(name).changes) {
        if (!Clip(change.piece, window, is_hashed, 0)) continue;
        add_file(saved.changes.emplace_back(std::move(change)).piece);
      }
    }
  };
  inherit(changes.tensors, parent.tensors, part.tensors, false);
  inherit(changes.tables, parent.tables, part.tables, true);
  return part;
}

// So a load reads at most about twice the block, and opens a bounded number of files.
bool NeedsCompaction(const Manifest& inherited, const SavedFile& new_changes) {
  std::set<std::string> parents;
  ForEachVariable(inherited, [&](const auto& saved) {
    for (const Change& change : saved.changes) parents.insert(change.parent);
  });
  int64_t surplus = new_changes.bytes;
  for (const SavedFile& file : inherited.files) {
    if (!IsChainFile(file.name)) return true;  // It has other variables too, and a common name.
    surplus += IsFileOfChanges(file.name) ? file.bytes : -file.bytes;
  }
  return parents.size() >= kMaxChanges || surplus > 0;
}

absl::StatusOr<Manifest> Compact(FileSystem& disk, const Manifest& chain, const ChangedBlock& block,
                                 const fs::path& path,
                                 absl::FunctionRef<absl::Status()> check_cancelled) {
  Reader reader(path.parent_path(), chain);
  const auto* const rows = std::get_if<ChangedRows>(&block.changes);
  const auto source = [&](size_t index, int64_t offset_elements, std::span<std::byte> out) {
    const Range& range = rows->ranges[index];
    RETURN_IF_ERROR(check_cancelled());
    return reader.Read(chain.tensors.at(range.persistable->name),
                       range.offset_elements + offset_elements, out);
  };
  if (rows != nullptr) return WritePieces(disk, path, rows->ranges, source, {});

  const auto& changed = std::get<TablePart>(block.changes);
  TableReader keys(path.parent_path(), chain, chain.tables.begin()->second);
  TablePart whole = {changed.table, changed.first_shard};
  for (int64_t i = 0; i < std::ssize(changed.counts); ++i) {
    ASSIGN_OR_RETURN(whole.counts.emplace_back(), keys.Count(whole.first_shard + i));
  }
  whole.fill = [&](size_t index, std::byte* out) -> absl::Status {
    ASSIGN_OR_RETURN(const KeyShard read,
                     keys.Read(whole.first_shard + static_cast<int64_t>(index)));
    if (read.counts() != whole.counts[index]) return absl::DataLossError("its keys do not add up");
    std::copy_n(read.data(), whole.BytesOfShard(index), out);
    return check_cancelled();
  };
  return WritePieces(disk, path, {}, source, {&whole, 1});
}

absl::StatusOr<Manifest> WriteChanges(FileSystem& disk, const fs::path& path,
                                      const ChangedBlock& block) {
  if (const auto* rows = std::get_if<ChangedRows>(&block.changes)) {
    return WriteChangedRows(disk, path, *rows);
  }
  const auto no_ranges = [](size_t, int64_t, std::span<std::byte>) { return absl::OkStatus(); };
  return WritePieces(disk, path, {}, no_ranges, {&std::get<TablePart>(block.changes), 1});
}

}  // namespace

ChainFiles::ChainFiles(const fs::path& checkpoint, int64_t job_token, int64_t block_id) {
  const uint64_t save = StableHash(checkpoint.filename().string(), job_token);
  const std::string end = absl::StrCat(block_id, "_", HashText(save), ".safetensors");
  whole = checkpoint / (kWholePrefix + end);
  changes = checkpoint / (kChangesPrefix + end);
}

bool IsChainFile(const std::string& name) {
  return name.starts_with(kWholePrefix) || IsFileOfChanges(name);
}

bool IsFileOfChanges(const std::string& name) { return name.starts_with(kChangesPrefix); }

absl::Status ChainWriter::LinkAll(const Manifest& part, const fs::path& from, const fs::path& to) {
  for (const SavedFile& file : part.files) {
    // The check finds a file that was cut short or replaced, before a later checkpoint has it too.
    if (std::error_code absent;
        !std::cmp_equal(fs::file_size(from / file.name, absent), file.bytes)) {
      return absl::DataLossError(absl::StrCat(file.name, " is missing, or has another size"));
    }
    RETURN_IF_ERROR(disk_.Link(from / file.name, to / file.name));
  }
  return absl::OkStatus();
}

absl::StatusOr<Manifest> ChainWriter::Extend(const Source& parent, const ChangedBlock& block,
                                             const ChainFiles& files,
                                             absl::FunctionRef<absl::Status()> check_cancelled) {
  const auto naming_parent = [&](const absl::Status& status) {
    return absl::IsDataLoss(status) ? NamingCheckpoint(parent.path, status) : status;
  };
  ASSIGN_OR_RETURN(Manifest changes, WriteChanges(disk_, files.changes, block));
  ForEachVariable(changes, [&](auto& saved) {
    saved.changes.front().parent = parent.manifest.stated_checksum;
    saved.changes.front().steps = block.steps;
  });
  Manifest chain = Inherited(parent.manifest, changes);
  if (can_link_ && !NeedsCompaction(chain, changes.files.front())) {
    const absl::Status linked = LinkAll(chain, parent.path, files.changes.parent_path());
    can_link_ = !absl::IsUnimplemented(linked);
    if (can_link_) {
      RETURN_IF_ERROR(naming_parent(linked));
      AddPart(changes, chain);
      return chain;
    }
  }
  for (SavedFile& file : chain.files) file.name = fs::absolute(parent.path / file.name);
  AddPart(changes, chain);
  absl::StatusOr<Manifest> compacted = Compact(disk_, chain, block, files.whole, check_cancelled);
  RETURN_IF_ERROR(naming_parent(compacted.status()));
  ForEachVariable(changes, [](auto& saved) { saved.changes.front().is_merged = true; });
  AddPart(changes, *compacted);
  return compacted;
}

}  // namespace blockmap::checkpoint
