#include "runtime/serving/served_steps.h"

#include <algorithm>
#include <numeric>

#include "base/status.h"
#include "base/text.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/serving/channel.h"

namespace blockmap::serving {

ServedSteps::Step ServedSteps::Find(const std::string& id) const {
  const std::lock_guard lock(mutex_);
  const auto found = std::ranges::find(steps_, id, [](const Step& each) { return each->id().id; });
  return found == steps_.end() ? nullptr : *found;
}

absl::Status ServedSteps::Stage(const wire::ServingRequest::Stage& order) {
  const std::lock_guard one_order(order_mutex_);
  if (order.fingerprint() != map_.fingerprint) {
    return BadInput(
        "it has another block map than pserver 0; give all the same checkpoints and --pservers");
  }
  if (Find(order.step()) != nullptr) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::vector<std::filesystem::path> paths,
                   checkpoint::LocateAll(checkpoints_));
  auto path = std::ranges::find(paths, order.folder(),
                                [](const auto& each) { return each.filename().string(); });
  if (paths.size() == 1) path = paths.begin();
  absl::Status unseen = absl::NotFoundError(
      absl::StrCat("it does not find that checkpoint in ", Quote(checkpoints_.string()),
                   "; give all pservers a folder that they share"));
  if (path == paths.end()) return unseen;
  ASSIGN_OR_RETURN(checkpoint::Source source, checkpoint::Source::Open(*path));
  if (source.manifest.stated_checksum != order.step()) return unseen;
  checkpoint::HoldFiles(source.path, source.manifest);
  ASSIGN_OR_RETURN(Step step,
                   LoadStep(source, map_, index_, steps_.empty() ? nullptr : steps_.front().get()));
  const std::lock_guard lock(mutex_);
  steps_.push_back(std::move(step));
  return absl::OkStatus();
}

void ServedSteps::Keep(const wire::ServingRequest::Keep& order) {
  const std::lock_guard one_order(order_mutex_);
  std::vector<Step> others;
  for (const std::string& id : order.steps()) {
    if (Step step = Find(id)) others.push_back(std::move(step));
  }
  {
    const std::lock_guard lock(mutex_);
    steps_.swap(others);
  }
  others.clear();
  if (!steps_.empty()) steps_.front()->Fold();
}

absl::Status ServedSteps::LookUp(const wire::ServingRequest::Lookup& request,
                                 std::span<const int64_t> ids, std::vector<std::byte>& rows) const {
  const Step step = Find(request.step());
  if (step == nullptr)
    return absl::UnavailableError("it does not have the step that this reader holds");
  std::vector<int64_t> range;
  for (const wire::ServingRequest::Lookup::Part& part : request.parts()) {
    ASSIGN_OR_RETURN(const reading::Variable* const variable, step->Find(part.variable()));
    const int64_t room =
        (kMaxPayloadBytes - std::ssize(rows)) / std::max<int64_t>(variable->row_bytes(), 1);
    const int64_t given = part.has_first_row() ? kMaxPayloadBytes / 8 : std::ssize(ids);
    if (part.rows() < 0 || part.rows() > std::min(room, given) || part.first_row() < 0 ||
        part.first_row() > kMaxElements) {
      return BadInput("the request has fewer ids than it says, or asks for too many rows");
    }
    range.resize(part.has_first_row() ? part.rows() : 0);
    std::iota(range.begin(), range.end(), part.first_row());
    const std::span<const int64_t> own = part.has_first_row() ? range : ids.first(part.rows());
    if (!part.has_first_row()) ids = ids.subspan(own.size());
    // Into memory of its own, since an earlier part may leave the end unaligned for its type.
    std::vector<std::byte> found(own.size() * variable->row_bytes());
    RETURN_IF_ERROR(variable->Lookup(own, found.data(), part.has_first_row()));
    rows.insert(rows.end(), found.begin(), found.end());
  }
  return absl::OkStatus();
}

void ServedSteps::FillStatus(wire::Status& status) const {
  const std::lock_guard lock(mutex_);
  if (steps_.empty()) return status.set_text("read-only, and loading its first checkpoint");
  const reading::Step& step = *steps_.front();
  status.set_step(step.id().step);
  status.set_text(absl::StrCat("read-only, and serving step ", step.id().step));
  for (const auto& [name, variable] : step.variables()) {
    if (!variable.description().is_hashed) continue;
    wire::Status::Table& table = *status.add_tables();
    table.set_name(name);
    table.set_keys(variable.rows());
    table.set_bytes(variable.rows() * (variable.row_bytes() + kIndexBytes));
    table.set_hits(variable.counters().hits);
    table.set_lookups(variable.counters().lookups);
  }
}

}  // namespace blockmap::serving
