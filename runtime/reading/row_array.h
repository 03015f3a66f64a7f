// Rows of a table that lie side by side, in a mapped export or in memory of their own.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "runtime/tensors/safetensors.h"

namespace blockmap::reading {

class RowArray {
 public:
  // It has no rows.
  RowArray() = default;
  // The rows from `first_row` on of a bounded variable, which are zeros until they are written.
  RowArray(int64_t first_row, int64_t rows, int64_t row_bytes);
  // The tensor `name` of the file, whose rows are read as `width` numbers of `dtype`. With
  // `keys_name` they belong to those keys, which must be in the order of their codes.
  static absl::StatusOr<RowArray> Map(const TensorFile& file, const std::string& name,
                                      DataType dtype, int64_t width,
                                      const std::string& keys_name = "");

  int64_t first_row() const { return first_row_; }
  int64_t size() const { return size_; }
  // Appends the codes of its keys that lie in a virtual shard.
  void AddCodes(int64_t shard, std::vector<int64_t>& codes) const;

  // Sets each index to that of the key's row, or to -1. The codes are those of the keys.
  void FindKeys(std::span<const int64_t> keys, const int64_t* codes, int64_t* indexes) const;
  const std::byte* Row(int64_t index) const { return rows_ + index * row_bytes_; }
  // Whether a Row has fewer bits than it is read with.
  bool is_coded() const { return coding_.has_value(); }
  void Read(int64_t index, std::byte* out) const;
  // Null if the rows are a file's.
  std::byte* WritableRow(int64_t index) const {
    return own_ == nullptr ? nullptr : own_->data() + index * row_bytes_;
  }

 private:
  absl::Status IndexKeys(const StoredTensor& keys);
  size_t BucketOf(int64_t code) const {
    return (static_cast<uint64_t>(code) ^ uint64_t{1} << 63) >> bucket_shift_;
  }
  int64_t FindAmong(int64_t begin, int64_t end, int64_t key, int64_t code) const;

  std::vector<std::shared_ptr<const void>> file_;  // Keeps it mapped.
  std::unique_ptr<std::vector<std::byte>> own_;
  const std::byte* rows_ = nullptr;
  int64_t first_row_ = 0;
  int64_t size_ = 0;
  int64_t width_ = 0;
  int64_t row_bytes_ = 0;
  std::optional<DataType> coding_;
  const std::byte* scales_ = nullptr;
  const int64_t* keys_ = nullptr;
  // Codes are evenly spread, so their first bits tell within a few places where a key is.
  int bucket_shift_ = 0;
  std::vector<uint32_t> bucket_starts_;
};

}  // namespace blockmap::reading
