#include "transpiler/pir/roles.h"

#include "absl/strings/match.h"
#include "plan/op_traits.h"
#include "plan/program/dataflow.h"

namespace blockmap {
namespace {

using Marks = std::vector<bool>;  // By op.

class BackwardFinder {
 public:
  explicit BackwardFinder(const Program& main)
      : ops_(main.top().ops), flow_(main), count_(flow_.op_count()) {
    needs_samples_ = Downstream([&](int op) {
      return std::ranges::any_of(flow_.reads(op), [&](auto read) { return IsSample(read); });
    });
    FindSeeds();
    FindBackward();
  }

  bool is_seed(int op) const { return is_seed_[op]; }
  bool is_backward(int op) const { return is_backward_[op]; }

 private:
  bool IsSample(Dataflow::Read read) const {
    return read.writer == Dataflow::kNone && !flow_.persistable(read.var) &&
           !flow_.scalar(read.var);
  }

  bool ReadsFrom(int op, const Marks& marks) const {
    return std::ranges::any_of(flow_.reads(op), [&](Dataflow::Read read) {
      return read.writer != Dataflow::kNone && marks[read.writer];
    });
  }

  // Those for which `starts` holds, and those that read their results ahead of any optimizer.
  template <typename Starts>
  Marks Downstream(const Starts& starts) const {
    Marks marks(count_, false);
    for (int op = 0; op < count_; ++op) {
      marks[op] = !IsOptimizer(ops_[op]) && (starts(op) || ReadsFrom(op, marks));
    }
    return marks;
  }

  // The ops whose results the marked ones need.
  Marks Upstream(const Marks& of) const {
    Marks marks(count_, false);
    for (int op = count_ - 1; op >= 0; --op) {
      if (!of[op] && !marks[op]) continue;
      for (const Dataflow::Read read : flow_.reads(op)) {
        if (read.writer == Dataflow::kNone || IsOptimizer(ops_[read.writer])) continue;
        marks[read.writer] = true;
      }
    }
    return marks;
  }

  // A backward pass starts from ones in the shape of the loss. A forward pass may make such ones
  // too, but then the loss depends on them.
  void FindSeeds() {
    Marks optimizes(count_, false);
    for (int op = 0; op < count_; ++op) optimizes[op] = IsOptimizer(ops_[op]);
    is_seed_ = Upstream(optimizes);
    for (int op = 0; op < count_; ++op) {
      is_seed_[op] = is_seed_[op] && needs_samples_[op] && ops_[op].type == "fill_any_like" &&
                     ops_[op].GetFloat("value") == 1;
    }
    const Marks is_forward = Upstream(is_seed_);
    for (int op = 0; op < count_; ++op) is_seed_[op] = is_seed_[op] && !is_forward[op];
  }

  // The gradients of these ops are such ops again. Where one acts on nothing but gradients, it
  // gives the same before they are combined as afterwards.
  bool OnlyPassesGradientsOn(int index) const {
    const Op& op = ops_[index];
    const bool is_linear =
        IsOneOf(op.type, {"sum", "assign", "cast", "concat", "stack", "reshape2", "squeeze2",
                          "unsqueeze2", "builtin.split", "builtin.slice", "pd_op.split",
                          "pd_op.split_with_num", "pd_op.transpose"}) ||
        (op.type == "scale" && op.GetFloat("bias") == 0);
    return is_linear && std::ranges::all_of(flow_.reads(index), [&](Dataflow::Read read) {
             return read.writer != Dataflow::kNone && is_backward_[read.writer];
           });
  }

  void FindBackward() {
    const auto makes_gradients = [&](int op) {
      return is_seed_[op] || absl::StrContains(ops_[op].type, "_grad");
    };
    const Marks follows_gradient = Downstream(makes_gradients);
    // An update cannot need a value of the forward pass.
    const auto is_of_forward_pass = [&](Dataflow::Read read) {
      return IsSample(read) || (read.writer != Dataflow::kNone && needs_samples_[read.writer] &&
                                !follows_gradient[read.writer]);
    };
    is_backward_.assign(count_, false);
    for (int op = 0; op < count_; ++op) {
      is_backward_[op] =
          follows_gradient[op] &&
          (makes_gradients(op) || OnlyPassesGradientsOn(op) ||
           (ops_[op].FindAttr("regions") != nullptr && !WritesPersistable(op)) ||
           (std::ranges::any_of(flow_.reads(op), is_of_forward_pass) && !WritesPersistable(op)));
    }
    const Marks is_needed = Upstream(is_backward_);
    for (int op = 0; op < count_; ++op) {
      is_backward_[op] = is_backward_[op] || (is_needed[op] && follows_gradient[op]);
    }
  }

  bool WritesPersistable(int op) const {
    return std::ranges::any_of(flow_.writes(op), [&](int var) { return flow_.persistable(var); });
  }

  const std::vector<Op>& ops_;
  const Dataflow flow_;
  const int count_;
  Marks needs_samples_;
  Marks is_seed_;
  Marks is_backward_;
};

}  // namespace

void MarkBackwardPass(Program& main) {
  const BackwardFinder finder(main);
  const Attr backward = BackwardRole(/*is_of_loss=*/false);
  const Attr of_loss = BackwardRole(/*is_of_loss=*/true);
  for (int op = 0; op < std::ssize(main.top().ops); ++op) {
    if (finder.is_backward(op)) main.top().ops[op].SetAttr(finder.is_seed(op) ? of_loss : backward);
  }
}

}  // namespace blockmap
