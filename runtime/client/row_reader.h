// A client's ways of reading rows. Ids are sorted on the caller's thread, without the lock.
#pragma once

#include "runtime/client/feature_lookup.h"
#include "runtime/client/session.h"

namespace blockmap::client {

struct TableIds {
  int variable = 0;
  std::vector<IdList> lists;  // Each is what one feature or one PullRows will ask for.
};

class RowReader {
 public:
  // It must outlive this.
  explicit RowReader(Session& session) : session_(session) {}

  // The rows are there after the session's next Wait.
  absl::Status Pull(int variable, IdList ids, std::span<std::byte> rows, bool is_exact);
  // Likewise. Each pserver is sent all that it is asked for at once.
  absl::StatusOr<FeatureLookup> Start(std::span<const Feature> features);
  // Ids that are out of range are left for the lookup that has them to refuse.
  absl::Status Prefetch(int variable, std::span<const IdList> lists);
  absl::Status Prefetch(std::span<const TableIds> tables);

 private:
  using Request = std::pair<int, std::shared_ptr<RowBatch>>;

  Lookups& lookups() const { return session_.trainer().lookups(); }
  absl::StatusOr<const Variable*> TableAt(int variable) const;
  // Null if the ids are refused.
  absl::StatusOr<std::shared_ptr<RowBatch>> SortAhead(int variable, std::span<const IdList> lists);

  Session& session_;
};

}  // namespace blockmap::client
