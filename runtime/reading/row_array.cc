#include "runtime/reading/row_array.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "base/status.h"
#include "base/text.h"
#include "plan/keys.h"
#include "runtime/tensors/mapped_file.h"
#include "runtime/tensors/row_coding.h"

namespace blockmap::reading {
namespace {

using proto::VarType;

// A bucket has from half as many keys to this many, on average.
constexpr int64_t kBucketKeys = 4;

absl::StatusOr<const StoredTensor*> TensorIn(const TensorFile& file, const std::string& name) {
  const auto found = file.tensors().find(name);
  if (found == file.tensors().end()) return absl::DataLossError("it lacks " + Quote(name));
  return &found->second;
}

absl::Status Misfit(const std::string& name) {
  return absl::DataLossError(Quote(name) + " is not what its metadata says");
}

}  // namespace

RowArray::RowArray(int64_t first_row, int64_t rows, int64_t row_bytes)
    : own_(std::make_unique<std::vector<std::byte>>(rows * row_bytes)),
      rows_(own_->data()),
      first_row_(first_row),
      size_(rows),
      row_bytes_(row_bytes) {}

absl::StatusOr<RowArray> RowArray::Map(const TensorFile& file, const std::string& name,
                                       DataType dtype, int64_t width,
                                       const std::string& keys_name) {
  ASSIGN_OR_RETURN(const StoredTensor* const rows, TensorIn(file, name));
  RowArray array;
  array.file_ = file.memory();
  array.rows_ = rows->bytes.data();
  array.size_ = rows->shape.empty() ? 1 : rows->shape.front();
  array.width_ = width;
  array.row_bytes_ = width * DataTypeBytes(rows->dtype);
  if (array.row_bytes_ <= 0 || std::ssize(rows->bytes) / array.row_bytes_ != array.size_)
    return Misfit(name);
  if (rows->dtype != dtype) {
    const DataType stored = array.coding_.emplace(rows->dtype);
    if (dtype != VarType::FP32 ||
        (stored != VarType::FP16 && stored != VarType::BF16 && stored != VarType::UINT8)) {
      return Misfit(name);
    }
  }
  if (array.coding_ == VarType::UINT8) {
    ASSIGN_OR_RETURN(const StoredTensor* const scales, TensorIn(file, name + kScalesSuffix));
    if (scales->bytes.size() != array.size_ * sizeof(RowScale)) return Misfit(name);
    array.scales_ = scales->bytes.data();
  }
  if (keys_name.empty()) return array;
  ASSIGN_OR_RETURN(const StoredTensor* const keys, TensorIn(file, keys_name));
  if (keys->dtype != VarType::INT64 || keys->shape != Shape{array.size_} ||
      reinterpret_cast<uintptr_t>(keys->bytes.data()) % alignof(int64_t) != 0) {
    return Misfit(keys_name);
  }
  RETURN_IF_ERROR(InContext(Quote(keys_name), array.IndexKeys(*keys)));
  return array;
}

absl::Status RowArray::IndexKeys(const StoredTensor& keys) {
  if (size_ > std::numeric_limits<uint32_t>::max()) {
    return BadInput("one process can map up to 2^32 - 1 keys of a table; use `blockmap serve`");
  }
  keys_ = reinterpret_cast<const int64_t*>(keys.bytes.data());
  const int bits = std::max<int>(std::bit_width(static_cast<uint64_t>(size_ / kBucketKeys)), 1);
  bucket_shift_ = 64 - bits;
  bucket_starts_.reserve((size_t{1} << bits) + 1);
  AskForHugePages(std::as_bytes(std::span(bucket_starts_.data(), bucket_starts_.capacity())));
  for (int64_t index = 0, last = 0; index < size_; ++index) {
    const int64_t code = CodeOfKey(keys_[index]);
    if (std::exchange(last, code) >= code && index > 0)
      return absl::DataLossError("it is out of order");
    bucket_starts_.resize(BucketOf(code) + 1, static_cast<uint32_t>(index));
  }
  bucket_starts_.resize((size_t{1} << bits) + 1, static_cast<uint32_t>(size_));
  return absl::OkStatus();
}

void RowArray::AddCodes(int64_t shard, std::vector<int64_t>& codes) const {
  if (keys_ == nullptr) return;
  const auto shard_of = [](int64_t key) { return ShardOfCode(CodeOfKey(key)); };
  const int64_t* const end = keys_ + size_;
  for (const int64_t* key = std::ranges::lower_bound(keys_, end, shard, {}, shard_of);
       key != end && shard_of(*key) == shard; ++key) {
    codes.push_back(CodeOfKey(*key));
  }
}

// The usual bucket is compared without a branch, which would be mispredicted for each key.
int64_t RowArray::FindAmong(int64_t begin, int64_t end, int64_t key, int64_t code) const {
  constexpr int64_t kCompared = 2 * kBucketKeys;
  if (begin == end) return -1;
  if (end - begin > kCompared) {
    const int64_t* const found =
        std::ranges::lower_bound(keys_ + begin, keys_ + end, code, {}, CodeOfKey);
    return found != keys_ + end && *found == key ? found - keys_ : -1;
  }
  int64_t found = 0;
#pragma GCC unroll 8
  for (int64_t i = 0; i < kCompared; ++i) {
    const int64_t index = std::min(begin + i, end - 1);
    found |= (index + 1) & -static_cast<int64_t>(keys_[index] == key);
  }
  return found - 1;
}

// A key takes three loads in turn: its bucket, the keys there, and its row. Each has a loop of its
// own, so that those of a whole batch are under way together.
void RowArray::FindKeys(std::span<const int64_t> keys, const int64_t* codes,
                        int64_t* indexes) const {
  if (keys_ == nullptr) return void(std::fill_n(indexes, keys.size(), -1));
  for (size_t i = 0; i < keys.size(); ++i) __builtin_prefetch(&bucket_starts_[BucketOf(codes[i])]);
  for (size_t i = 0; i < keys.size(); ++i) {
    const uint32_t* const bounds = &bucket_starts_[BucketOf(codes[i])];
    __builtin_prefetch(keys_ + bounds[0]);
    __builtin_prefetch(keys_ + bounds[1]);
  }
  for (size_t i = 0; i < keys.size(); ++i) {
    const uint32_t* const bounds = &bucket_starts_[BucketOf(codes[i])];
    indexes[i] = FindAmong(bounds[0], bounds[1], keys[i], codes[i]);
    __builtin_prefetch(Row(std::max<int64_t>(indexes[i], 0)));
  }
}

void RowArray::Read(int64_t index, std::byte* out) const {
  if (!coding_) return void(std::copy_n(Row(index), row_bytes_, out));
  const std::byte* const scale = scales_ == nullptr ? nullptr : scales_ + index * sizeof(RowScale);
  DecodeRow(Row(index), scale, width_, *coding_, out);
}

}  // namespace blockmap::reading
