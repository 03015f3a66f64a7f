#include "runtime/checkpoint/export.h"

#include <iostream>
#include <memory>

#include "base/status.h"
#include "cli/command.h"

namespace blockmap::cli {

Run ExportCommand(Flags& flags) {
  struct Arguments {
    std::string checkpoint;
    std::string out;
    std::string format = "safetensors";
    bool with_state = false;
    std::string since;
    std::string rows;
  };
  const auto arguments = std::make_shared<Arguments>();
  flags.Text("CHECKPOINT", arguments->checkpoint, "A checkpoint, or a run's folder for its newest",
             Flags::kRequired);
  flags.Text("--out", arguments->out, "The file, or for Paddle the folder", Flags::kRequired);
  flags.Choice("--format", arguments->format, {"safetensors", "paddle"},
               "paddle: a folder for load_persistables");
  flags.Switch("--with-state", arguments->with_state,
               "Add optimizer state, rates and counters, as Paddle's folder always does");
  flags.Text("--since", arguments->since,
             "An earlier checkpoint; large and hashed tables give only the rows that have changed",
             Flags::kOptional);
  flags.Choice("--rows", arguments->rows, {"float16", "bfloat16", "int8"},
               "Store the rows of tables in fewer bits, for serving");
  return [arguments]() -> absl::Status {
    ASSIGN_OR_RETURN(
        const std::string summary,
        checkpoint::Export({arguments->checkpoint, arguments->out, arguments->format == "paddle",
                            arguments->with_state, arguments->since, arguments->rows}));
    std::cout << summary;
    return absl::OkStatus();
  };
}

}  // namespace blockmap::cli
