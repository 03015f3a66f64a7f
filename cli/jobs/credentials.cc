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
  const auto reader_of = std::make_shared<std::string>();
  flags.Text(
      "--reader-of", *reader_of,
      "A job's credentials. The new ones can only read from a `blockmap serve` that has those",
      Flags::kOptional);
  return [file, reader_of]() -> absl::Status {
    RETURN_IF_ERROR(transport::CreateCredentials(*file, *reader_of));
    std::cout << "Wrote " << QuoteIfOdd(*file) << ". Keep it secret, and give it to every "
              << (reader_of->empty() ? "process of the job as --credentials.\n" : "reader.\n");
    return absl::OkStatus();
  };
}

}  // namespace blockmap::cli
