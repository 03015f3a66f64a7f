// The memory that a script has for its parameters: a private view of each of the client's.
//
// A write to it is found whoever made it. Frameworks' version counters would miss one through
// `.data`, NumPy or a system call.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "runtime/client/connect.h"
#include "runtime/memory/private_view.h"

namespace blockmap::python {

// Its callers hold the GIL, which keeps them apart.
class ParameterViews {
 public:
  // `client` must outlive it.
  explicit ParameterViews(const InnerClient& client) : client_(client), files_(client.Pages()) {}

  // After a change of epoch, other files may lie behind the client's parameters.
  absl::Status Follow(std::vector<FilePages> files);

  // Makes the view if there is none. The result keeps its memory alive.
  absl::StatusOr<std::shared_ptr<PrivateView>> Get(int variable);
  // These do nothing, or give false, for a variable that has no view.
  bool IsEdited(int variable) const;
  void Reset(int variable) const;
  void Snapshot(int variable) const;
  // Leaves the view to those who still use it, with its values.
  void Detach(int variable);

 private:
  const InnerClient& client_;
  std::vector<FilePages> files_;
  const std::optional<PageMap> page_map_ = PageMap::Open();
  std::map<int, std::shared_ptr<PrivateView>> views_;
};

}  // namespace blockmap::python
