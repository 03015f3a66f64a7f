// Reads and writes what pservers hold, between a trainer's steps. Its calls are those of Client.
#pragma once

#include <string>
#include <vector>

#include "runtime/client/session.h"

namespace blockmap::client {

class RemoteStore {
 public:
  // Both must outlive it.
  RemoteStore(const BlockMap& map, Session& session) : session_(session), requests_(map) {}

  absl::Status Read(const std::string& persistable, int64_t offset_elements,
                    std::span<std::byte> values);
  absl::Status Write(const std::string& persistable, int64_t offset_elements, wire::Bytes values);

  absl::StatusOr<const Variable*> HashedTableAt(int variable) const;
  absl::StatusOr<std::vector<int64_t>> ReadKeys(int variable);
  absl::StatusOr<std::vector<std::byte>> ReadColumn(const std::string& persistable);
  absl::Status WriteColumn(const std::string& persistable, std::span<const int64_t> keys,
                           wire::Bytes rows);
  absl::Status RetainKeys(int variable, std::span<const int64_t> keys);

 private:
  absl::Status CheckBetweenSteps(absl::string_view call);
  absl::Status AskToWrite();
  // Returns the last reply.
  absl::StatusOr<StoreExchange::Reply> Exchange(const std::vector<StoreRequest>& requests);
  absl::StatusOr<std::vector<std::byte>> List(const StoreRequests::Column& column);

  Session& session_;
  const StoreRequests requests_;
};

}  // namespace blockmap::client
