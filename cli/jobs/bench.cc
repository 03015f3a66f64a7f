#include <memory>

#include "base/status.h"
#include "cli/jobs/flags.h"
#include "cli/jobs/local_result.h"
#include "launcher/local/local_bench.h"

namespace blockmap::cli {
namespace {

struct WorkloadFlags {
  bench::Workload given = {.name = "big"};
  std::optional<int64_t> scale = given.scale;
  std::optional<int64_t> steps = given.steps;

  void Declare(Flags& flags) {
    flags.Choice("--workload", given.name, {"big", "small", "sparse", "new-keys"},
                 "16 tensors of 4 MB, 200 of 4 KB, 26,624 ids of a 1,000,000 x 16 table, or as "
                 "many new keys of a hashed one");
    flags.Choice("--optimizer", given.optimizer, {"sgd", "adam", "adagrad"},
                 "adam is for big and small, and adagrad for new-keys");
    flags.Switch("--hashed", given.hashed, "Make the sparse table a hashed one");
    flags.Number("--scale", scale, 1, "So many times the parameters", Flags::kOptional);
    flags.Number("--steps", steps, 1, "Timed steps, after 5 to warm up", Flags::kOptional);
  }
  bench::Workload Get() const {
    return {given.name, given.optimizer, *scale, *steps, given.hashed};
  }
};

}  // namespace

Run BenchCommand(Flags& flags) {
  struct Arguments {
    WorkloadFlags workload;
    std::optional<int64_t> trainers = 2;
    std::optional<int64_t> pservers = 1;
    bool tls = false;
    PserverFlags pserver;
    JobFlags job;
  };
  const auto arguments = std::make_shared<Arguments>();
  arguments->workload.Declare(flags);
  flags.Number("--trainers", arguments->trainers, 1, "Trainer processes", Flags::kOptional);
  flags.Number("--pservers", arguments->pservers, 1, "Pserver processes", Flags::kOptional);
  arguments->pserver.DeclareDevice(flags);
  arguments->job.DeclareTransport(flags);
  flags.Switch("--tls", arguments->tls, "Use credentials, and so encrypt what goes over TCP");
  return [arguments]() -> absl::Status {
    arguments->job.insecure = !arguments->tls;
    if (arguments->trainers > launcher::kMaxLocalProcesses) {
      return BadInput("--trainers: give fewer than ", launcher::kMaxLocalProcesses);
    }
    ASSIGN_OR_RETURN(const PserverOptions pserver, arguments->pserver.Options(arguments->job));
    return ReportLocalResult(
        launcher::BenchLocally({.executable = std::filesystem::read_symlink("/proc/self/exe"),
                                .workload = arguments->workload.Get(),
                                .transpile = {.pservers = absl::StrCat(*arguments->pservers),
                                              .trainers = static_cast<int>(*arguments->trainers)},
                                .pserver = pserver}));
  };
}

Run BenchTrainerCommand(Flags& flags) {
  struct Arguments {
    ProcessFlags process = {.role = launcher::Role::kTrainer};
    WorkloadFlags workload;
    JobFlags job;
  };
  const auto arguments = std::make_shared<Arguments>();
  arguments->process.Declare(flags);
  arguments->workload.Declare(flags);
  arguments->job.Declare(flags);
  return [arguments]() -> absl::Status {
    ASSIGN_OR_RETURN(JobOptions job, arguments->job.Options());
    ASSIGN_OR_RETURN(const int rank, arguments->process.TakePlace(job));
    return launcher::BenchAsTrainer(arguments->workload.Get(), job, rank);
  };
}

}  // namespace blockmap::cli
