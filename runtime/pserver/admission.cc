#include "runtime/pserver/admission.h"

#include "base/status.h"
#include "base/text.h"
#include "runtime/wire/text.h"

namespace blockmap::pserver {

absl::Status Admission::Check(const wire::Hello& hello) const {
  const BlockMap& map = shard_.map();
  if (hello.fingerprint() != map.fingerprint) {
    return BadInput("its plan has the fingerprint ", QuoteIfOdd(hello.fingerprint()),
                    " and the pserver's ", map.fingerprint, "; give every process the same plan");
  }
  if (hello.pserver() != index_) {
    return BadInput("it takes pserver ", index_, " for pserver ", hello.pserver(),
                    "; list the endpoints in the same order everywhere");
  }
  if (hello.trainers() != map.trainers) {
    return BadInput("it counts ", Counted(hello.trainers(), "trainer"), " and the pserver ",
                    map.trainers, "; give every process the same count");
  }
  const int index = hello.sender().index();
  if (hello.sender().is_pserver() ? index_ != 0 || index <= 0 || index >= std::ssize(map.pservers)
                                  : index < 0 || index >= map.trainers) {
    return BadInput("the pserver expects no ", wire::Decode(hello.sender()).Name());
  }
  if (!hello.start().empty() && hello.start() != start_) {
    return BadInput("it has ", wire::Printable(hello.start()), ", but the pserver ", start_,
                    "; give every process the same");
  }
  return absl::OkStatus();
}

void Admission::Describe(wire::Welcome& welcome) const {
  welcome.set_start(start_);
  welcome.set_keeps_checkpoints(checkpoints_ != nullptr);
  welcome.set_seed(shard_.seed());
  welcome.set_saves_by_default(checkpoints_ != nullptr && checkpoints_->only_if_trained);
  welcome.set_is_continued(checkpoints_ != nullptr && !checkpoints_->continue_from.empty());
  welcome.set_rate_is_settable(shard_.rate_is_settable());
  for (const std::string& scalar : shard_.compiled().received_scalars) welcome.add_scalars(scalar);
}

wire::Hello Admission::OwnHello() const {
  wire::Hello hello;
  hello.set_fingerprint(shard_.map().fingerprint);
  wire::Encode(ProcessId::Pserver(index_), *hello.mutable_sender());
  hello.set_trainers(shard_.map().trainers);
  hello.set_start(start_);
  return hello;
}

}  // namespace blockmap::pserver
