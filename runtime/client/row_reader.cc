#include "runtime/client/row_reader.h"

#include <map>

#include "base/status.h"

namespace blockmap::client {
namespace {

// For each list, the one of the batch that has the same ids. Empty unless all have one.
std::vector<size_t> FindLists(const RowBatch* batch, std::span<const IdList> lists) {
  std::vector<size_t> found;
  for (size_t index = 0; batch != nullptr && index < lists.size(); ++index) {
    const std::optional<size_t> list = batch->ids().FindList(lists[index], found);
    if (!list) return {};
    found.push_back(*list);
  }
  return found;
}

}  // namespace

absl::StatusOr<const Variable*> RowReader::TableAt(int variable) const {
  return session_.trainer().steps().VariableAt(variable);
}

absl::Status RowReader::Pull(int variable, IdList ids, std::span<std::byte> rows, bool is_exact) {
  ASSIGN_OR_RETURN(const Variable* table, TableAt(variable));
  RETURN_IF_ERROR(CheckRowBytes(*table, ids.size(), rows.size()));
  const RowBatch* const ahead = lookups().prefetched(variable).get();
  if (ahead != nullptr && !is_exact && !lookups().is_undelivered(variable)) {
    if (const std::optional<size_t> list = ahead->ids().FindList(ids)) {
      RETURN_IF_ERROR(session_.Queue([&] { return lookups().CheckCanRead(variable); }));
      ahead->Scatter(ahead->ids().SlotsOf(*list), rows.data());
      return absl::OkStatus();
    }
  }
  const std::shared_ptr<RowBatch> batch = lookups().SpareBatch(variable);
  RETURN_IF_ERROR(batch->Sort(*table, {&ids, 1}, is_exact));
  return session_.Call([&] { return lookups().Pull(variable, batch, rows.data()); });
}

absl::StatusOr<FeatureLookup> RowReader::Start(std::span<const Feature> features) {
  ASSIGN_OR_RETURN(FeatureLookup lookup, FeatureLookup::Of(features));
  std::map<int, std::vector<size_t>> features_of_table;
  for (size_t index = 0; index < features.size(); ++index) {
    features_of_table[features[index].variable].push_back(index);
  }
  std::vector<Request> requests;
  std::vector<IdList> lists;
  for (const auto& [variable, indexes] : features_of_table) {
    ASSIGN_OR_RETURN(const Variable* table, TableAt(variable));
    if (lookups().is_undelivered(variable)) RETURN_IF_ERROR(session_.Wait());
    lists.clear();
    for (const size_t index : indexes) lists.push_back(features[index].ids);
    std::shared_ptr<RowBatch> batch = lookups().prefetched(variable);
    const std::vector<size_t> found = FindLists(batch.get(), lists);
    if (found.empty()) {
      batch = lookups().SpareBatch(variable);
      RETURN_IF_ERROR(batch->Sort(*table, lists));
    }
    for (size_t i = 0; i < indexes.size(); ++i) {
      lookup.Bind(indexes[i], features[indexes[i]], batch, found.empty() ? i : found[i]);
    }
    requests.emplace_back(variable, found.empty() ? std::move(batch) : nullptr);
  }
  RETURN_IF_ERROR(session_.Call([&]() -> absl::Status {
    for (const Request& each : requests) {
      RETURN_IF_ERROR(each.second == nullptr ? lookups().CheckCanRead(each.first)
                                             : lookups().Pull(each.first, each.second));
    }
    return absl::OkStatus();
  }));
  return lookup;
}

absl::StatusOr<std::shared_ptr<RowBatch>> RowReader::SortAhead(int variable,
                                                               std::span<const IdList> lists) {
  ASSIGN_OR_RETURN(const Variable* table, TableAt(variable));
  std::shared_ptr<RowBatch> batch = lookups().SpareBatch(variable);
  return batch->Sort(*table, lists).ok() ? batch : nullptr;
}

absl::Status RowReader::Prefetch(int variable, std::span<const IdList> lists) {
  ASSIGN_OR_RETURN(const std::shared_ptr<RowBatch> batch, SortAhead(variable, lists));
  if (batch == nullptr) return absl::OkStatus();
  return session_.Call([&] { return lookups().Prefetch(variable, batch); });
}

absl::Status RowReader::Prefetch(std::span<const TableIds> tables) {
  std::vector<Request> requests;
  for (const TableIds& table : tables) {
    ASSIGN_OR_RETURN(std::shared_ptr<RowBatch> batch, SortAhead(table.variable, table.lists));
    // A lookup that was started and never read may still be on its way.
    if (batch != nullptr && !lookups().is_undelivered(table.variable)) {
      requests.emplace_back(table.variable, std::move(batch));
    }
  }
  return session_.Call([&]() -> absl::Status {
    for (const Request& each : requests) {
      RETURN_IF_ERROR(lookups().Prefetch(each.first, each.second));
    }
    return absl::OkStatus();
  });
}

}  // namespace blockmap::client
