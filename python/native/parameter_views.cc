#include "python/native/parameter_views.h"

#include <algorithm>
#include <utility>

#include "base/status.h"

namespace blockmap::python {

absl::StatusOr<std::shared_ptr<PrivateView>> ParameterViews::Get(int variable) {
  if (const auto found = views_.find(variable); found != views_.end()) return found->second;
  const std::span<const std::byte> values = client_.Parameter(variable);
  if (values.empty()) return BadInput("trainers hold no variable ", variable);
  ASSIGN_OR_RETURN(PrivateView view,
                   PrivateView::Of(values, files_, page_map_ ? &*page_map_ : nullptr));
  return views_[variable] = std::make_shared<PrivateView>(std::move(view));
}

absl::Status ParameterViews::Follow(std::vector<FilePages> files) {
  files_ = std::move(files);
  for (const auto& [variable, view] : views_) RETURN_IF_ERROR(view->Follow(files_));
  return absl::OkStatus();
}

bool ParameterViews::IsEdited(int variable) const {
  const auto found = views_.find(variable);
  return found != views_.end() && found->second->Differs();
}

void ParameterViews::Reset(int variable) const {
  if (const auto found = views_.find(variable); found != views_.end()) found->second->Reset();
}

void ParameterViews::Snapshot(int variable) const {
  if (const auto found = views_.find(variable); found != views_.end()) found->second->Snapshot();
}

void ParameterViews::Detach(int variable) {
  const auto view = views_.extract(variable);
  if (!view.empty() && view.mapped().use_count() > 1) view.mapped()->Snapshot();
}

}  // namespace blockmap::python
