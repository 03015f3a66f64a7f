#include "runtime/trainer/trainer.h"

#include "base/log.h"
#include "base/status.h"
#include "runtime/client/connect.h"
#include "runtime/trainer/training.h"

namespace blockmap {

absl::Status RunTrainer(const TrainerOptions& options) {
  ASSIGN_OR_RETURN(Training training, Training::Prepare(options));
  const std::string role = absl::StrCat("trainer ", options.rank);
  if (options.rank != 0 && !options.weights.empty()) Log(role, "only trainer 0 writes --weights");
  ASSIGN_OR_RETURN(const std::unique_ptr<TrainerLog> log,
                   TrainerLog::Open(role, options.log_every, training.steps(), options.metrics));
  ASSIGN_OR_RETURN(const std::unique_ptr<InnerClient> client,
                   ConnectOnTerms(options.job, options.rank, training.terms()));
  if (options.rank == 0 && options.weights.empty() && !client->wants_state()) {
    LogWarning(role,
               "the job has no checkpoints and trainer 0 has no --weights, so the result will "
               "not be saved");
  }
  return training.Run(*client, *log);
}

}  // namespace blockmap
