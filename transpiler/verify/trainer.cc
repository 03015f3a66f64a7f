#include "transpiler/verify/trainer.h"

#include <algorithm>
#include <array>

#include "base/one_of.h"
#include "base/text.h"
#include "plan/plan.h"

namespace blockmap::verify {
namespace {

constexpr std::array kTrainerMainOps = {kPushOp,  kPushRowsOp, kPushScalarsOp,
                                        kPullOp,  kPullRowsOp, kSumOverTrainersOp,
                                        kWidenOp, kUnscaleOp,  kRoundOp};
constexpr std::array kAsyncMainOps = {kPushOp,   kPushRowsOp, kPushScalarsOp, kPullOp, kPullRowsOp,
                                      kReduceOp, kWidenOp,    kUnscaleOp,     kRoundOp};
constexpr std::array kStartupOps = {kPullOp, kRoundOp};

// The ops that move one variable.
struct Transfers {
  Positions pushes;
  Positions pulls;
};

void CheckRoute(const ProgramIndex& program, int position, const Variable& variable) {
  const Op& op = program.op(position);
  if (!std::ranges::equal(op.GetInts("blocks"), variable.blocks, {}, {}, &Block::id)) {
    program.Fault(program.OpText(position), " does not list the blocks of ", Quote(variable.name));
  }
  if (!std::ranges::equal(op.GetInts("pservers"), variable.blocks, {}, {}, &Block::pserver)) {
    program.Fault(program.OpText(position), " does not list the owners of ", Quote(variable.name));
  }
}

std::vector<Transfers> FindTransfers(const MapIndex& map, const ProgramIndex& program) {
  std::vector<Transfers> transfers(map.variables.size());
  for (int position = 0; position < program.op_count(); ++position) {
    const Op& op = program.op(position);
    const bool pushes = op.type == kPushOp || op.type == kPushRowsOp;
    if (!pushes && op.type != kPullOp && op.type != kPullRowsOp) continue;
    const std::string name = op.GetString("variable");
    const auto found = map.variable_named.find(name);
    if (found == map.variable_named.end()) {
      program.Fault(program.OpText(position), " names ", Quote(name), ", which is not in the map");
      continue;
    }
    CheckRoute(program, position, *map.variables[found->second].variable);
    (pushes ? transfers[found->second].pushes : transfers[found->second].pulls).push_back(position);
  }
  return transfers;
}

// The position of the one op that `positions` should hold, or -1 if there is no such op to check.
int ExpectTransfer(const ProgramIndex& program, const Positions& positions, bool wanted,
                   const char* type, const char* verb, const Variable& variable) {
  if (positions.size() != (wanted ? 1 : 0)) {
    program.Fault(Quote(variable.name), " is ", verb, " ", Counted(std::ssize(positions), "time"),
                  " instead of ", wanted ? "once" : "never");
    return -1;
  }
  if (!wanted) return -1;
  if (program.op(positions.front()).type == type) return positions.front();
  program.Fault(Quote(variable.name), " is ", verb, " by ", program.OpText(positions.front()),
                " instead of ", type);
  return -1;
}

void CheckWholePull(const ProgramIndex& program, int pull, const Variable& variable) {
  const std::string* out = program.ExpectOutput(pull, "Out");
  if (out != nullptr && *out != variable.name) {
    program.Fault(Quote(variable.name), " is pulled into ", Quote(*out));
  }
  program.ExpectTensor(variable.name, variable.dtype, variable.shape);
  for (const int writer : program[variable.name].writers) {
    if (writer == pull) continue;
    program.Fault(program.OpText(writer), " writes ", Quote(variable.name),
                  ", which only its pservers may change");
  }
}

// Neither program may hold what lives on pservers alone, or update anything.
void CheckNothingOfPservers(const MapIndex& map, const ProgramIndex& program) {
  CheckNoOptimizer(map, program);
  for (const OpBlock& block : program.program().blocks) {
    for (const Var& var : block.vars) {
      const auto found = map.variable_named.find(var.name);
      if (found != map.variable_named.end() && map.variables[found->second].variable->pull_rows) {
        program.Fault("table ", Quote(var.name), " is declared although it is pulled by rows");
      }
    }
  }
  for (const Variable& variable : map.map->variables) {
    if (!variable.pull_rows) continue;
    const Usage& table = program[variable.name];
    if (table.readers.empty() && table.writers.empty()) continue;
    program.Fault(program.OpText((table.readers.empty() ? table.writers : table.readers).front()),
                  " uses table ", Quote(variable.name), ", which no trainer holds");
  }
}

class TrainerStepVerifier {
 public:
  TrainerStepVerifier(const MapIndex& map, const ProgramIndex& main) : map_(map), main_(main) {}

  Pushed Run() && {
    while (first_pull_ < main_.op_count() && main_.op(first_pull_).type != kPullOp) ++first_pull_;
    const std::vector<Transfers> transfers = FindTransfers(map_, main_);
    for (size_t i = 0; i < transfers.size(); ++i) {
      pushed_.gradients.push_back(CheckVariable(*map_.variables[i].variable, transfers[i]));
    }
    CheckScalars();
    for (int position = 0; position < main_.op_count(); ++position) {
      if (main_.op(position).type == kReduceOp) CheckReduction(position);
      if (main_.op(position).type == kSumOverTrainersOp) CheckSumOverTrainers(position);
      if (IsOneOf(main_.op(position).type, {kWidenOp, kUnscaleOp, kRoundOp}))
        CheckConversion(position);
    }
    return std::move(pushed_);
  }

 private:
  const Var* CheckVariable(const Variable& variable, const Transfers& transfers) const {
    const int pull = ExpectTransfer(main_, transfers.pulls, true,
                                    variable.pull_rows ? kPullRowsOp : kPullOp, "pulled", variable);
    const int push = ExpectTransfer(main_, transfers.pushes, !variable.frozen(),
                                    variable.push_rows ? kPushRowsOp : kPushOp, "pushed", variable);
    if (pull >= 0 && variable.pull_rows) CheckRowPull(pull, variable);
    if (pull >= 0 && !variable.pull_rows) CheckWholePull(main_, pull, variable);
    if (push < 0) return nullptr;
    if (pull >= 0) CheckAgainstPull(push, pull, variable);
    return CheckGradient(push, variable);
  }

  static Shape CompactShape(const Variable& table) {
    Shape shape = table.shape;
    if (!shape.empty()) shape.front() = -1;
    return shape;
  }

  void CheckRowPull(int pull, const Variable& table) const {
    const Op& op = main_.op(pull);
    if (const std::string* rows = main_.ExpectOutput(pull, "Rows")) {
      main_.ExpectTensor(*rows, table.dtype, CompactShape(table));
    }
    main_.ExpectOutput(pull, "RowIds");
    if (op.Inputs("Ids").empty() || op.Inputs("Ids").size() != op.Outputs("LocalIds").size()) {
      main_.Fault("the pull of ", Quote(table.name), " has ", op.Inputs("Ids").size(), " Ids and ",
                  op.Outputs("LocalIds").size(), " LocalIds");
    }
    for (const std::string& ids : op.Inputs("Ids")) {
      main_.ExpectTensor(ids);
      if (!main_[ids].writers.empty() && !main_[ids].WrittenBefore(pull)) {
        main_.Fault("rows of ", Quote(table.name), " are pulled before their ids ", Quote(ids),
                    " are computed");
      }
    }
    ForEachArg(op.outputs, [&](const std::string& name) {
      const Positions& readers = main_[name].readers;
      if (readers.empty() || readers.front() > pull) return;
      main_.Fault(main_.OpText(readers.front()), " reads ", Quote(name), " before rows of ",
                  Quote(table.name), " are pulled");
    });
    const int64_t rows = table.elements() / table.row_elements();
    for (const int64_t row : op.GetInts("pinned_rows")) {
      if (!table.hashing && (row < 0 || row >= rows))
        main_.Fault(Quote(table.name), " has no row ", row, " to pin");
    }
  }

  // A pserver updates in place, so from the push to the pull the value is neither old nor new.
  void CheckAgainstPull(int push, int pull, const Variable& variable) const {
    const std::string& value = variable.pull_rows ? main_.op(pull).Output("Rows") : variable.name;
    const Positions& readers = main_[value].readers;
    const auto* late = std::ranges::upper_bound(readers, push);
    if (late != readers.end() && (variable.pull_rows || *late < pull)) {
      main_.Fault(Quote(variable.name), " is pushed before ", main_.OpText(*late),
                  " has read its old value");
    }
    const std::span<const std::string> row_ids = main_.op(pull).Outputs("RowIds");
    if (!std::ranges::equal(main_.op(push).Inputs("RowIds"), row_ids)) {
      main_.Fault("the push of ", Quote(variable.name), " does not have the RowIds of its pull");
    }
  }

  const Var* CheckGradient(int push, const Variable& variable) const {
    const std::string* name = main_.ExpectInput(push, "X");
    if (name == nullptr) return nullptr;
    if (!variable.pull_rows && *name != variable.gradient) {
      main_.Fault("the push of ", Quote(variable.name), " sends ", Quote(*name), " instead of ",
                  Quote(variable.gradient));
    }
    if (main_[*name].writers.empty()) main_.Fault(Quote(*name), " is pushed but never written");
    CheckFinal(push, *name);
    const Var* gradient = main_.ExpectTensor(*name);
    if (gradient == nullptr) return nullptr;
    main_.ExpectTensor(*name, DataTypeName(gradient->dtype()),
                       variable.pull_rows ? CompactShape(variable) : variable.shape);
    if (!variable.pull_rows && gradient->is_sparse() != variable.push_rows) {
      main_.Fault(Quote(*name), variable.push_rows ? " is dense but is pushed by rows"
                                                   : " is selected rows but is pushed whole");
    }
    return gradient;
  }

  void CheckFinal(int push, const std::string& name) const {
    if (const int writer = main_[name].last_writer(); writer > push) {
      main_.Fault(Quote(name), " is pushed before ", main_.OpText(writer), " has written it");
    }
    if (push > first_pull_) {
      main_.Fault(Quote(name), " is pushed after ", main_.OpText(first_pull_),
                  ", which would wait for it for ever");
    }
  }

  void CheckScalars() {
    int pushes = 0;
    for (int position = 0; position < main_.op_count(); ++position) {
      if (main_.op(position).type != kPushScalarsOp) continue;
      if (++pushes > 1) main_.Fault(main_.OpText(position), " is not the only push of scalars");
      for (const std::string& name : main_.op(position).Inputs("X")) {
        const Var* scalar = main_.ExpectTensor(name);
        pushed_.scalars[name] = scalar;
        CheckFinal(position, name);
        if (scalar != nullptr && ElementCount(scalar->shape()) != 1) {
          main_.Fault(Quote(name), " is pushed as a scalar but has the shape ",
                      ShapeText(scalar->shape()));
        }
      }
    }
  }

  void CheckSumOverTrainers(int position) const {
    const Op& op = main_.op(position);
    const size_t count = op.Inputs("X").size();
    if (op.Outputs("Out").size() != count || op.GetInts("is_mean").size() != count) {
      main_.Fault(main_.OpText(position), " lacks an Out or an is_mean for some X");
    }
    if (op.Inputs("Picked").size() != op.Outputs("PickedWeight").size()) {
      main_.Fault(main_.OpText(position), " lacks a PickedWeight for some Picked");
    }
    ForEachArg(op.inputs, [&](const std::string& name) {
      if (main_.ExpectTensor(name) == nullptr || main_[name].WrittenBefore(position)) return;
      main_.Fault(main_.OpText(position), " reads ", Quote(name),
                  " before anything has written it");
    });
    ForEachArg(op.outputs, [&](const std::string& name) {
      const Positions& readers = main_[name].readers;
      if (main_.ExpectTensor(name) == nullptr || readers.empty() || readers.front() > position)
        return;
      main_.Fault(main_.OpText(readers.front()), " reads ", Quote(name),
                  " before trainers have summed it");
    });
  }

  void CheckConversion(int position) const {
    const Op& op = main_.op(position);
    if (op.Inputs("X").size() != op.Outputs("Out").size()) {
      main_.Fault(main_.OpText(position), " lacks an Out for some X");
    }
    for (const std::string& name : op.Inputs("X")) {
      const Positions& writers = main_[name].writers;
      if (!writers.empty() && writers.front() < position && writers.back() <= position) continue;
      main_.Fault(main_.OpText(position), " converts ", Quote(name), " before it is final");
    }
  }

  // In async mode the trainer sums its own gradient, and sends the sums along.
  void CheckReduction(int position) const {
    const std::string* part = main_.ExpectInput(position, "X");
    if (part != nullptr && !main_[*part].WrittenBefore(position)) {
      main_.Fault(main_.OpText(position), " reads ", Quote(*part),
                  " before anything has written it");
    }
    const std::string* total = main_.ExpectOutput(position, "Out");
    if (total == nullptr || main_.ExpectTensor(*total) == nullptr) return;
    const Positions& readers = main_[*total].readers;
    if (readers.empty() || readers.front() < position) {
      main_.Fault(main_.OpText(position), " adds to total ", Quote(*total), ", which is ",
                  readers.empty() ? "never used" : "read earlier");
    }
  }

  const MapIndex& map_;
  const ProgramIndex& main_;
  int first_pull_ = 0;
  Pushed pushed_;
};

void CheckStartup(const MapIndex& map, const ProgramIndex& startup) {
  const std::vector<Transfers> transfers = FindTransfers(map, startup);
  for (size_t i = 0; i < transfers.size(); ++i) {
    const Variable& variable = *map.variables[i].variable;
    const int pull = ExpectTransfer(startup, transfers[i].pulls, !variable.pull_rows, kPullOp,
                                    "pulled", variable);
    if (pull >= 0) CheckWholePull(startup, pull, variable);
  }
}

}  // namespace

void CheckNoOptimizer(const MapIndex& map, const ProgramIndex& program) {
  for (const OpBlock& block : program.program().blocks) {
    for (const Op& op : block.ops) {
      if (op.Inputs("Param").empty() || op.Inputs("Grad").empty()) continue;
      program.Fault("optimizer ", QuoteIfOdd(op.type), " updates ", Quote(op.Input("Param")),
                    " on the trainer");
    }
    for (const Var& var : block.vars) {
      const Persistable* listed = map.FindPersistable(var.name);
      if (listed != nullptr && listed->kind == PersistableClass::kState) {
        program.Fault("state ", Quote(var.name), " is declared on the trainer");
      }
    }
  }
}

Pushed VerifyTrainer(const MapIndex& map, const ProgramIndex& main, const ProgramIndex& startup) {
  main.ExpectOwnOpsAmong(map.map->mode == Mode::kAsync ? std::span<const char* const>(kAsyncMainOps)
                                                       : kTrainerMainOps);
  startup.ExpectOwnOpsAmong(kStartupOps);
  CheckNothingOfPservers(map, main);
  CheckNothingOfPservers(map, startup);
  CheckStartup(map, startup);
  return TrainerStepVerifier(map, main).Run();
}

}  // namespace blockmap::verify
