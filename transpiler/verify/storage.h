// Checks what each pserver keeps from step to step: that it is where the map says, and is
// initialised and updated as often as the map says.
#pragma once

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/string_view.h"
#include "transpiler/verify/map_index.h"
#include "transpiler/verify/program_index.h"

namespace blockmap::verify {

struct PserverPrograms {
  int pserver = 0;
  ProgramIndex main;
  ProgramIndex startup;
  int steps = 1;  // How many copies of the step `main` holds.
};

// The id of the block that each of a pserver's variables is cut with. Keys view its main program.
using BlockOf = absl::flat_hash_map<absl::string_view, int64_t>;

// One pserver's block or copy of a persistable.
struct Piece {
  const Persistable& of;
  std::string name;
  std::span<const int64_t> shape;
  int64_t offset_elements = 0;
  bool split = false;
};

class StorageVerifier {
 public:
  explicit StorageVerifier(const MapIndex& map) : map_(map) {}

  // Takes the pservers in order. Returns this one's blocks and their state.
  BlockOf Add(const PserverPrograms& programs);
  // Checks what only all pservers together can show.
  void Finish(Faults& faults) const;

 private:
  void CheckPiece(const PserverPrograms& programs, const Piece& piece);
  void CheckSeeds(const ProgramIndex& startup, const Piece& piece);
  void CheckOtherVariables(const PserverPrograms& programs, const BlockOf& owned);

  const MapIndex& map_;
  absl::flat_hash_map<const Persistable*, std::vector<int>> holders_;  // Of replicated variables.
  // For fluid-1.8: the seeds that blocks have used, and those of each replicated variable.
  absl::flat_hash_set<std::pair<const Persistable*, int64_t>> block_seeds_;
  absl::flat_hash_map<const Persistable*, std::vector<int64_t>> copy_seeds_;
};

}  // namespace blockmap::verify
