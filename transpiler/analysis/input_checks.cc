#include "transpiler/analysis/input_checks.h"

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "base/status.h"
#include "base/text.h"
#include "plan/op_traits.h"
#include "plan/pir/signatures.h"

namespace blockmap {
namespace {

template <typename Matches>
const Op* FindOp(const Program& program, const Matches& matches) {
  for (const OpBlock& block : program.blocks) {
    const auto found = std::ranges::find_if(block.ops, matches);
    if (found != block.ops.end()) return &*found;
  }
  return nullptr;
}

bool Communicates(const Op& op) {
  const absl::string_view type = absl::StripPrefix(op.type, pir::kPaddleDialect);
  return IsOneOf(type, {"send",
                        "send_vars",
                        "recv",
                        "send_barrier",
                        "fetch_barrier",
                        "prefetch",
                        "listen_and_serv",
                        "fl_listen_and_serv",
                        "distributed_lookup_table",
                        "distributed_push_sparse",
                        "send_and_recv",
                        "send_v2",
                        "recv_v2",
                        "gen_nccl_id",
                        "allreduce",
                        "all_reduce",
                        "c_broadcast",
                        "c_allgather",
                        "c_comm_init",
                        "c_gen_nccl_id",
                        "pull_sparse",
                        "pull_sparse_v2",
                        "pull_box_sparse"}) ||
         absl::StartsWith(type, "c_allreduce") || absl::StartsWith(type, "blockmap_");
}

absl::Status CheckNotTranspiled(const Program& program, absl::string_view which) {
  const Op* op = FindOp(program, Communicates);
  if (op == nullptr && !program.header.has_blockmap_plan()) return absl::OkStatus();
  return BadInput("the ", which, " program is already transpiled (",
                  op == nullptr ? "blockmap wrote it" : absl::StrCat("it has op ", Quote(op->type)),
                  "); give the one-process program, saved before any transpiler or fleet call");
}

bool ScalesLoss(const Op& op) {
  return IsOneOf(op.type,
                 {"check_finite_and_unscale", "amp_check_finite_and_scale", "update_loss_scaling"});
}

bool NamesItsRelease(const Program& program) {
  return program.header.has_version() || program.header.has_version_before_1_6();
}

bool IsGradient(const Op& op) { return absl::StrContains(op.type, "_grad"); }

}  // namespace

absl::Status CheckIsTrainingProgram(const Program& main, const Program* startup) {
  RETURN_IF_ERROR(CheckNotTranspiled(main, "main"));
  if (FindOp(main, IsOptimizer) == nullptr) {
    if (startup != nullptr && FindOp(*startup, IsOptimizer) != nullptr) {
      return BadInput(
          "the main and startup programs are swapped: the optimizer is in the one given as "
          "--startup; exchange them");
    }
    if (FindOp(main, IsGradient) != nullptr) {
      return BadInput(
          "the main program has gradients but no optimizer; save it after "
          "optimizer.minimize(loss)");
    }
    return BadInput(
        "the main program has no gradients and no optimizer, so it is an inference model or a "
        "startup program; give the main program, saved after optimizer.minimize(loss)");
  }
  // The version comes last in a file, so without it the rest still parses, as an older Paddle's.
  if (startup != nullptr && NamesItsRelease(*startup) && !NamesItsRelease(main)) {
    return BadInput(
        "the main program is cut short: it lacks the Paddle version that its startup program ends "
        "with, and the optimizers' maths depends on that; save or copy it again");
  }
  if (const Op* op = FindOp(main, ScalesLoss)) {
    return BadInput("loss scaling (op ", Quote(op->type),
                    ") is carried only to native pservers, for one optimizer that steps on every "
                    "batch; build the program in float32, or in bfloat16 without loss scaling");
  }
  if (const Op* op =
          FindOp(main, [](const Op& each) { return absl::StartsWith(each.type, "dgc"); })) {
    return BadInput("deep gradient compression (op ", Quote(op->type),
                    ") needs an all-reduce and cannot be carried; use the Momentum optimizer");
  }
  return absl::OkStatus();
}

absl::Status CheckIsStartupProgram(const Program& startup) {
  RETURN_IF_ERROR(CheckNotTranspiled(startup, "startup"));
  if (const Op* op = FindOp(startup, IsOptimizer)) {
    return BadInput("the startup program has optimizer op ", Quote(op->type),
                    ", so it is a main program; give default_startup_program() as --startup");
  }
  return absl::OkStatus();
}

}  // namespace blockmap
