#include "transpiler/verify/totals.h"

#include <algorithm>
#include <optional>

#include "absl/strings/strip.h"
#include "base/text.h"
#include "plan/folder_layout.h"
#include "plan/plan.h"

namespace blockmap::verify {
namespace {

std::string PserverFile(int pserver) { return ProgramFileName(PserverStem(pserver)); }

// Reductions write a total, then the op at `end` completes it, and only then is it read.
void CheckOrder(const ProgramIndex& main, int end, const std::string& name) {
  const Usage& usage = main[name];
  for (const int writer : usage.writers) {
    if (writer == end || (writer < end && main.op(writer).type == kReduceOp)) continue;
    return main.Fault(main.OpText(writer), " writes total ", Quote(name), ", which ",
                      main.OpText(end), " completes");
  }
  if (!usage.readers.empty() && usage.readers.front() < end) {
    main.Fault(main.OpText(usage.readers.front()), " reads total ", Quote(name),
               " before its stage has ended");
  }
}

}  // namespace

void TotalsVerifier::Add(const PserverPrograms& programs, const BlockOf& block_of) {
  const ProgramIndex& main = programs.main;
  std::optional<int64_t> previous;
  for (int position = 0; position < main.op_count() && !main.full(); ++position) {
    const Op& op = main.op(position);
    if (op.type == kReduceOp) AddReduction(programs, position, block_of);
    if (op.type != kTotalsOp) continue;
    // Pservers that met their stages in different orders would wait for each other.
    const int64_t stage = op.GetInt("stage");
    if (previous && stage <= *previous) {
      main.Fault(main.OpText(position), " ends stage ", stage, " after stage ", *previous);
    }
    previous = stage;
    AddStage(programs, position);
  }
}

void TotalsVerifier::AddReduction(const PserverPrograms& programs, int position,
                                  const BlockOf& block_of) {
  const ProgramIndex& main = programs.main;
  const std::string* part = main.ExpectInput(position, "X");
  const std::string* total = main.ExpectOutput(position, "Out");
  if (part == nullptr || total == nullptr) return;
  const int end = main[*total].last_writer();
  if (end < 0 || main.op(end).type != kTotalsOp) {
    main.Fault(main.OpText(position), " adds to total ", Quote(*total), ", which no later ",
               kTotalsOp, " completes");
  }
  const auto found = block_of.find(*part);
  if (found == block_of.end()) return;
  const BlockEntry& entry = map_.blocks[found->second];
  const Variable& variable = map_.VariableOf(found->second);
  if (variable.blocks.size() == 1 && map_.map->replicas == 1) return;
  Parts& parts = parts_[{*total, absl::StripSuffix(*part, BlockSuffix(variable, *entry.block))}];
  parts.variable = entry.variable;
  parts.copies.emplace_back(found->second, programs.pserver);
}

void TotalsVerifier::AddStage(const PserverPrograms& programs, int position) {
  const ProgramIndex& main = programs.main;
  const Op& op = main.op(position);
  const int64_t number = op.GetInt("stage");
  const int64_t participants = op.GetInt("participants");
  Stage& stage = stages_.try_emplace(number, Stage{programs.pserver, participants}).first->second;
  ++stage.ops;
  if (participants != stage.participants) {
    main.Fault("stage ", number, " has ", Counted(participants, "participant"), " here but ",
               stage.participants, " in ", PserverFile(stage.first_pserver));
  }
  const std::span<const std::string> names = op.Outputs("Out");
  const std::vector<int64_t> ids = op.GetInts("ids");
  if (ids.size() != names.size()) {
    return main.Fault(main.OpText(position), " has ", Counted(std::ssize(ids), "id"), " for ",
                      Counted(std::ssize(names), "total"));
  }
  for (size_t i = 0; i < names.size() && !main.full(); ++i) {
    AddTotal(programs, position, names[i], number, ids[i]);
  }
}

void TotalsVerifier::AddTotal(const PserverPrograms& programs, int position,
                              const std::string& name, int64_t stage, int64_t id) {
  const ProgramIndex& main = programs.main;
  const auto [entry, is_new] = totals_.try_emplace(name, Total{programs.pserver, stage, id});
  Total& total = entry->second;
  if (total.first_pserver != programs.pserver) {
    stages_[stage].shared_total = name;
  } else if (!is_new) {
    return main.Fault("total ", Quote(name), " is completed twice");
  }
  CheckOrder(main, position, name);
  total.has_part |= main[name].WrittenBefore(position);
  if (total.stage != stage || total.id != id) {
    main.Fault("total ", Quote(name), " has id ", id, " in stage ", stage, " here but id ",
               total.id, " in stage ", total.stage, " in ", PserverFile(total.first_pserver));
  }
  const absl::string_view holder = names_.try_emplace({stage, id}, name).first->second;
  if (holder != name) {
    main.Fault("totals ", Quote(holder), " and ", Quote(name), " share id ", id, " in stage ",
               stage);
  }
}

void TotalsVerifier::CheckStage(int64_t number, const Stage& stage, Faults& faults) const {
  const auto fault = [&](const std::string& what) {
    faults.Add(PserverFile(stage.first_pserver), "stage ", number, " ", what);
  };
  const bool shared = !stage.shared_total.empty();
  const int64_t pservers = std::ssize(map_.map->pservers);
  if (map_.map->replicas > 1 && stage.ops != pservers) {
    fault(absl::StrCat("is ended by ", Counted(stage.ops, "pserver"), ", but with replicas all ",
                       pservers, " must end it"));
  } else if (shared && map_.map->mode == Mode::kAsync) {
    fault(absl::StrCat("shares total ", Quote(stage.shared_total), " in async mode"));
  } else if (const int64_t right = shared ? stage.ops : 0; stage.participants != right) {
    fault(absl::StrCat("has ", Counted(stage.participants, "participant"), " instead of ", right,
                       shared ? ", the pservers that share it" : ", since no total is shared"));
  } else if (shared && stage.first_pserver != 0) {
    fault("is shared without pserver 0, which adds up the parts");
  }
}

void TotalsVerifier::CheckParts(absl::string_view total, const Parts& parts, Faults& faults) const {
  std::vector<std::pair<int64_t, int>> added = parts.copies;
  std::ranges::sort(added);
  const auto count = [&](const Block& block, int pserver) {
    const auto [first, last] =
        std::equal_range(added.begin(), added.end(), std::pair(block.id, pserver));
    return last - first;
  };
  const std::vector<Block>& blocks = map_.variables[parts.variable].variable->blocks;
  const int64_t usual = count(blocks.front(), blocks.front().pserver);
  for (const Block& block : blocks) {
    const int64_t own = count(block, block.pserver);
    if (own != usual) {
      return faults.Add(PserverFile(block.pserver), "total ", Quote(total), " takes ",
                        Counted(own, "part"), " from block ", Quote(block.name), " but ", usual,
                        " from ", Quote(blocks.front().name));
    }
    for (const int replica : block.replicas) {
      if (count(block, replica) == own) continue;
      return faults.Add(PserverFile(replica), "total ", Quote(total), " takes ",
                        Counted(count(block, replica), "part"), " from block ", Quote(block.name),
                        " here but ", own, " in ", PserverFile(block.pserver));
    }
  }
}

void TotalsVerifier::Finish(Faults& faults) const {
  for (const auto& [number, stage] : stages_) CheckStage(number, stage, faults);
  for (const auto& [name, total] : totals_) {
    if (total.has_part) continue;
    faults.Add(PserverFile(total.first_pserver), "no pserver adds to total ", Quote(name));
  }
  for (const auto& [key, parts] : parts_) {
    if (!faults.full()) CheckParts(key.first, parts, faults);
  }
}

}  // namespace blockmap::verify
