#include "transpiler/analysis/step_split.h"

#include "absl/container/flat_hash_set.h"
#include "absl/strings/match.h"
#include "base/status.h"
#include "base/text.h"
#include "plan/op_traits.h"

namespace blockmap {
namespace {

class Splitter {
 public:
  Splitter(const Program& main, const Dataflow& flow)
      : main_(main),
        flow_(flow),
        count_(flow.op_count()),
        is_parameter_(flow.var_count(), false),
        is_gradient_(flow.var_count(), false),
        optimizes_(count_, false),
        combined_(count_, false) {}

  absl::StatusOr<StepSplit> Run() && {
    RETURN_IF_ERROR(FindParameters());
    MarkBackward();
    MarkCombined();
    MarkDependence();

    split_.on_trainer.assign(count_, false);
    split_.on_pserver.assign(count_, false);
    for (int op = 0; op < count_; ++op) {
      if (!combined_[op] && (split_.backward[op] || split_.needs_samples[op])) {
        RETURN_IF_ERROR(PutOnTrainer(op));
      }
    }
    for (int op = 0; op < count_; ++op) {
      if (combined_[op] || (!split_.on_trainer[op] && KeepsStateOfParameters(op))) {
        RETURN_IF_ERROR(PutOnPserver(op));
      }
    }
    // What nothing needs still runs, where the user can fetch it.
    for (int op = 0; op < count_; ++op) {
      if (!split_.on_pserver[op]) RETURN_IF_ERROR(PutOnTrainer(op));
    }
    RETURN_IF_ERROR(PairGradients());
    RETURN_IF_ERROR(FindFirstOpAfterUpdate());
    return std::move(split_);
  }

 private:
  const Op& OpAt(int op) const { return main_.top().ops[op]; }
  std::string Describe(int op) const { return absl::StrCat("op ", op, " ", Quote(OpAt(op).type)); }
  std::string NameOf(int var) const { return Quote(flow_.name(var)); }

  bool WritesPersistable(int op) const {
    return std::ranges::any_of(flow_.writes(op), [&](int var) { return flow_.persistable(var); });
  }
  bool ReadsFrom(int op, const std::vector<bool>& marked) const {
    return std::ranges::any_of(flow_.reads(op), [&](Dataflow::Read read) {
      return read.writer != Dataflow::kNone && marked[read.writer] && !is_parameter_[read.var];
    });
  }
  // A moving average, say: it follows the parameters and no trainer op needs it.
  bool KeepsStateOfParameters(int op) const {
    return split_.needs_parameters[op] && WritesPersistable(op) && OpAt(op).type != "fetch";
  }

  absl::Status FindParameters() {
    absl::Status status;
    for (int op = 0; op < count_; ++op) {
      ForEachOpWithin(main_, OpAt(op), [&](const Op& inner) {
        if (!IsOptimizer(inner)) return;
        optimizes_[op] = true;
        for (const std::string& name : inner.Inputs("Param")) {
          const int var = flow_.Find(name);
          if (!flow_.persistable(var) || !std::ranges::binary_search(flow_.writes(op), var)) {
            status = BadInput("optimizer ", Quote(inner.type), " names parameter ", Quote(name),
                              ", which is not a persistable variable that it writes; save the "
                              "program again from Paddle");
          } else if (!is_parameter_[var]) {
            is_parameter_[var] = true;
            split_.parameters.push_back({var, Dataflow::kNone});
            optimizer_of_.push_back(op);
          }
        }
      });
    }
    if (status.ok() && split_.parameters.empty()) {
      return BadInput("no op runs the block that holds the optimizer; save the program again");
    }
    return status;
  }

  void MarkBackward() {
    split_.backward.assign(count_, false);
    for (int op = 0; op < count_; ++op) {
      const Role role = RoleOf(OpAt(op));
      const bool makes_gradient = std::ranges::any_of(flow_.writes(op), [&](int var) {
        return flow_.writers(var).front() == op &&
               (absl::EndsWith(flow_.name(var), kGradientSuffix) ||
                absl::StrContains(flow_.name(var), "@GRAD@RENAME@"));
      });
      const bool is_grad_op = absl::StrContains(OpAt(op).type, "_grad");
      // Gradient merging adds into a persistable under the backward role; that is an update.
      const bool accumulates = !makes_gradient && !is_grad_op && WritesPersistable(op);
      split_.backward[op] = !optimizes_[op] && role != Role::kUpdate && !accumulates &&
                            (role == Role::kBackward || makes_gradient || is_grad_op);
    }
  }

  // Marks the ops that in one process act on the whole batch's gradient, or on what that changed.
  void MarkCombined() {
    std::vector<bool> feeds_update(count_, false);
    for (int op = count_ - 1; op >= 0; --op) {
      combined_[op] = optimizes_[op] || std::ranges::any_of(flow_.writes(op), [&](int var) {
                        return is_parameter_[var];
                      });
      if (split_.backward[op] || !(combined_[op] || feeds_update[op])) continue;
      for (const Dataflow::Read read : flow_.reads(op)) {
        if (read.writer != Dataflow::kNone) feeds_update[read.writer] = true;
      }
    }
    std::vector<bool> from_gradient = split_.backward;
    for (int op = 0; op < count_; ++op) {
      if (split_.backward[op]) continue;
      from_gradient[op] = ReadsFrom(op, from_gradient);
      const bool updates = feeds_update[op] || RoleOf(OpAt(op)) == Role::kUpdate;
      if ((from_gradient[op] && updates) || ReadsFrom(op, combined_)) combined_[op] = true;
    }
  }

  bool IsFeed(int var) const { return !flow_.persistable(var) && flow_.writers(var).empty(); }

  // Marks `seeds` and every op that reads their results, in this step or the next.
  std::vector<bool> Downstream(std::vector<int> seeds) const {
    std::vector<bool> marked(count_, false);
    std::vector<bool> carried(flow_.var_count(), false);
    while (!seeds.empty()) {
      const int op = seeds.back();
      seeds.pop_back();
      if (marked[op]) continue;
      marked[op] = true;
      for (const int var : flow_.writes(op)) {
        if (is_parameter_[var] || carried[var]) continue;
        carried[var] = flow_.persistable(var);
        const std::span<const int> readers = flow_.readers(var);
        auto reader = carried[var] ? readers.begin() : std::ranges::upper_bound(readers, op);
        const std::span<const int> writers = flow_.writers(var);
        const auto overwriter = std::ranges::upper_bound(writers, op);
        for (; reader != readers.end(); ++reader) {
          if (!carried[var] && overwriter != writers.end() && *overwriter < *reader) break;
          if (!combined_[*reader]) seeds.push_back(*reader);
        }
      }
    }
    return marked;
  }

  void MarkDependence() {
    std::vector<int> read_samples;
    std::vector<int> read_parameters;
    for (int op = 0; op < count_; ++op) {
      if (combined_[op]) continue;
      if (IsOneOf(OpAt(op).type, {"feed", "read"})) read_samples.push_back(op);
      for (const Dataflow::Read read : flow_.reads(op)) {
        // A feed of one element is a setting, such as a rate, and the same for all samples.
        if (IsFeed(read.var) && !flow_.scalar(read.var)) read_samples.push_back(op);
        if (is_parameter_[read.var]) read_parameters.push_back(op);
      }
    }
    split_.needs_samples = Downstream(std::move(read_samples));
    split_.needs_parameters = Downstream(std::move(read_parameters));
  }

  // Adds `root` to a side with all that it depends on. `follow(op, read, writer)` says whether
  // `writer` must join the side, or that it cannot. A persistable brings all its writers.
  template <typename Follow>
  absl::Status Close(int root, std::vector<bool>& side, const Follow& follow) const {
    if (side[root]) return absl::OkStatus();
    side[root] = true;
    for (std::vector<int> pending = {root}; !pending.empty();) {
      const int op = pending.back();
      pending.pop_back();
      for (const Dataflow::Read& read : flow_.reads(op)) {
        if (is_parameter_[read.var]) continue;
        const bool carried = flow_.persistable(read.var);
        for (const int writer : carried ? flow_.writers(read.var) : std::span(&read.writer, 1)) {
          ASSIGN_OR_RETURN(const bool needed, follow(op, read, writer));
          if (needed && !side[writer]) {
            side[writer] = true;
            pending.push_back(writer);
          }
        }
      }
    }
    return absl::OkStatus();
  }

  absl::Status PutOnTrainer(int root) {
    return Close(root, split_.on_trainer,
                 [&](int op, Dataflow::Read read, int writer) -> absl::StatusOr<bool> {
                   if (writer == Dataflow::kNone || !combined_[writer])
                     return writer != Dataflow::kNone;
                   return BadInput(
                       Describe(op), " runs on trainers and reads ", NameOf(read.var),
                       ", which the update writes in ", Describe(writer),
                       "; only parameters come back from pservers, so build the "
                       "program without this feedback (Paddle 1.8's dynamic loss scaling is one)");
                 });
  }

  absl::Status PutOnPserver(int root) {
    if (OpAt(root).type == "fetch") {
      return BadInput(Describe(root), " fetches ", Quote(OpAt(root).Input("X")),
                      ", which only pservers hold; save the program without that fetch");
    }
    return Close(root, split_.on_pserver,
                 [&](int op, Dataflow::Read read, int writer) -> absl::StatusOr<bool> {
                   if (writer == Dataflow::kNone && IsFeed(read.var) && flow_.scalar(read.var)) {
                     if (fed_.insert(read.var).second) split_.fed_scalars.push_back(read.var);
                     return false;
                   }
                   if (writer != Dataflow::kNone && split_.backward[writer] &&
                       !flow_.persistable(read.var)) {
                     is_gradient_[read.var] = true;
                     return false;
                   }
                   if (writer != Dataflow::kNone && !split_.needs_samples[writer]) return true;
                   return BadInput(Describe(op), " is part of the update and reads ",
                                   NameOf(read.var),
                                   ", which depends on one trainer's samples and is no parameter's "
                                   "gradient; compute it outside the program and feed it as a "
                                   "scalar, or leave it out of the update");
                 });
  }

  // Paddle's name for it or, failing that, the first gradient of its shape behind the optimizer.
  int GradientOf(int parameter, int optimizer) const {
    const int named = flow_.Find(absl::StrCat(flow_.name(parameter), kGradientSuffix));
    if (named != Dataflow::kNone && is_gradient_[named]) return named;
    const std::span<const int64_t> shape = flow_.declaration(parameter)->shape();
    std::vector<std::pair<int, std::string>> pending = {{optimizer, OpAt(optimizer).Input("Grad")}};
    absl::flat_hash_set<int> visited;
    while (!pending.empty()) {
      const auto [reader, name] = pending.back();
      pending.pop_back();
      const Var* var = flow_.Declaration(name);
      const int writer = flow_.WriterOf(name, reader);
      if (var == nullptr || writer == Dataflow::kNone || !DifferOnlyInRank(var->shape(), shape)) {
        continue;
      }
      if (split_.backward[writer]) return flow_.Find(name);
      if (!visited.insert(writer).second) continue;
      const auto earlier = std::ssize(pending);
      ForEachArg(OpAt(writer).inputs,
                 [&](const std::string& input) { pending.emplace_back(writer, input); });
      std::reverse(pending.begin() + earlier, pending.end());  // The first input comes next.
    }
    return Dataflow::kNone;
  }

  absl::Status PairGradients() {
    std::vector<bool> paired(flow_.var_count(), false);
    for (size_t index = 0; index < split_.parameters.size(); ++index) {
      StepSplit::Parameter& parameter = split_.parameters[index];
      parameter.gradient = GradientOf(parameter.var, optimizer_of_[index]);
      if (parameter.gradient == Dataflow::kNone || paired[parameter.gradient]) {
        return BadInput(Describe(optimizer_of_[index]), " updates ", NameOf(parameter.var),
                        " without a gradient of its own from the backward pass; build the update "
                        "with optimizer.minimize(loss)");
      }
      paired[parameter.gradient] = true;
    }
    for (int var = 0; var < flow_.var_count(); ++var) {
      if (!is_gradient_[var]) continue;
      if (!paired[var]) {
        return BadInput("the update reads ", NameOf(var),
                        " from the backward pass, and trainers send only one gradient for each "
                        "trained parameter; add the losses and call minimize once");
      }
      RETURN_IF_ERROR(CheckOneValueIsSent(var));
    }
    return absl::OkStatus();
  }

  absl::Status CheckOneValueIsSent(int gradient) const {
    const auto is_trainers = [&](int op) { return split_.on_trainer[op]; };
    const auto in_update = [&](int op) { return split_.on_pserver[op]; };
    const auto readers = flow_.readers(gradient);
    const int first_use = *std::ranges::find_if(readers, in_update);
    for (const int writer : flow_.writers(gradient)) {
      if (writer > first_use && is_trainers(writer)) return TwoRounds(writer, "writes", gradient);
    }
    return absl::OkStatus();
  }

  absl::Status TwoRounds(int op, absl::string_view verb, int var) const {
    return BadInput(Describe(op), " ", verb, " ", NameOf(var),
                    " after part of the update has run, so a step would need two rounds with the "
                    "pservers; compute all gradients before any update, or make a program of each "
                    "round");
  }

  absl::Status FindFirstOpAfterUpdate() {
    int& first = split_.first_op_after_update = count_;
    int updated = Dataflow::kNone;
    for (int op = 0; op < count_; ++op) {
      if (!split_.on_trainer[op]) continue;
      bool reads_old = false;
      for (const Dataflow::Read read : flow_.reads(op)) {
        if (!is_parameter_[read.var]) continue;
        if (read.writer == Dataflow::kNone) {
          reads_old = true;
        } else if (read.writer != flow_.LastWriter(read.var)) {
          return TwoRounds(op, "reads", read.var);
        } else if (first == count_) {
          first = op;
          updated = read.var;
        }
      }
      if (op >= first && (reads_old || split_.backward[op])) {
        return TwoRounds(first, "reads", updated);
      }
    }
    return absl::OkStatus();
  }

  const Program& main_;
  const Dataflow& flow_;
  const int count_;
  std::vector<bool> is_parameter_;
  std::vector<bool> is_gradient_;
  std::vector<bool> optimizes_;
  std::vector<bool> combined_;
  std::vector<int> optimizer_of_;  // By parameter.
  absl::flat_hash_set<int> fed_;
  StepSplit split_;
};

}  // namespace

bool DifferOnlyInRank(std::span<const int64_t> first, std::span<const int64_t> second) {
  const auto squeezed = [](std::span<const int64_t> shape) {
    Shape sizes(shape.begin(), shape.end());
    std::erase(sizes, 1);
    return sizes;
  };
  return std::ranges::equal(first, second) || squeezed(first) == squeezed(second);
}

absl::StatusOr<StepSplit> SplitStep(const Program& main, const Dataflow& flow) {
  return Splitter(main, flow).Run();
}

}  // namespace blockmap
