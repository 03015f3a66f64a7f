#include "runtime/pserver/admission.h"

#include "base/status.h"
#include "base/text.h"
#include "runtime/wire/text.h"

namespace blockmap::pserver {

absl::Status CheckHello(const Context& context, const wire::Hello& hello) {
  const Charter& charter = *context.charter;
  if (hello.fingerprint() != charter.first_layout) {
    return BadInput("its plan has the fingerprint ", QuoteIfOdd(hello.fingerprint()),
                    " and the pserver's ", charter.first_layout,
                    "; give every process the same plan");
  }
  if (hello.pserver() != context.settings.index) {
    return BadInput("it takes pserver ", context.settings.index, " for pserver ", hello.pserver(),
                    "; list the endpoints in the same order everywhere");
  }
  if (hello.trainers() != charter.trainers) {
    return BadInput("it counts ", Counted(hello.trainers(), "trainer"), " and the pserver ",
                    charter.trainers, "; give every process the same count");
  }
  const int index = hello.sender().index();
  if (hello.sender().is_pserver() ? index < 0 || index == context.settings.index
                                  : index < 0 || index >= charter.trainers) {
    return BadInput("the pserver expects no ", wire::Decode(hello.sender()).Name());
  }
  if (!hello.start().empty() && hello.start() != charter.start) {
    return BadInput("it has ", wire::Printable(hello.start()), ", but the pserver ", charter.start,
                    "; give every process the same");
  }
  return absl::OkStatus();
}

void SendWelcome(const Context& context, const Share& share, const wire::Epoch& epoch,
                 const wire::Hello& hello, connection::Connection& caller) {
  const wire::Message message;
  wire::Welcome& welcome = *message->mutable_welcome();
  const update::Shard& shard = *share.shard;
  *welcome.mutable_epoch() = epoch;
  welcome.set_ping_milliseconds(context.node.ping_period().count());
  welcome.set_start(context.charter->start);
  welcome.set_replaces_trainers(context.charter->replaces_trainers);
  welcome.set_seed(shard.seed());
  if (share.files != nullptr) {
    welcome.set_keeps_checkpoints(true);
    welcome.set_saves_by_default(share.files->options().only_if_trained);
    welcome.set_is_continued(!share.files->options().continue_from.empty());
  }
  welcome.set_rate_is_settable(shard.rate_is_settable());
  for (const std::string& scalar : shard.compiled().received_scalars) welcome.add_scalars(scalar);
  welcome.set_memory(IdentityOfMemory(shard.arena_memory().descriptor()));
  if (!hello.sender().is_pserver() && epoch.number() > wire::kFirstEpoch &&
      epoch.coordinator() == context.settings.index && hello.layout() != epoch.layout()) {
    welcome.set_map(share.map_json);
  }
  caller.Send(*message);
}

wire::Hello OwnHello(const Context& context, const wire::Epoch& epoch) {
  wire::Hello hello;
  hello.set_fingerprint(context.charter->first_layout);
  wire::Encode(ProcessId::Pserver(context.settings.index), *hello.mutable_sender());
  hello.set_trainers(context.charter->trainers);
  hello.set_start(context.charter->start);
  hello.set_epoch(epoch.number());
  return hello;
}

}  // namespace blockmap::pserver
