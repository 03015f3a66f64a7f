#include "runtime/client/row_batch.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <numeric>

#include "runtime/kernels/rows.h"
#include "transpiler/base/status.h"
#include "transpiler/base/text.h"

namespace blockmap::client {
namespace {

constexpr int kMostDigitBits = 11;
constexpr int64_t kWordBytes = sizeof(int64_t);

// Leaves room to spare, so that a step with a few more ids than any before allocates nothing.
template <typename T>
void GrowTo(std::vector<T>& items, size_t size) {
  if (items.size() < size) items.resize(size + size / 4);
}

}  // namespace

// A radix sort: it is stable, and several times faster than comparing.
void RowBatch::SortEntries(int64_t largest_id) {
  const int bits = static_cast<int>(std::bit_width(static_cast<uint64_t>(largest_id)));
  const int passes = (bits + kMostDigitBits - 1) / kMostDigitBits;
  const int digit_bits = (bits + passes - 1) / passes;
  const int64_t mask = (int64_t{1} << digit_bits) - 1;
  spare_.resize(entries_.size());
  for (int shift = 0; shift < bits; shift += digit_bits) {
    std::array<int64_t, size_t{1} << kMostDigitBits> places{};
    for (const Entry& entry : entries_) ++places[entry.id >> shift & mask];
    std::exclusive_scan(places.begin(), places.begin() + mask + 1, places.begin(), int64_t{0});
    for (const Entry& entry : entries_) spare_[places[entry.id >> shift & mask]++] = entry;
    entries_.swap(spare_);
  }
}

absl::Status RowBatch::Sort(const Variable& table, std::span<const int64_t> ids,
                            size_t value_bytes) {
  const int64_t row_elements = table.row_elements();
  const int64_t table_rows = table.elements() / row_elements;
  is_double_ = table.element_bytes() == sizeof(double);
  row_bytes_ = row_elements * table.element_bytes();
  if (value_bytes != ids.size() * row_bytes_) {
    return BadInput("the rows of ", Counted(std::ssize(ids), "id"), " of ", Quote(table.name),
                    " take ", ids.size() * row_bytes_, " bytes, not ", value_bytes);
  }
  entries_.resize(ids.size());
  int64_t largest = 0;
  bool ascends = true;
  for (int64_t position = 0; position < std::ssize(ids); ++position) {
    const int64_t id = ids[position];
    if (id < 0 || id >= table_rows) {
      return BadInput("id ", id, " is out of range: ", Quote(table.name), " has the rows 0 to ",
                      table_rows - 1);
    }
    entries_[position] = {id, position};
    ascends &= id >= largest;
    largest = std::max(largest, id);
  }
  if (!ascends) SortEntries(largest);

  GrowTo(rows_, ids.size() + 1);
  GrowTo(starts_, ids.size() + 1);
  int64_t distinct = 0;
  int64_t previous = -1;
  for (int64_t i = 0; i < std::ssize(entries_); ++i) {
    rows_[distinct] = entries_[i].id;
    starts_[distinct] = i;
    distinct += entries_[i].id != std::exchange(previous, entries_[i].id) ? 1 : 0;
  }
  starts_[distinct] = std::ssize(entries_);

  parts_.clear();
  int64_t words = 0;
  for (int64_t next = 0; next < distinct;) {
    const auto block = std::ranges::upper_bound(table.blocks, rows_[next] * row_elements, {},
                                                &Block::offset_elements) -
                       1;
    const int64_t first_row = block->offset_elements / row_elements;
    const int64_t end_row = first_row + block->size_elements / row_elements;
    const int64_t first = next;
    do {
      rows_[next++] -= first_row;
    } while (next < distinct && rows_[next] < end_row);
    parts_.push_back({static_cast<int>(block - table.blocks.begin()), first, next - first, words});
    words += (next - first) * (kWordBytes + row_bytes_) / kWordBytes + 1;
  }
  return absl::OkStatus();
}

std::span<const int64_t> RowBatch::RowsOf(const Part& part) const {
  return std::span(rows_).subspan(part.first, part.count);
}

void RowBatch::Scatter(const Part& part, const std::byte* rows, std::byte* out) const {
  kernels::WithRowBytes(row_bytes_, [&](auto row_bytes) {
    const Entry* entry = &entries_[starts_[part.first]];
    const Entry* const end = entries_.data() + starts_[part.first + part.count];
    for (int64_t previous = entry->id; entry != end; previous = entry++->id) {
      rows += entry->id != previous ? int64_t{row_bytes} : 0;
      std::memcpy(out + entry->position * row_bytes, rows, row_bytes);
    }
  });
}

template <typename T>
void RowBatch::MergeAs(const std::byte* rows) {
  kernels::WithRowBytes(row_bytes_, [&](auto row_bytes) {
    const size_t width = row_bytes / sizeof(T);
    for (const Part& part : parts_) {
      int64_t* const values = std::ranges::copy(RowsOf(part), &payloads_[part.payload_word]).out;
      T* __restrict sum = reinterpret_cast<T*>(values);
      for (int64_t id = part.first; id < part.first + part.count; ++id, sum += width) {
        std::memcpy(sum, rows + entries_[starts_[id]].position * row_bytes, row_bytes);
        for (int64_t i = starts_[id] + 1; i < starts_[id + 1]; ++i) {
          const std::byte* row = rows + entries_[i].position * row_bytes;
          for (size_t column = 0; column < width; ++column) {
            T value;  // The caller's rows need not be aligned.
            std::memcpy(&value, row + column * sizeof(T), sizeof(T));
            sum[column] += value;
          }
        }
      }
    }
  });
}

void RowBatch::Merge(const std::byte* rows) {
  if (parts_.empty()) return;
  const Part& last = parts_.back();
  GrowTo(payloads_, last.payload_word + last.count * (kWordBytes + row_bytes_) / kWordBytes + 1);
  is_double_ ? MergeAs<double>(rows) : MergeAs<float>(rows);
}

std::span<const std::byte> RowBatch::PayloadOf(const Part& part) const {
  return std::as_bytes(std::span(payloads_).subspan(part.payload_word))
      .first(part.count * (kWordBytes + row_bytes_));
}

}  // namespace blockmap::client
