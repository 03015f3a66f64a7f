// One read-only pserver's blocks, at each step that it has been told to keep.
#pragma once

#include <filesystem>
#include <mutex>

#include "proto/wire.pb.h"
#include "runtime/serving/served_model.h"
#include "runtime/wire/frame.h"

namespace blockmap::serving {

// Any thread may call it. Lookups go on while a step is staged.
class ServedSteps {
 public:
  // `map` must outlive it.
  ServedSteps(std::filesystem::path checkpoints, const BlockMap& map, int index)
      : checkpoints_(std::move(checkpoints)), map_(map), index_(index) {}

  // Loads a step beside the others, unless it has that one. A failure changes nothing.
  absl::Status Stage(const wire::ServingRequest::Stage& order);
  void Keep(const wire::ServingRequest::Keep& order);

  absl::Status LookUp(const wire::ServingRequest::Lookup& request, std::span<const int64_t> ids,
                      std::vector<std::byte>& rows) const;
  void FillStatus(wire::Status& status) const;

 private:
  using Step = std::shared_ptr<const reading::Step>;

  Step Find(const std::string& id) const;

  const std::filesystem::path checkpoints_;
  const BlockMap& map_;
  const int index_;
  std::mutex order_mutex_;
  mutable std::mutex mutex_;
  std::vector<Step> steps_;  // The current one first. Changing them takes both locks.
};

}  // namespace blockmap::serving
