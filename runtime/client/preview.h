// How a trainer asks for a preview of its step, and what it learns.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

namespace blockmap::client {

struct PreviewRequest {
  std::optional<int64_t> samples;
  // A final preview waits until those in other previews have sent what they keep.
  bool is_final = false;
  // How many collectives of its own framework the trainer has begun. The others are told.
  std::optional<int64_t> collectives;
};

struct Preview {
  struct Rows {
    int variable = 0;
    std::vector<int64_t> ids;  // Each once, in an order that no layout changes.
    std::vector<std::byte> values;
  };

  // The variables of which some trainer has a gradient. The dense ones' are in the client's buffer.
  std::vector<int> dense;
  std::vector<Rows> by_rows;

  // These speak only of the trainers that have samples.
  int trainers = 0;
  int askers = 0;        // Those who see this preview.
  int first_asker = -1;  // The lowest rank among them.
  bool has_equal_samples = true;
};

}  // namespace blockmap::client
