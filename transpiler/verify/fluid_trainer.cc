#include <algorithm>

#include "base/text.h"
#include "transpiler/verify/fluid.h"
#include "transpiler/verify/fluid_transfers.h"
#include "transpiler/verify/trainer.h"

namespace blockmap::verify {
namespace {

bool ListsRows(const Op& op, absl::string_view attr, const Variable& variable) {
  return std::ranges::equal(op.GetInts(attr), variable.blocks, {}, {}, [&](const Block& block) {
    return block.size_elements / variable.row_elements();
  });
}

void ExpectTimes(const ProgramIndex& program, absl::string_view what, const Block& block,
                 const char* verb, int times, bool wanted) {
  if (times == (wanted ? 1 : 0)) return;
  program.Fault(what, Quote(block.name), " is ", verb, " ", Counted(times, "time"), " instead of ",
                wanted ? "once" : "never");
}

// A transfer of a block, or of its gradient.
void CheckAgainstBlock(const MapIndex& map, const ProgramIndex& program, const Transfer& transfer,
                       int64_t id) {
  const Block& block = *map.blocks[id].block;
  const Variable& variable = map.VariableOf(id);
  program.ExpectTensor(transfer.var->name, variable.dtype, BlockShape(variable, block));
  if (transfer.pserver == block.pserver) return;
  program.Fault(program.OpText(transfer.position), " takes ", Quote(transfer.var->name),
                " to be of pserver ", transfer.pserver, ", but pserver ", block.pserver, " owns ",
                Quote(block.name));
}

// That the parameter is made of its received blocks, and of nothing else.
void CheckJoin(const ProgramIndex& program, const Variable& variable, int last_receive) {
  program.ExpectTensor(variable.name, variable.dtype, variable.shape);
  const Positions& writers = program[variable.name].writers;
  if (writers.size() != 1) {
    return program.Fault(Quote(variable.name), " is written by ",
                         Counted(std::ssize(writers), "op"), " instead of 1");
  }
  if (variable.blocks.size() == 1) return;
  const Op& join = program.op(writers.front());
  if (join.type != "concat" || join.GetInt("axis") != 0 || writers.front() < last_receive ||
      !std::ranges::equal(join.Inputs("X"), variable.blocks, {}, {}, &Block::name)) {
    program.Fault(program.OpText(writers.front()), " does not join the received blocks of ",
                  Quote(variable.name), " in order");
  }
}

// Only the table's shape may be read on the trainer.
void CheckRemoteTable(const MapIndex& map, const ProgramIndex& program, const Variable& table,
                      bool is_startup) {
  const Usage& usage = program[table.name];
  const auto only_shapes = [&](int writer) {
    const Op& op = program.op(writer);
    return op.type == "fake_init" && op.GetInts("shape") == table.shape;
  };
  if (usage.writers.size() != (is_startup ? 1 : 0) ||
      !std::ranges::all_of(usage.writers, only_shapes)) {
    program.Fault("table ", Quote(table.name),
                  " must get its shape from one fake_init at startup, and never a value");
  }
  const auto owner = [&](const Block& block) { return map.map->pservers[block.pserver]; };
  for (const int reader : usage.readers) {
    const Op& op = program.op(reader);
    if (op.type == "distributed_lookup_table") {
      if (ListsRows(op, "height_sections", table) &&
          std::ranges::equal(op.GetStrings("table_names"), table.blocks, {}, {}, &Block::name) &&
          std::ranges::equal(op.GetStrings("endpoints"), table.blocks, {}, {}, owner)) {
        continue;
      }
      program.Fault(program.OpText(reader), " does not list the blocks, rows and owners of ",
                    Quote(table.name));
    } else if (op.Outputs("W@GRAD").empty() || !op.GetBool("is_sparse")) {
      program.Fault(program.OpText(reader), " needs all of table ", Quote(table.name),
                    ", which no trainer holds");
    }
  }
}

// Both programs of a trainer end up with the pservers' parameters.
void CheckParameters(const MapIndex& map, const ProgramIndex& program,
                     const FluidTransfers& transfers, bool is_startup) {
  program.ExpectOwnOpsAmong({});
  CheckNoOptimizer(map, program);
  std::vector<int> times(map.blocks.size(), 0);
  std::vector<int> last_receive(map.variables.size(), -1);
  for (const Transfer& receive : transfers.receives()) {
    const auto found = map.block_named.find(receive.var->name);
    if (found == map.block_named.end()) {
      if (is_startup) program.Fault(Quote(receive.var->name), " is received but is not a block");
      continue;
    }
    ++times[found->second];
    last_receive[map.blocks[found->second].variable] = receive.position;
    CheckAgainstBlock(map, program, receive, found->second);
  }
  for (size_t index = 0; index < map.variables.size(); ++index) {
    const Variable& variable = *map.variables[index].variable;
    for (const Block& block : variable.blocks) {
      ExpectTimes(program, "", block, "received", times[block.id], !variable.pull_rows);
    }
    if (variable.pull_rows) {
      CheckRemoteTable(map, program, variable, is_startup);
    } else {
      CheckJoin(program, variable, last_receive[index]);
    }
  }
}

class TrainersVerifier {
 public:
  explicit TrainersVerifier(const MapIndex& map) : map_(map), traffic_(map.owned.size()) {
    for (const std::string& endpoint : map.map->pservers) {
      pserver_at_.emplace(endpoint, static_cast<int>(pserver_at_.size()));
    }
    for (const Variable& variable : map.map->variables) {
      if (!variable.frozen()) with_gradient_.emplace(variable.gradient, &variable);
    }
  }

  void Add(int rank, const ProgramIndex& main, const ProgramIndex& startup) {
    const FluidTransfers step(main, pserver_at_, rank);
    const FluidTransfers start(startup, pserver_at_, rank);
    CheckParameters(map_, main, step, /*is_startup=*/false);
    CheckParameters(map_, startup, start, /*is_startup=*/true);
    if (!start.sends().empty()) startup.Fault("it sends ", Quote(start.sends().front().var->name));
    CheckSeeds(rank, startup);

    const std::set<int> sent_to = CheckSends(rank, main, step);
    std::set<int> unawaited = sent_to;
    for (const Transfer& receive : step.receives()) {
      unawaited.erase(receive.pserver);
      if (map_.block_named.contains(receive.var->name)) continue;
      traffic_[receive.pserver].fetched.push_back({receive.var, rank});
    }
    const bool sync = map_.map->mode == Mode::kSync;
    // A barrier does not wait for the update. Only a recv does.
    if (sync && !unawaited.empty()) {
      main.Fault("nothing waits for the update on pserver ", *unawaited.begin());
    }
    const std::set<int>* met = sync ? &sent_to : nullptr;
    step.ExpectBarrier("send_barrier", met);
    step.ExpectBarrier("fetch_barrier", met);
    start.ExpectBarrier("send_barrier", nullptr);
    start.ExpectBarrier("fetch_barrier", met);
  }

  std::vector<Traffic> Take() && { return std::move(traffic_); }

 private:
  // Returns the pservers that get something.
  std::set<int> CheckSends(int rank, const ProgramIndex& main, const FluidTransfers& step) {
    std::set<int> sent_to;
    std::vector<int> times(map_.blocks.size(), 0);
    for (const Transfer& send : step.sends()) {
      const int64_t block = BlockSent(main, send);
      if (block != Message::kNoBlock) ++times[block];
      traffic_[send.pserver].sent.push_back({send.var, rank, block});
      sent_to.insert(send.pserver);
    }
    for (const BlockEntry& entry : map_.blocks) {
      ExpectTimes(main, "the gradient of ", *entry.block, "sent", times[entry.block->id],
                  !map_.VariableOf(entry.block->id).frozen());
    }
    return sent_to;
  }

  // Follows what is sent back to the op that cut it from a gradient.
  int64_t BlockSent(const ProgramIndex& main, const Transfer& send) const {
    const std::string& name = send.var->name;
    Positions writers = main[name].writers;
    // A token is fetched back.
    while (!writers.empty() && main.op(writers.back()).type == "recv") writers.pop_back();
    const int cut = writers.empty() ? -1 : writers.back();
    if (cut < 0 || cut > send.position) {
      main.Fault(Quote(name), " is sent before it is written");
      return Message::kNoBlock;
    }
    const auto found = with_gradient_.find(main.op(cut).Input("X"));
    if (found == with_gradient_.end()) return Message::kNoBlock;
    const Variable& variable = *found->second;
    const std::span<const std::string> pieces = main.op(cut).Outputs("Out");
    const auto piece = std::ranges::find(pieces, name);
    if (piece == pieces.end() || pieces.size() != variable.blocks.size()) return Message::kNoBlock;
    if (piece == pieces.begin()) CheckCut(main, cut, variable);
    const int64_t block = variable.blocks[piece - pieces.begin()].id;
    CheckAgainstBlock(map_, main, send, block);
    if (send.var->is_sparse() != variable.push_rows) {
      main.Fault(Quote(name), variable.push_rows ? " is dense but should be selected rows"
                                                 : " is selected rows but should be dense");
    }
    return block;
  }

  static void CheckCut(const ProgramIndex& main, int cut, const Variable& variable) {
    const Op& op = main.op(cut);
    bool follows_blocks = op.type == "assign";
    if (variable.blocks.size() > 1 && variable.push_rows) {
      follows_blocks =
          op.type == "split_selected_rows" && ListsRows(op, "height_sections", variable);
    } else if (variable.blocks.size() > 1) {
      follows_blocks = (op.type == "split" || op.type == "split_byref") && op.GetInt("axis") == 0 &&
                       ListsRows(op, "sections", variable);
    }
    if (!follows_blocks) {
      main.Fault(main.OpText(cut), " does not cut ", Quote(variable.gradient), " as the map does");
    }
    if (const int writer = main[variable.gradient].last_writer(); writer < 0 || writer >= cut) {
      main.Fault(main.OpText(cut), " takes ", Quote(variable.gradient), " before it is complete");
    }
  }

  // Trainers must start alike in what pservers do not serve. Seed 0 is a new one in each process.
  void CheckSeeds(int rank, const ProgramIndex& startup) {
    for (int position = 0; position < startup.op_count(); ++position) {
      const Op& op = startup.op(position);
      if (op.FindAttr("seed") == nullptr) continue;
      const int64_t seed = op.GetInt("seed");
      if (rank == 0) {
        first_seeds_.emplace(op.Output("Out"), seed);
      } else if (seed == 0 || !first_seeds_.contains({op.Output("Out"), seed})) {
        startup.Fault(Quote(op.Output("Out")), " is not drawn as on trainer 0");
      }
    }
  }

  const MapIndex& map_;
  PserverAt pserver_at_;
  absl::flat_hash_map<absl::string_view, const Variable*> with_gradient_;
  std::set<std::pair<absl::string_view, int64_t>> first_seeds_;
  std::vector<Traffic> traffic_;
};

}  // namespace

std::vector<Traffic> VerifyFluidTrainers(const Plan& plan, const MapIndex& map, Faults& faults) {
  TrainersVerifier verifier(map);
  for (int rank = 0; rank < std::ssize(plan.trainers) && !faults.full(); ++rank) {
    const std::string stem = TrainerStem(Target::kFluid18, rank);
    verifier.Add(rank, ProgramIndex(stem, plan.trainers[rank].main, faults),
                 ProgramIndex(stem + kStartupSuffix, plan.trainers[rank].startup, faults));
  }
  return std::move(verifier).Take();
}

}  // namespace blockmap::verify
