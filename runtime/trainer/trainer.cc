#include "runtime/trainer/trainer.h"

#include "runtime/trainer/training.h"
#include "transpiler/base/status.h"

namespace blockmap {

absl::Status RunTrainer(const TrainerOptions& options) {
  ASSIGN_OR_RETURN(Training training, Training::Prepare(options));
  ASSIGN_OR_RETURN(const std::unique_ptr<TrainerLog> log,
                   TrainerLog::Open(absl::StrCat("trainer ", options.rank), options.log_every,
                                    training.steps(), options.metrics));
  ASSIGN_OR_RETURN(const std::unique_ptr<Client> client,
                   Client::Connect(options.job, options.rank));
  return training.Run(*client, *log);
}

}  // namespace blockmap
