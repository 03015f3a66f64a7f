// Whether a caller belongs to this job, and what it is told if it does.
#pragma once

#include <string>

#include "runtime/job/checkpoint_options.h"
#include "runtime/update/shard.h"
#include "runtime/wire/message.h"

namespace blockmap::pserver {

class Admission {
 public:
  // `start` is that of the job's terms. `checkpoints` is null without them.
  Admission(int index, const update::Shard& shard, std::string start,
            const CheckpointOptions* checkpoints)
      : index_(index), shard_(shard), start_(std::move(start)), checkpoints_(checkpoints) {}

  absl::Status Check(const wire::Hello& hello) const;
  void Describe(wire::Welcome& welcome) const;
  // What this pserver says to pserver 0.
  wire::Hello OwnHello() const;

 private:
  const int index_;
  const update::Shard& shard_;
  const std::string start_;
  const CheckpointOptions* const checkpoints_;
};

}  // namespace blockmap::pserver
