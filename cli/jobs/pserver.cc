#include <memory>

#include "cli/jobs/flags.h"
#include "transpiler/base/status.h"
#include "transpiler/base/text.h"

namespace blockmap::cli {

Run PserverCommand(Flags& flags) {
  struct Arguments {
    ProcessFlags process = {.role = launcher::Role::kPserver};
    PserverFlags pserver;
    JobFlags job;
    std::string listen;
    std::string checkpoints;
    std::string memory;
  };
  const auto arguments = std::make_shared<Arguments>();
  arguments->process.Declare(flags);
  flags.Text("--listen", arguments->listen, "HOST:PORT to bind, if not this pserver's endpoint",
             Flags::kOptional);
  flags.Text("--checkpoints", arguments->checkpoints,
             "The folder to save in, which all pservers must share", Flags::kOptional);
  flags.Text("--pserver-memory", arguments->memory,
             "Such as 16GiB. A save pauses training if a snapshot would not fit", Flags::kOptional);
  arguments->pserver.Declare(flags);
  arguments->job.Declare(flags);
  return [arguments]() -> absl::Status {
    ASSIGN_OR_RETURN(PserverOptions options, arguments->pserver.Options(arguments->job));
    ASSIGN_OR_RETURN(options.index, arguments->process.TakePlace(options.job));
    options.listen = arguments->listen;
    options.metrics = arguments->process.metrics;
    options.checkpoints.folder = arguments->checkpoints;
    options.watches_signals = true;
    if (!arguments->memory.empty()) {
      const absl::StatusOr<int64_t> bytes = ParseBytes(arguments->memory);
      RETURN_IF_ERROR(InContext("--pserver-memory", bytes.status()));
      options.checkpoints.memory_bytes = *bytes;
    }
    return RunPserver(options);
  };
}

}  // namespace blockmap::cli
