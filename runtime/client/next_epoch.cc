#include "runtime/client/next_epoch.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/text.h"

namespace blockmap::client {
namespace {

bool IsIn(const wire::Epoch& epoch, int pserver) {
  return pserver < epoch.is_present_size() && epoch.is_present(pserver);
}

// Another process may have taken its port since.
bool IsStillMember(const Call& call, const wire::Epoch& last) {
  if (!call.standing || call.standing->accepted() < last.number()) return false;
  const wire::Standing& standing = *call.standing;
  if (last.number() == wire::kFirstEpoch) return standing.started().number() > 0;
  return standing.layout() == last.layout() || standing.staged() == last.layout();
}

const wire::Epoch* FindTarget(std::span<const Call> calls, const wire::Epoch& last) {
  if (last.coordinator() >= std::ssize(calls)) return nullptr;
  const std::optional<wire::Standing>& standing = calls[last.coordinator()].standing;
  const bool has_one =
      standing && standing->has_target() && standing->started().number() == last.number();
  return has_one ? &standing->target() : nullptr;
}

bool IsReached(const wire::Epoch& target, std::span<const Call> calls, const wire::Epoch& last) {
  for (int pserver = 0; pserver < target.is_present_size(); ++pserver) {
    if (!target.is_present(pserver)) continue;
    const std::optional<wire::Standing>& standing = calls[pserver].standing;
    if (!standing) return false;
    const bool stays = IsIn(last, pserver) && target.layout() == last.layout();
    const bool is_filled =
        standing->staged() == target.layout() && standing->staged_in() == last.number();
    if (!(stays ? IsStillMember(calls[pserver], last) : is_filled)) return false;
  }
  return true;
}

// A step that one server has committed has reached them all. So it is applied if all that are left
// have the whole of it, and otherwise none has begun to apply it.
void ChooseStep(std::span<const Call> calls, const wire::Epoch& last, wire::Epoch& next) {
  std::vector<const wire::Standing*> stepping;
  bool have_all_started = true;
  for (int pserver = 0; pserver < last.is_present_size(); ++pserver) {
    if (!last.is_present(pserver) || !IsStillMember(calls[pserver], last)) continue;
    const wire::Standing& standing = *calls[pserver].standing;
    if (standing.started().number() != last.number()) {
      have_all_started = false;
    } else if (standing.takes_steps()) {
      stepping.push_back(&standing);
    }
  }
  next.set_step(last.step());
  *next.mutable_trainer_steps() = last.trainer_steps();
  for (const wire::Standing* standing : stepping) {
    if (standing->steps() < next.step()) continue;
    next.set_step(standing->steps());
    *next.mutable_trainer_steps() = standing->trainer_steps();
  }
  const auto is_prepared = [&](const wire::Standing* standing) {
    return standing->steps() == next.step() && !standing->prepared_ranks().empty();
  };
  if (have_all_started && !stepping.empty() && std::ranges::all_of(stepping, is_prepared)) {
    next.set_step(next.step() + 1);
    for (const int rank : stepping.front()->prepared_ranks()) {
      next.set_trainer_steps(rank, next.trainer_steps(rank) + 1);
    }
  }
  const auto is_behind = [&](const wire::Standing* standing) {
    return standing->is_applying() || standing->steps() < next.step();
  };
  next.set_ends_step((!have_all_started && last.ends_step()) ||
                     std::ranges::any_of(stepping, is_behind));
}

}  // namespace

const wire::Epoch& LastInForce(std::span<const Call> calls, const wire::Epoch& own) {
  const wire::Epoch* last = &own;
  for (const Call& call : calls) {
    if (call.standing && call.standing->started().number() > last->number()) {
      last = &call.standing->started();
    }
  }
  return *last;
}

std::vector<std::string> EndpointsToAsk(std::span<const Call> calls, const wire::Epoch& last) {
  std::vector<std::string> endpoints;
  for (const wire::Epoch* epoch : {FindTarget(calls, last), &last}) {
    for (int pserver = 0; epoch != nullptr && pserver < epoch->endpoints_size(); ++pserver) {
      if (pserver == std::ssize(endpoints)) endpoints.emplace_back();
      if (epoch->is_present(pserver)) endpoints[pserver] = epoch->endpoints(pserver);
    }
  }
  return endpoints;
}

std::optional<wire::Epoch> ChooseNextEpoch(std::span<const Call> calls, const wire::Epoch& last,
                                           uint32_t number) {
  wire::Epoch next = last;
  next.clear_reason();
  next.clear_drops_living();
  std::vector<int> lost;
  for (int pserver = 0; pserver < last.is_present_size(); ++pserver) {
    const Call& call = calls[pserver];
    if (!last.is_present(pserver) || IsStillMember(call, last)) continue;
    lost.push_back(pserver);
    next.set_is_present(pserver, false);
    if (!call.standing && !call.is_port_closed) next.set_drops_living(true);
  }
  const auto first = std::ranges::find(next.is_present(), true);
  if (first == next.is_present().end()) return std::nullopt;
  if (!next.is_present(next.coordinator())) {
    next.set_coordinator(static_cast<int>(first - next.is_present().begin()));
  }
  const wire::Epoch* const target = FindTarget(calls, last);
  if (!lost.empty()) {
    next.set_reason(absl::StrCat(lost.size() == 1 ? "pserver " : "pservers ", IndexRanges(lost),
                                 lost.size() == 1 ? " was lost" : " were lost"));
  } else if (target != nullptr && IsReached(*target, calls, last)) {
    next = *target;
  }
  next.set_number(number);
  ChooseStep(calls, last, next);
  return next;
}

}  // namespace blockmap::client
