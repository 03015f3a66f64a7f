#include "runtime/client/row_batch.h"

#include <algorithm>

#include "base/status.h"
#include "base/text.h"
#include "runtime/kernels/rows.h"

namespace blockmap::client {
namespace {

// With room to spare, so that a step with a few more rows than any before allocates nothing.
std::span<std::byte> Room(std::vector<std::byte>& memory, size_t bytes) {
  if (memory.size() < bytes) memory.resize(bytes + bytes / 4);
  return std::span(memory).first(bytes);
}

}  // namespace

absl::Status CheckRowBytes(const Variable& table, size_t ids, size_t bytes) {
  const size_t needed = ids * table.row_elements() * table.element_bytes();
  if (bytes == needed) return absl::OkStatus();
  return BadInput("the rows of ", Counted(static_cast<int64_t>(ids), "id"), " of ",
                  Quote(table.name), " take ", needed, " bytes, not ", bytes);
}

absl::Status RowBatch::Sort(const Variable& table, std::span<const IdList> lists, bool is_exact,
                            const RowBatch* earlier) {
  const int64_t element_bytes = table.element_bytes();
  is_double_ = element_bytes == sizeof(double);
  row_bytes_ = table.row_elements() * element_bytes;
  half_ = is_exact ? std::nullopt : HalfTypeNamed(table.transit_dtype);
  readers = 0;
  return ids_.Sort(table, lists, earlier == nullptr ? nullptr : &earlier->ids_);
}

wire::Precision RowBatch::precision() const {
  return half_ ? wire::Precision::kTransit : wire::Precision::kExact;
}

void RowBatch::KeepValuesIn(std::span<std::byte> shared) {
  const size_t bytes = ids_.distinct_count() * travelling_row_bytes();
  is_shared_ = bytes <= shared.size();
  values_ = is_shared_ ? shared.first(bytes) : Room(own_values_, bytes);
  rows_ = half_ ? Room(own_rows_, 2 * bytes) : values_;
}

std::span<std::byte> RowBatch::ValuesOf(const Part& part) const {
  return values_.subspan(part.first * travelling_row_bytes(), part.count * travelling_row_bytes());
}

void RowBatch::Unpack() {
  if (half_) Widen(*half_, values_, rows_.data());
}

void RowBatch::Scatter(std::span<const uint32_t> slots, std::byte* rows) const {
  kernels::GatherRows<uint32_t>(rows_.data(), slots, row_bytes_, rows);
}

void RowBatch::KeepOwnCopy() {
  if (!is_shared_ || half_) return;
  rows_ = Room(own_values_, values_.size());
  std::ranges::copy(values_, rows_.begin());
  values_ = rows_;
  is_shared_ = false;
}

void RowBatch::Merge(const std::byte* rows) {
  if (ids_.are_in_order()) {
    kernels::AddToZeros(rows, is_double_, rows_);
  } else {
    std::ranges::fill(rows_, std::byte{0});
    kernels::AddRows(rows, ids_.slots(), row_bytes_, is_double_, rows_.data());
  }
  if (half_) Narrow(*half_, rows_, values_.data());
}

}  // namespace blockmap::client
