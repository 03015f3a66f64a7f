#include "runtime/client/remote_store.h"

#include <algorithm>

#include "absl/algorithm/container.h"
#include "base/status.h"
#include "base/text.h"
#include "plan/keys.h"

namespace blockmap::client {

absl::Status RemoteStore::CheckBetweenSteps(absl::string_view call) {
  return session_.Call([&] { return session_.trainer().steps().CheckBetweenSteps(call); });
}

absl::Status RemoteStore::AskToWrite() {
  return session_.CallAndWait([&] { return session_.trainer().AskToWrite(); });
}

absl::StatusOr<StoreExchange::Reply> RemoteStore::Exchange(
    const std::vector<StoreRequest>& requests) {
  // Other replies may still be on their way, such as those to a Finish.
  RETURN_IF_ERROR(session_.Wait());
  RETURN_IF_ERROR(session_.CallAndWait([&] {
    session_.trainer().Ask(requests);
    return absl::OkStatus();
  }));
  return session_.Look([&] { return session_.trainer().store().TakeReply(); });
}

absl::Status RemoteStore::Read(const std::string& persistable, int64_t offset_elements,
                               std::span<std::byte> values) {
  RETURN_IF_ERROR(CheckBetweenSteps("Read"));
  ASSIGN_OR_RETURN(StoreRequests::Range left,
                   requests_.FindRange(persistable, offset_elements, std::ssize(values)));
  while (left.bytes > 0) {
    const std::span<std::byte> rest = values.last(left.bytes);
    ASSIGN_OR_RETURN(const StoreExchange::Reply reply, Exchange({requests_.ReadSome(left)}));
    const wire::Bytes piece = wire::BytesOf(reply.bytes);
    if (std::ssize(piece) != std::ssize(rest) - left.bytes) {
      session_.Abort("a pserver has sent too little of " + Quote(persistable));
      return session_.Wait();
    }
    absl::c_copy(piece, rest.begin());
  }
  return absl::OkStatus();
}

absl::Status RemoteStore::Write(const std::string& persistable, int64_t offset_elements,
                                wire::Bytes values) {
  RETURN_IF_ERROR(AskToWrite());
  ASSIGN_OR_RETURN(StoreRequests::Range left,
                   requests_.FindRange(persistable, offset_elements, std::ssize(values)));
  while (left.bytes > 0) RETURN_IF_ERROR(Exchange({requests_.WriteSome(left, values)}).status());
  return absl::OkStatus();
}

absl::StatusOr<const Variable*> RemoteStore::HashedTableAt(int variable) const {
  ASSIGN_OR_RETURN(const Variable* table, session_.trainer().steps().VariableAt(variable));
  if (!table->hashing) return BadInput(Quote(table->name), " is not a hashed table");
  return table;
}

absl::StatusOr<std::vector<std::byte>> RemoteStore::List(const StoreRequests::Column& column) {
  RETURN_IF_ERROR(CheckBetweenSteps("ReadKeys"));
  std::vector<std::byte> values;
  for (int64_t shard = 0; shard < Hashing::kShards;) {
    ASSIGN_OR_RETURN(const StoreExchange::Reply reply,
                     Exchange({StoreRequests::ReadKeys(column, shard)}));
    if (reply.next_shard <= shard) {
      session_.Abort("a pserver has sent no shard of " + Quote(column.table->name));
      return session_.Wait();
    }
    shard = reply.next_shard;
    const wire::Bytes some = wire::BytesOf(reply.bytes);
    values.insert(values.end(), some.begin(), some.end());
  }
  return values;
}

absl::StatusOr<std::vector<int64_t>> RemoteStore::ReadKeys(int variable) {
  ASSIGN_OR_RETURN(const Variable* table, HashedTableAt(variable));
  ASSIGN_OR_RETURN(const std::vector<std::byte> codes, List({table}));
  std::vector<int64_t> keys;
  keys.reserve(codes.size() / sizeof(int64_t));
  for (const int64_t code : wire::ItemsOf<int64_t>(codes)) keys.push_back(KeyOfCode(code));
  return keys;
}

absl::StatusOr<std::vector<std::byte>> RemoteStore::ReadColumn(const std::string& persistable) {
  ASSIGN_OR_RETURN(const StoreRequests::Column column, requests_.FindColumn(persistable));
  return List(column);
}

absl::Status RemoteStore::WriteColumn(const std::string& persistable, std::span<const int64_t> keys,
                                      wire::Bytes rows) {
  using KeyedRow = StoreRequests::KeyedRow;
  ASSIGN_OR_RETURN(const StoreRequests::Column column, requests_.FindColumn(persistable));
  RETURN_IF_ERROR(AskToWrite());
  const size_t row_bytes = rows.size() / std::max<size_t>(keys.size(), 1);
  const size_t at_a_time = wire::kMaxRangeBytes / (sizeof(int64_t) + row_bytes);
  for (size_t first = 0; first < keys.size(); first += at_a_time) {
    // Backwards, so that a key which is given twice keeps the last of its rows.
    std::vector<KeyedRow> some;
    for (size_t i = std::min(first + at_a_time, keys.size()); i-- > first;) {
      some.emplace_back(CodeOfKey(keys[i]), rows.subspan(i * row_bytes, row_bytes));
    }
    std::ranges::stable_sort(some, {}, &KeyedRow::first);
    const auto is_same = [](const KeyedRow& a, const KeyedRow& b) { return a.first == b.first; };
    some.erase(std::unique(some.begin(), some.end(), is_same), some.end());
    RETURN_IF_ERROR(Exchange(StoreRequests::WriteKeys(column, some)).status());
  }
  return absl::OkStatus();
}

absl::Status RemoteStore::RetainKeys(int variable, std::span<const int64_t> keys) {
  ASSIGN_OR_RETURN(const Variable* table, HashedTableAt(variable));
  RETURN_IF_ERROR(AskToWrite());
  std::vector<int64_t> codes(keys.size());
  std::ranges::transform(keys, codes.begin(), CodeOfKey);
  std::ranges::sort(codes);
  codes.erase(std::unique(codes.begin(), codes.end()), codes.end());
  std::span<const int64_t> rest = codes;
  for (int64_t shard = 0; shard < Hashing::kShards;) {
    RETURN_IF_ERROR(Exchange({StoreRequests::RetainSomeKeys(*table, shard, rest)}).status());
  }
  return absl::OkStatus();
}

}  // namespace blockmap::client
