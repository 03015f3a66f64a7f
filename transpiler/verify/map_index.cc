#include "transpiler/verify/map_index.h"

#include "absl/container/flat_hash_set.h"
#include "absl/strings/match.h"
#include "base/text.h"
#include "plan/folder_layout.h"
#include "plan/plan.h"

namespace blockmap::verify {
namespace {

class MapVerifier {
 public:
  MapVerifier(const BlockMap& map, Faults& faults) : map_(map), faults_(faults) {}

  MapIndex Run() && {
    index_.map = &map_;
    index_.owned.resize(map_.pservers.size());
    CheckCluster();
    index_.persistable_named.reserve(map_.persistables.size());
    for (const Persistable& each : map_.persistables) {
      if (!index_.persistable_named.emplace(each.name, &each).second) {
        Fault("persistable ", Quote(each.name), " is listed twice");
      }
    }
    index_.variable_named.reserve(map_.variables.size());
    index_.block_named.reserve(map_.variables.size());
    for (const Variable& variable : map_.variables) AddVariable(variable);
    for (const Persistable& each : map_.persistables) AddPersistable(each);
    if (const std::string right = PlanFingerprint(map_); right != map_.fingerprint) {
      Fault("the fingerprint is ", QuoteIfOdd(map_.fingerprint),
            ", but the blocks, owners and mode give ", right);
    }
    return std::move(index_);
  }

 private:
  template <typename... Pieces>
  void Fault(const Pieces&... pieces) {
    faults_.Add(kMapFile, pieces...);
  }

  bool IsPserver(int pserver) const { return pserver >= 0 && pserver < std::ssize(map_.pservers); }

  void CheckCluster() {
    if (map_.trainers < 1) Fault("there are no trainers");
    if (map_.pservers.empty()) Fault("there are no pservers");
    if (map_.variables.empty()) Fault("there are no variables");
    if (map_.replicas < 1 || (map_.replicas > 1 && map_.replicas > std::ssize(map_.pservers))) {
      Fault("blocks cannot have ", map_.replicas, " owners among ",
            Counted(std::ssize(map_.pservers), "pserver"));
    }
    if (map_.replicas > 1 && (map_.mode != Mode::kSync || map_.target != Target::kNative)) {
      Fault("there are replicas, but the plan is not a native one for sync mode");
    }
    absl::flat_hash_set<absl::string_view> endpoints;
    for (const std::string& endpoint : map_.pservers) {
      if (!endpoints.insert(endpoint).second) {
        Fault("two pservers have the endpoint ", Quote(endpoint));
      }
    }
  }

  void AddVariable(const Variable& variable) {
    const int number = static_cast<int>(index_.variables.size());
    index_.variables.push_back({&variable, index_.FindPersistable(variable.name)});
    if (!index_.variable_named.emplace(variable.name, number).second) {
      Fault("variable ", Quote(variable.name), " is listed twice");
    }
    if (!DataTypeNamed(variable.dtype)) {
      Fault("variable ", Quote(variable.name), " has the unknown type ", Quote(variable.dtype));
    }
    if (variable.pull_rows && !variable.push_rows && !variable.frozen()) {
      Fault("table ", Quote(variable.name), " is pulled by rows but not pushed by rows");
    }
    if (!variable.whole_reason.empty() && variable.blocks.size() > 1) {
      Fault("variable ", Quote(variable.name), " is split although it is said to stay whole");
    }
    for (const Block& block : variable.blocks) {
      if (faults_.full()) return;
      AddBlock(variable, block, number);
    }
    if (variable.hashing) CheckHashing(variable);
    CheckTiling(variable);
    CheckClass(variable, index_.variables.back().persistable);
  }

  void CheckHashing(const Variable& table) {
    if (!table.pull_rows || table.shape.size() != 2 || table.shape[0] != Hashing::kShards) {
      Fault("hashed table ", Quote(table.name), " is not a matrix of ", Hashing::kShards,
            " virtual shards that is pulled by rows");
    } else if (table.hashing->key_bytes < table.row_elements() * table.element_bytes()) {
      Fault("a key of ", Quote(table.name), " counts for fewer bytes than its row has");
    }
  }

  void AddOwner(const Block& block, int64_t id, int pserver) {
    if (!IsPserver(pserver)) {
      return Fault("block ", Quote(block.name), " is owned by pserver ", pserver,
                   ", which does not exist");
    }
    std::vector<int64_t>& owned = index_.owned[pserver];
    if (!owned.empty() && owned.back() == id) {
      return Fault("block ", Quote(block.name), " is owned by pserver ", pserver, " twice");
    }
    owned.push_back(id);
  }

  void AddBlock(const Variable& variable, const Block& block, int number) {
    const int64_t id = std::ssize(index_.blocks);
    index_.blocks.push_back({&block, number});
    if (block.id != id) Fault("block ", Quote(block.name), " has id ", block.id, ", not ", id);
    AddOwner(block, id, block.pserver);
    for (const int replica : block.replicas) AddOwner(block, id, replica);
    if (const int64_t owners = 1 + std::ssize(block.replicas); owners != map_.replicas) {
      Fault("block ", Quote(block.name), " has ", Counted(owners, "owner"), " instead of ",
            map_.replicas);
    }
    const bool whole = variable.blocks.size() == 1;
    if (!index_.block_named.emplace(block.name, id).second) {
      Fault("two blocks are named ", Quote(block.name));
    } else if (whole ? block.name != variable.name : !absl::StartsWith(block.name, variable.name)) {
      Fault("block ", Quote(block.name), " is not named after its variable ", Quote(variable.name));
    } else if (!whole && index_.persistable_named.contains(block.name)) {
      Fault("block ", Quote(block.name), " has the name of a persistable");
    }
  }

  void CheckTiling(const Variable& variable) {
    const int64_t elements = variable.elements();
    if (elements == 0) {
      return Fault("variable ", Quote(variable.name), " has the shape ", ShapeText(variable.shape),
                   ", which cannot be tiled");
    }
    const int64_t row = variable.row_elements();
    int64_t covered = 0;
    const Block* previous = nullptr;
    for (const Block& block : variable.blocks) {
      if (block.offset_elements != covered) {
        return Fault("block ", Quote(block.name), " starts at element ", block.offset_elements,
                     " instead of ", covered, ", which leaves ",
                     block.offset_elements > covered ? "a gap" : "an overlap");
      }
      if (block.size_elements <= 0 || block.size_elements > elements - covered) {
        return Fault("block ", Quote(block.name), " has size ", block.size_elements,
                     ", where 1 to ", elements - covered, " elements are left of ",
                     Quote(variable.name));
      }
      if (block.size_elements % row != 0) {
        Fault("block ", Quote(block.name), " has size ", block.size_elements,
              ", which is not whole rows of ", row);
      }
      if (previous != nullptr && previous->pserver == block.pserver &&
          previous->replicas == block.replicas) {
        Fault("blocks ", Quote(previous->name), " and ", Quote(block.name),
              " are neighbours on pserver ", block.pserver, " and should be one block");
      }
      covered += block.size_elements;
      previous = &block;
    }
    if (covered != elements) {
      Fault("the blocks of ", Quote(variable.name), " cover ", covered, " of its ", elements,
            " elements");
    }
  }

  void CheckClass(const Variable& variable, const Persistable* listed) {
    const auto kind = variable.frozen() ? PersistableClass::kFrozen : PersistableClass::kParameter;
    if (listed == nullptr || listed->kind != kind) {
      return Fault("variable ", Quote(variable.name), " is not listed as a persistable of class ",
                   Name(kind));
    }
    if (listed->shape != variable.shape || listed->dtype != variable.dtype) {
      Fault(Quote(variable.name),
            " has one shape or type as a variable and another as a persistable");
    }
    if (listed->initializers < 1) Fault("variable ", Quote(variable.name), " has no initializer");
    if (variable.frozen() && listed->updates != 0) {
      Fault("frozen table ", Quote(variable.name), " has ", Counted(listed->updates, "update"));
    } else if (!variable.frozen() && listed->updates < 1) {
      Fault("parameter ", Quote(variable.name), " has no update");
    }
  }

  void AddPersistable(const Persistable& each) {
    if (each.kind == PersistableClass::kState) {
      AddState(each);
    } else if (each.kind == PersistableClass::kParameter &&
               !index_.variable_named.contains(each.name)) {
      Fault("parameter ", Quote(each.name), " has no blocks");
    } else if (each.kind == PersistableClass::kReplicated && !IsPserver(each.pserver)) {
      Fault("replicated ", Quote(each.name), " is held by pserver ", each.pserver,
            ", which does not exist");
    }
  }

  void AddState(const Persistable& state) {
    const auto found = index_.variable_named.find(state.parameter);
    if (found == index_.variable_named.end() || map_.variables[found->second].frozen()) {
      return Fault("state ", Quote(state.name), " follows ", Quote(state.parameter),
                   ", which is not an updated variable");
    }
    VariableEntry& entry = index_.variables[found->second];
    if (entry.variable->blocks.size() > 1 && state.shape != entry.variable->shape) {
      Fault("state ", Quote(state.name), " has the shape ", ShapeText(state.shape),
            ", so it cannot be cut with ", Quote(state.parameter));
    }
    entry.state.push_back(&state);
  }

  const BlockMap& map_;
  Faults& faults_;
  MapIndex index_;
};

}  // namespace

std::optional<MapIndex> VerifyMap(const BlockMap& map, Faults& faults) {
  MapIndex index = MapVerifier(map, faults).Run();
  if (!faults.empty()) return std::nullopt;
  return index;
}

}  // namespace blockmap::verify
