#include "runtime/transport/credentials.h"

#include <iostream>
#include <memory>

#include "base/status.h"
#include "base/text.h"
#include "cli/command.h"

namespace blockmap::cli {

Run CredentialsCommand(Flags& flags) {
  const auto file = std::make_shared<std::string>();
  flags.Text("FILE", *file, "The new file", Flags::kRequired);
  return [file]() -> absl::Status {
    RETURN_IF_ERROR(transport::CreateCredentials(*file));
    std::cout << "Wrote " << QuoteIfOdd(*file)
              << ". Keep it secret, and give it to every process of the job as --credentials.\n";
    return absl::OkStatus();
  };
}

}  // namespace blockmap::cli
