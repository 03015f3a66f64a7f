// Shorthand for the tests of the client.
#pragma once

#include <gmock/gmock.h>

#include "blockmap/client.h"
#include "runtime/wire/frame.h"
#include "tests/support/models.h"

namespace blockmap::test {

#define ASSERT_OK(call) ASSERT_EQ((call), absl::OkStatus())

MATCHER_P(IsRefusal, text, "") {
  return absl::IsInvalidArgument(arg) && arg.message().find(text) != absl::string_view::npos;
}

inline std::vector<float> Floats(std::span<const std::byte> bytes) {
  const std::span<const float> values = wire::ItemsOf<float>(bytes);
  return {values.begin(), values.end()};
}

inline std::span<float> GradientOf(Client& client, int variable) {
  const std::span<std::byte> bytes = client.Gradient(variable);
  return {reinterpret_cast<float*>(bytes.data()), bytes.size() / sizeof(float)};
}

inline std::vector<float> Rows(Client& client, int table, const std::vector<int64_t>& ids) {
  std::vector<float> rows(ids.size() * client.map().variables[table].row_elements());
  EXPECT_EQ(client.PullRows(table, ids, std::as_writable_bytes(std::span(rows))), absl::OkStatus());
  EXPECT_EQ(client.Wait(), absl::OkStatus());
  return rows;
}

inline absl::Status PushRows(Client& client, int table, const std::vector<int64_t>& ids,
                             float value) {
  const std::vector<float> rows(ids.size() * client.map().variables[table].row_elements(), value);
  return client.PushRows(table, ids, std::as_bytes(std::span(rows)));
}

inline void EndStep(Client& client) {
  ASSERT_OK(client.Pull());
  ASSERT_OK(client.Wait());
}

inline ProgramPair Dense(const Shape& shape) {
  return ModelPrograms({{{.name = "w", .shape = shape, .initial_value = 1}}});
}

inline ProgramPair Table(const Shape& shape) {
  return ModelPrograms({{{.name = "t", .shape = shape, .is_table = true, .initial_value = 1}}});
}

}  // namespace blockmap::test
