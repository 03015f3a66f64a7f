// A reader's connection to the pservers of `blockmap serve`.
#pragma once

#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "blockmap/client.h"
#include "runtime/serving/pserver_link.h"

namespace blockmap::serving {

// One thread at a time may call it. A call tries again, for up to the failure timeout, while a
// pserver cannot be reached or has yet to load its blocks.
class ServingClient {
 public:
  struct HeldStep {
    std::string id;
    int64_t number = 0;
  };
  struct Lookup {
    int variable = 0;  // An index into the map's.
    std::span<const int64_t> ids;
    std::span<std::byte> rows;
  };

  // Of the options it takes the credentials, the failure timeout, and the pservers: all of them, or
  // only the first if the map has addresses that this host can reach. Logs the block map.
  static absl::StatusOr<std::unique_ptr<ServingClient>> Connect(const JobOptions& options);
  ServingClient(const ServingClient&) = delete;
  ServingClient& operator=(const ServingClient&) = delete;
  // For another thread.
  std::unique_ptr<ServingClient> Clone() const;

  const BlockMap& map() const { return *map_; }

  // Lookups read this step until the next call of either. With an `id` it is one that some reader
  // still holds, and else the newest that every pserver has.
  absl::StatusOr<HeldStep> Hold(const std::string& id = "");
  void Release();

  // It asks each pserver once, unless the rows are many megabytes.
  absl::Status LookUp(std::span<const Lookup> lookups);
  // All of a variable that is not hashed, without rounding.
  absl::Status Read(int variable, std::span<std::byte> values);

 private:
  // What one pserver is asked, and where its answer goes.
  struct Request {
    wire::ServingRequest message;
    std::vector<int64_t> ids;
    std::vector<std::span<std::byte>> targets;
    int64_t bytes = 0;
  };

  ServingClient(std::shared_ptr<const BlockMap> map, transport::Access access,
                std::chrono::milliseconds timeout);

  absl::Status CheckRead(int variable, int64_t rows, std::span<std::byte> out) const;
  absl::Status HoldOnce(const std::string& id);
  absl::Status Fetch(std::vector<Request>& requests);
  absl::Status FetchOnce(const std::vector<Request>& requests);

  const std::shared_ptr<const BlockMap> map_;
  const transport::Access access_;
  const std::chrono::milliseconds timeout_;
  std::vector<PserverLink> links_;
  HeldStep held_;
  std::vector<std::byte> received_;
};

absl::Status AskReadOnlyStatus(const std::string& endpoint, std::chrono::milliseconds timeout,
                               const JobOptions& job, wire::Status& status);

}  // namespace blockmap::serving
