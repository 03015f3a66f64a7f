// A pserver's part of one layout: its blocks, and all that works on them. It lasts from epoch to
// epoch, until a migration has filled another.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "runtime/coordinator/checkpoint_folder.h"
#include "runtime/job/save_signals.h"
#include "runtime/server/server.h"

namespace blockmap::pserver {

struct Share {
  // While the process has another share too, a lack of memory ends the migration and not the job.
  void SetSharesMemory(bool shares) const {
    for (update::HashedBlock* table : shard->hashed_blocks()) table->set_shares_memory(shares);
  }

  BlockMap map;          // With the job's endpoints and trainer count.
  std::string map_json;  // If a migration has made it, since trainers must then be told the map.
  std::unique_ptr<kernels::Device> device;
  std::unique_ptr<update::Shard> shard;
  std::optional<RowProfile> profile;
  // With checkpoints, and else null.
  std::unique_ptr<server::ShardFiles> files;
  std::shared_ptr<coordinator::CheckpointFolder> folder;
  std::unique_ptr<server::Server> server;  // The node makes it.
};

// What all pservers of a job agree on. One that joins learns it from the coordinator.
struct Charter {
  std::string first_layout;  // The fingerprint by which trainers name the job.
  int trainers = 0;
  std::string start;  // Of the job's terms.
  uint64_t seed = 0;
  bool keeps_checkpoints = false;
  bool replaces_trainers = false;
  int job = 0;  // Among those of its script, from 1. 0 if the pservers serve only one.
  std::shared_ptr<const std::string> source = std::make_shared<std::string>();  // Of the plan.
};

// Makes this pserver's share of `map`, without values. It blocks, and runs outside any event.
using ShareMaker = std::function<absl::StatusOr<std::unique_ptr<Share>>(
    BlockMap map, const Charter& charter, bool is_resize)>;

struct PserverSettings {
  JobOptions job;
  int index = 0;
  std::optional<int64_t> staleness;
  int64_t slice_elements = 0;
  bool has_init_file = false;
  std::optional<int64_t> memory_bytes;  // That it may use.
  BackgroundExecutor* background = nullptr;
  ShareMaker make_share;
  // Makes it the memory that later callers of this host are given.
  std::function<void(int descriptor)> offer_memory;
  std::function<SaveRequest()> take_save_request;
  bool watches_dismissal = false;
};

// What the parts of a pserver's node share.
struct Context {
  const PserverSettings settings;
  connection::Node& node;
  std::optional<Charter> charter;  // Absent for a pserver that has yet to join.
};

inline bool IsResilient(const Charter& charter, const BlockMap& map) {
  return charter.replaces_trainers || map.replicas > 1;
}

}  // namespace blockmap::pserver
