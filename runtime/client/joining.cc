#include "runtime/client/joining.h"

#include "base/status.h"
#include "runtime/wire/text.h"

namespace blockmap::client {
namespace {

// A Welcome names every scalar, of which each parameter may have some.
constexpr int64_t kMaxWelcomeBytes = int64_t{64} << 20;

}  // namespace

Joining::Joining(const BlockMap& map, int rank, Terms terms, connection::Node& node,
                 PserverLinks& links, Buffers& buffers)
    : map_(map),
      rank_(rank),
      terms_(std::move(terms)),
      node_(node),
      links_(links),
      buffers_(buffers),
      has_welcomed_(map.pservers.size()) {}

void Joining::OnOpened(Connection& pserver) {
  const int index = pserver.peer()->index;
  pserver.Identify(pserver.peer(), wire::PserverName(map_, index));
  pserver.set_state(Connection::State::kMember);
  pserver.max_message_bytes = kMaxWelcomeBytes;
  links_[index].connection = &pserver;
  wire::Hello hello;
  hello.set_fingerprint(map_.fingerprint);
  wire::Encode(ProcessId::Trainer(rank_), *hello.mutable_sender());
  hello.set_trainers(map_.trainers);
  hello.set_start(terms_.start);
  hello.set_batches(terms_.batches);
  node_.SendHello(pserver, std::move(hello));
}

absl::Status Joining::CheckAgreesWithOthers(const Connection& pserver,
                                            const wire::Welcome& welcome) {
  const std::string start = wire::Printable(welcome.start());
  if (welcomes_ == 0) {
    first_start_ = start;
    facts_.keeps_checkpoints = welcome.keeps_checkpoints();
  }
  if (start != first_start_) {
    return BadInput(pserver.name(), " has ", start, ", but another pserver ", first_start_,
                    "; give every pserver the same");
  }
  if (facts_.keeps_checkpoints == welcome.keeps_checkpoints()) return absl::OkStatus();
  return BadInput("only one of ", pserver.name(),
                  " and another pserver has --checkpoints; give it to every pserver");
}

absl::Status Joining::OnWelcome(Connection& pserver, const wire::Control& message) {
  const wire::Welcome& welcome = message.welcome();
  const int index = pserver.peer()->index;
  if (has_welcomed_[index]) return wire::Unexpected(message);
  has_welcomed_[index] = true;
  if (const absl::Status mismatch = CheckAgreesWithOthers(pserver, welcome); !mismatch.ok()) {
    node_.Fail(mismatch);
    return absl::OkStatus();
  }
  if (index == 0) {
    facts_.flags = {welcome.seed(), welcome.saves_by_default(), welcome.is_continued()};
  }
  facts_.rate_is_settable &= welcome.rate_is_settable();
  for (int scalar = 0; scalar < welcome.scalars_size(); ++scalar) {
    facts_.scalars[welcome.scalars(scalar)].push_back({index, scalar});
  }
  pserver.heartbeat().PingEvery(welcome.ping_milliseconds());
  pserver.max_message_bytes = wire::kMaxMemberMessageBytes;
  links_[index].epoch = welcome.epoch();
  links_[index].shares_memory = pserver.peer_memory() >= 0;
  if (links_[index].shares_memory)
    RETURN_IF_ERROR(buffers_.ShareWith(index, pserver.peer_memory()));
  if (++welcomes_ < links_.size()) return absl::OkStatus();
  const wire::Message join;
  join->mutable_join();
  for (int each = 0; each < links_.size(); ++each) links_.To(each).Send(*join);
  return absl::OkStatus();
}

}  // namespace blockmap::client
