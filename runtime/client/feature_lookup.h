// One lookup of many features, in any tables: their rows pooled into the caller's memory, and the
// gradients of those.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/client/row_batch.h"
#include "runtime/kernels/bags.h"

namespace blockmap::client {

struct Feature {
  int variable = 0;
  IdList ids;
  std::optional<kernels::Pooling> pooling;  // Without, each id gives its own row.
  // As in kernels::Bags.
  std::span<const int64_t> bounds;
  int64_t bag_size = 1;
  std::optional<int64_t> padding;  // An id that bags leave out.
};

// The caller's memory for one feature, with a row for each bag.
template <typename Byte>
struct FeatureMatrix {
  size_t feature = 0;
  int64_t rows = 0;
  int64_t row_bytes = 0;
  kernels::Columns<Byte> columns;
};

struct RowGradient {
  std::vector<int64_t> ids;
  std::vector<std::byte> values;
};

class FeatureLookup {
 public:
  // Copies what it needs of the features, and checks their bags.
  static absl::StatusOr<FeatureLookup> Of(std::span<const Feature> features);

  // Says that the feature's ids are a list of this batch. Each needs that before the rest.
  void Bind(size_t index, const Feature& feature, std::shared_ptr<RowBatch> batch, size_t list);

  // Once, when the batches have their rows.
  absl::Status Read(std::span<const FeatureMatrix<std::byte>> outputs);

  // For pooled features of one table, in the order in which their terms are to be added. With
  // `merges` it has each id once, and else a row for each id that counts.
  absl::StatusOr<RowGradient> GradientOf(std::span<const FeatureMatrix<const std::byte>> gradients,
                                         bool merges) const;

 private:
  struct Entry {
    std::optional<kernels::Pooling> pooling;
    std::vector<int64_t> bounds;
    int64_t bag_size = 1;
    std::shared_ptr<RowBatch> batch;
    std::span<const uint32_t> all_slots;
    std::vector<uint32_t> slots_without_padding;  // Empty if no id is padding.

    std::span<const uint32_t> slots() const;
    kernels::Bags bags() const;
  };

  template <typename Byte>
  absl::Status CheckFits(const FeatureMatrix<Byte>& matrix) const;

  std::vector<Entry> entries_;
  bool has_been_read_ = false;
};

}  // namespace blockmap::client
