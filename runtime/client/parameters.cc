#include "runtime/client/parameters.h"

#include "absl/strings/str_cat.h"
#include "base/text.h"

namespace blockmap::client {
namespace {

ValueOrigin OriginIn(const wire::Done& done) {
  if (done.origin() == wire::Done::STARTUP_PROGRAM) return ValueOrigin::kStartupProgram;
  if (done.origin() == wire::Done::CHANGED_MODEL) return ValueOrigin::kChangedModel;
  return done.origin() == wire::Done::INIT_FILE ? ValueOrigin::kInitFile : ValueOrigin::kTraining;
}

}  // namespace

Parameters::Parameters(const BlockMap& map, Buffers& buffers, PserverLinks& links,
                       const Steps& steps)
    : buffers_(buffers), links_(links), steps_(steps), sources_(map.pservers.size()) {
  for (int pserver = 0; pserver < links.size(); ++pserver) {
    for (const OwnedBlock& owned : buffers.arena(pserver).blocks) {
      if (!owned.variable->pull_rows) sources_[pserver].value_bytes += owned.bytes();
    }
  }
}

absl::StatusOr<wire::Destination> Parameters::Place(int pserver, const wire::Header& header) const {
  const PserverArena& arena = buffers_.arena(pserver);
  const std::optional<int> block = arena.Find(header.block);
  if (!block || links_[pserver].shares_memory) return wire::Unexpected(header);
  const OwnedBlock& owned = arena.blocks[*block];
  if (owned.variable->pull_rows || header.offset < 0 || header.size < 0 ||
      header.size > owned.block->size_elements - header.offset) {
    return wire::Unexpected(header);
  }
  return wire::Destination{{buffers_.ValuesOf(owned) + header.offset * owned.element_bytes,
                            static_cast<size_t>(header.size * owned.element_bytes)}};
}

absl::Status Parameters::OnDone(int pserver, const wire::Control& message) {
  const wire::Done& done = message.done();
  Source& source = sources_[pserver];
  if (done.steps() < 0 || done.steps() > wire::kMaxSamples ||
      (source.first_step && links_[pserver].takes_steps && done.steps() != steps_.step())) {
    return wire::Unexpected(message);
  }
  if (!source.first_step) {
    source.first_step = done.steps();
    if (pserver == 0) origin_ = OriginIn(done);
  }
  if (steps_.has_stepped() && !steps_.is_finished() && done.has_rate()) source.rate = done.rate();
  source.total = done.has_total() ? std::optional(done.total()) : std::nullopt;
  if (links_[pserver].shares_memory) {
    undelivered_.push_back(pserver);
    links_.AddTraffic({.received_bytes = source.value_bytes});
  }
  return absl::OkStatus();
}

absl::StatusOr<int64_t> Parameters::FirstStep(int rank) const {
  const int64_t step = *sources_[0].first_step;
  for (int pserver = 1; pserver < links_.size(); ++pserver) {
    if (!links_[pserver].takes_steps || sources_[pserver].first_step == step) continue;
    return absl::AbortedError(
        absl::StrCat("one pserver has ", Counted(step, "step"), " of trainer ", rank,
                     " and another ", *sources_[pserver].first_step, "; start them all again"));
  }
  return step;
}

void Parameters::Deliver() {
  for (const int pserver : undelivered_) buffers_.Refresh(pserver);
  undelivered_.clear();
}

std::optional<double> Parameters::total() const {
  for (const Source& source : sources_) {
    if (source.total) return source.total;
  }
  return std::nullopt;
}

double Parameters::learning_rate() const {
  for (const Source& source : sources_) {
    if (source.rate) return *source.rate;
  }
  return 0;
}

}  // namespace blockmap::client
