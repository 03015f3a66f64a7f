#include "transpiler/verify/storage.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "base/text.h"
#include "plan/folder_layout.h"
#include "plan/plan.h"

namespace blockmap::verify {
namespace {

void CheckDeclaration(const ProgramIndex& program, const Piece& piece) {
  const Var* var = piece.of.dtype.empty()
                       ? program[piece.name].var
                       : program.ExpectTensor(piece.name, piece.of.dtype, piece.shape);
  if (var != nullptr && !var->persistable()) {
    program.Fault(Quote(piece.name), " is not declared persistable");
  }
}

void CheckWriters(const ProgramIndex& program, const Piece& piece, int64_t wanted,
                  const char* verb) {
  const int64_t writers = std::ssize(program[piece.name].writers);
  if (writers == wanted) return;
  program.Fault(Quote(piece.name), " is ", verb, " by ", Counted(writers, "op"), " instead of ",
                wanted);
}

void CheckInitialShape(const ProgramIndex& startup, int position, const Piece& piece) {
  const Op& op = startup.op(position);
  // The `shape` of an op with inputs, such as a reshape, need not spell out its result.
  const bool has_inputs =
      std::ranges::any_of(op.inputs, [](const Slot& slot) { return !slot.args.empty(); });
  if (!has_inputs && op.FindAttr("shape") != nullptr &&
      !std::ranges::equal(op.GetInts("shape"), piece.shape) &&
      (piece.split || ElementCount(op.GetInts("shape")) != ElementCount(piece.shape))) {
    startup.Fault(startup.OpText(position), " gives ", Quote(piece.name), " the shape ",
                  ShapeText(op.GetInts("shape")), " instead of ", ShapeText(piece.shape));
  }
}

void CheckOffset(const ProgramIndex& startup, int position, const Piece& piece) {
  const Op& op = startup.op(position);
  const bool keyed =
      op.FindAttr("blockmap_offset") != nullptr || op.FindAttr("blockmap_variable") != nullptr;
  if (!keyed && !(piece.split && absl::EndsWith(op.type, "_random"))) return;
  if (op.GetInt("blockmap_offset", -1) != piece.offset_elements ||
      op.GetString("blockmap_variable") != piece.of.name) {
    startup.Fault(startup.OpText(position), " does not draw ", Quote(piece.name), " from element ",
                  piece.offset_elements, " of ", Quote(piece.of.name));
  }
}

}  // namespace

void StorageVerifier::CheckPiece(const PserverPrograms& programs, const Piece& piece) {
  CheckDeclaration(programs.main, piece);
  CheckWriters(programs.main, piece, int64_t{piece.of.updates} * programs.steps, "updated");
  if (piece.of.initializers < 1) {
    return programs.startup.Fault("persistable ", Quote(piece.name), " has no initializer");
  }
  CheckDeclaration(programs.startup, piece);
  CheckWriters(programs.startup, piece, piece.of.initializers, "initialised");
  const bool native = map_.map->target == Target::kNative;
  for (const int writer : programs.startup[piece.name].writers) {
    CheckInitialShape(programs.startup, writer, piece);
    if (native) CheckOffset(programs.startup, writer, piece);
  }
  if (!native) CheckSeeds(programs.startup, piece);
}

// Stock starts every draw afresh from its seed, or from a new one if that is 0.
void StorageVerifier::CheckSeeds(const ProgramIndex& startup, const Piece& piece) {
  std::vector<int64_t> seeds;
  for (const int writer : startup[piece.name].writers) {
    const Op& op = startup.op(writer);
    if (op.FindAttr("seed") != nullptr) seeds.push_back(op.GetInt("seed"));
  }
  if (seeds.empty()) return;
  if (piece.split && seeds.back() != 0 && !block_seeds_.emplace(&piece.of, seeds.back()).second) {
    startup.Fault(Quote(piece.name), " is drawn with the seed of another block of ",
                  Quote(piece.of.name));
  }
  if (piece.of.kind != PersistableClass::kReplicated) return;
  const auto [first, is_first] = copy_seeds_.try_emplace(&piece.of, seeds);
  if (!is_first && (first->second != seeds || seeds.back() == 0)) {
    startup.Fault("replicated ", Quote(piece.name), " is not drawn as on other pservers");
  }
}

BlockOf StorageVerifier::Add(const PserverPrograms& programs) {
  BlockOf owned;
  owned.reserve(programs.main.program().top().vars.size());
  for (const int64_t id : map_.owned[programs.pserver]) {
    if (programs.main.full()) break;
    const Block& block = *map_.blocks[id].block;
    const VariableEntry& entry = map_.variables[map_.blocks[id].variable];
    const bool split = entry.variable->blocks.size() > 1;
    const Shape block_shape = BlockShape(*entry.variable, block);
    const auto add = [&](const Persistable& of) {
      const Piece piece = {of, absl::StrCat(of.name, BlockSuffix(*entry.variable, block)),
                           split ? block_shape : of.shape, block.offset_elements, split};
      CheckPiece(programs, piece);
      const Var* var = programs.main[piece.name].var;
      if (var != nullptr && !owned.emplace(var->name, id).second) {
        programs.main.Fault(Quote(piece.name), " stands for two different things");
      }
    };
    add(*entry.persistable);
    for (const Persistable* state : entry.state) add(*state);
  }
  CheckOtherVariables(programs, owned);
  return owned;
}

void StorageVerifier::CheckOtherVariables(const PserverPrograms& programs, const BlockOf& owned) {
  const auto misplaced = [&](const ProgramIndex& program, const Var& var) {
    program.Fault(Quote(var.name), " is declared, but the map does not put it on pserver ",
                  programs.pserver);
  };
  for (const Var& var : programs.main.program().top().vars) {
    if (owned.contains(var.name)) continue;
    const Persistable* listed = map_.FindPersistable(var.name);
    if (listed != nullptr && listed->kind == PersistableClass::kReplicated) {
      std::vector<int>& holders = holders_[listed];
      if (holders.empty() || map_.map->replicas > 1) holders.push_back(programs.pserver);
      CheckPiece(programs, {*listed, var.name, listed->shape});
    } else if (var.persistable() || map_.block_named.contains(var.name) ||
               (listed != nullptr && (listed->kind == PersistableClass::kState ||
                                      listed->kind == PersistableClass::kParameter))) {
      misplaced(programs.main, var);
    }
  }
  for (const Var& var : programs.startup.program().top().vars) {
    if (var.persistable() && programs.main[var.name].var == nullptr && !owned.contains(var.name)) {
      programs.startup.Fault("persistable ", Quote(var.name), " is not declared in ",
                             programs.main.file());
    }
  }
}

void StorageVerifier::Finish(Faults& faults) const {
  for (const Persistable& each : map_.map->persistables) {
    if (each.kind != PersistableClass::kReplicated) continue;
    const auto found = holders_.find(&each);
    if (found == holders_.end() || found->second.front() != each.pserver) {
      faults.Add(kMapFile, "pserver ", each.pserver, " is not the first to hold replicated ",
                 Quote(each.name));
    } else if (!std::ranges::equal(std::span(found->second).subspan(1), each.replicas)) {
      faults.Add(kMapFile, "replicated ", Quote(each.name),
                 " is not held by the pservers that are ", "listed as its replicas");
    } else if (std::ssize(found->second) < map_.map->replicas) {
      faults.Add(kMapFile, "replicated ", Quote(each.name), " is held by ",
                 Counted(std::ssize(found->second), "pserver"), " instead of at least ",
                 map_.map->replicas);
    }
  }
}

}  // namespace blockmap::verify
