#include "transpiler/transpile.h"

#include <algorithm>
#include <filesystem>
#include <iostream>
#include <limits>
#include <memory>

#include "absl/strings/str_format.h"
#include "base/files.h"
#include "base/status.h"
#include "base/text.h"
#include "cli/heap.h"
#include "cli/transpile_flags.h"

namespace blockmap::cli {
namespace {

// What programs without call stacks come to, with their plan. Others need less.
constexpr size_t kHeapPerProgramByte = 11;

// Zero for a pipe, and for a file that the reader will refuse.
size_t FileBytes(const std::filesystem::path& path) {
  std::error_code unknown;
  const uintmax_t bytes = std::filesystem::file_size(path, unknown);
  return unknown || bytes > kMaxFileBytes ? 0 : bytes;
}

int AsInt(int64_t count) {
  return static_cast<int>(std::min<int64_t>(count, std::numeric_limits<int>::max()));
}

}  // namespace

void TranspileFlags::Declare(Flags& flags) {
  flags.Text("MAIN", main, "The training program: Paddle 3's JSON, or a ProgramDesc",
             Flags::kRequired);
  flags.Text("--startup", startup, "Its startup program", Flags::kOptional);
  flags.Text("--pservers", pservers, "A count, or HOST:PORT,HOST:PORT,...", Flags::kRequired);
  flags.Number("--trainers", trainers, 1, "The number of trainers", Flags::kRequired);
  flags.Choice("--mode", mode, {"sync", "async"}, "Whether a step waits for every trainer");
  flags.Group("The plan");
  flags.Number("--replicas", replicas, 1,
               "The owners of each block; with 2 or more, a job outlives a pserver",
               Flags::kOptional);
  flags.Choice("--policy", policy, {"balanced", "round-robin"},
               "How blocks are cut and placed; round-robin is Fluid's way");
  flags.Choice("--target", target, {"native", "fluid-1.8"},
               "What runs the plan: blockmap, or stock Paddle 1.8");
  flags.Number("--min-block-size", min_block_size, 1, "The smallest block to cut, in elements",
               Flags::kOptional);
  flags.Repeated("--hashed", hashed, "A table whose ids are any 64-bit keys");
  flags.Text("--table-config", table_config,
             "A JSON file of tables' own optimizers, initializers and limits", Flags::kOptional);
  flags.Choice("--transit-dtype", transit_dtype, {"bfloat16", "float16"},
               "Round tables' rows and their gradients to that on their way, which halves them");
  flags.Text("--profile", profile,
             "What a run's --write-profile wrote: spread that traffic evenly too",
             Flags::kOptional);
  flags.Text("--previous", previous, "An earlier plan or block map, whose blocks stay if they can",
             Flags::kOptional);
  flags.Text("--pserver-memory", pserver_memory,
             "Refuse a plan that needs more on a pserver, such as 4GiB", Flags::kOptional);
  flags.Choice("--loss-reduction", loss_reduction, {"mean", "sum"},
               "What the loss is over samples, if the program does not show it");
  flags.Text("--dump-dir", dump_dir, "Write readable text there after each pass", Flags::kOptional);
}

absl::StatusOr<TranspileOptions> TranspileFlags::Options() const {
  TranspileOptions options{
      .pservers = pservers,
      .trainers = AsInt(*trainers),
      .mode = mode == "sync" ? Mode::kSync : Mode::kAsync,
      .policy = policy == "balanced" ? Policy::kBalanced : Policy::kRoundRobin,
      .target = target == "native" ? Target::kNative : Target::kFluid18,
      .min_block_elements = *min_block_size,
      .dump_dir = dump_dir,
      .hashed = hashed,
      .table_config = table_config,
      .profile = profile,
      .previous = previous,
      .transit_dtype = transit_dtype,
      .replicas = AsInt(*replicas),
  };
  if (!pserver_memory.empty()) {
    const absl::StatusOr<int64_t> bytes = ParseBytes(pserver_memory);
    if (!bytes.ok()) return InContext("--pserver-memory", bytes.status());
    options.pserver_memory_bytes = *bytes;
  }
  if (!loss_reduction.empty()) {
    options.loss_reduction = loss_reduction == "mean" ? LossReduction::kMean : LossReduction::kSum;
  }
  return options;
}

Run TranspileCommand(Flags& flags) {
  struct Arguments : TranspileFlags {
    std::string out;
  };
  auto arguments = std::make_shared<Arguments>();
  arguments->Declare(flags);
  flags.Group("Options");
  flags.Text("--out", arguments->out, "The folder for the plan", Flags::kRequired);
  return [arguments]() -> absl::Status {
    ASSIGN_OR_RETURN(const TranspileOptions options, arguments->Options());
    ExpectHeap(kHeapPerProgramByte * (FileBytes(arguments->main) + FileBytes(arguments->startup)));
    // Never destroyed: freeing a large plan piece by piece takes seconds, and the process is
    // ending.
    static Plan& plan = *new Plan;
    ASSIGN_OR_RETURN(plan,
                     TranspileToPlan(arguments->main, arguments->startup, options, arguments->out));
    const BlockMap& map = plan.map;
    std::cout << absl::StrFormat("Plan %s is in %s: %s in %s on %s, verified.\n", map.fingerprint,
                                 QuoteIfOdd(arguments->out),
                                 Counted(std::ssize(map.variables), "variable"),
                                 Counted(map.variables.back().blocks.back().id + 1, "block"),
                                 Counted(std::ssize(map.pservers), "pserver"));
    return absl::OkStatus();
  };
}

}  // namespace blockmap::cli
