// Checks what each native pserver keeps from step to step: that it is where the map says, and is
// initialised and updated as often as the map says.
#pragma once

#include "absl/container/flat_hash_map.h"
#include "absl/strings/string_view.h"
#include "transpiler/verify/map_index.h"
#include "transpiler/verify/program_index.h"

namespace blockmap::verify {

struct PserverPrograms {
  int pserver = 0;
  ProgramIndex main;
  ProgramIndex startup;
};

// The id of the block that each of a pserver's variables is cut with. Keys view its main program.
using BlockOf = absl::flat_hash_map<absl::string_view, int64_t>;

class StorageVerifier {
 public:
  explicit StorageVerifier(const MapIndex& map) : map_(map) {}

  // Takes the pservers in order. Returns this one's blocks and their state.
  BlockOf Add(const PserverPrograms& programs);
  // Checks what only all pservers together can show.
  void Finish(Faults& faults) const;

 private:
  void CheckOtherVariables(const PserverPrograms& programs, const BlockOf& owned);

  const MapIndex& map_;
  absl::flat_hash_map<const Persistable*, int> first_holder_;
};

}  // namespace blockmap::verify
