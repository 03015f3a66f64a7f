#include "runtime/client/row_batch.h"

#include <algorithm>
#include <array>
#include <bit>
#include <limits>
#include <numeric>

#include "base/status.h"
#include "base/text.h"
#include "plan/keys.h"
#include "runtime/kernels/rows.h"
#include "runtime/memory/arenas.h"

namespace blockmap::client {
namespace {

constexpr int kMaxDigitBits = 11;
constexpr int64_t kSignBit = std::numeric_limits<int64_t>::min();

}  // namespace

// Open addressing at a load of a half or less. A bucket holds 1 plus the position at which its id
// first came. Whether an id is new cannot be predicted, so nothing branches on it.
void RowBatch::FindDistinct() {
  const auto size = static_cast<uint32_t>(ids_.size());
  const int bits = static_cast<int>(std::bit_width(2 * size + 1));
  const size_t mask = (size_t{1} << bits) - 1;
  buckets_.assign(mask + 1, 0);
  slots_.resize(size);
  const int64_t* const ids = ids_.data();
  uint32_t* const buckets = buckets_.data();
  uint32_t* const firsts = slots_.data();
  for (uint32_t position = 0; position < size; ++position) {
    const int64_t id = ids[position];
    size_t bucket = (static_cast<uint64_t>(id ^ id >> 29) * 0x9E3779B97F4A7C15) >> (64 - bits);
    // An empty bucket stands for this position, and so always matches.
    const auto first = [&] { return std::min(buckets[bucket] - 1, position); };
    while (ids[first()] != id) bucket = (bucket + 1) & mask;
    firsts[position] = first();
    buckets[bucket] = firsts[position] + 1;
  }
  for (std::vector<Entry>* entries : {&entries_, &spare_}) {
    if (entries->size() < size) entries->resize(size);
  }
  Entry* next = entries_.data();
  for (uint32_t position = 0; position < size; ++position) {
    *next = {ids[position], position};
    next += static_cast<int>(firsts[position] == position);
  }
  rows_.resize(next - entries_.data());
}

// A radix sort, which is several times faster than comparing.
void RowBatch::SortDistinct(int low_bit, int end_bit) {
  const int bits = end_bit - low_bit;
  const int passes = (bits + kMaxDigitBits - 1) / kMaxDigitBits;
  const int digit_bits = (bits + passes - 1) / passes;
  const int64_t mask = (int64_t{1} << digit_bits) - 1;
  for (int shift = low_bit; shift < end_bit; shift += digit_bits) {
    const auto digit = [&](const Entry& entry) { return (entry.id ^ kSignBit) >> shift & mask; };
    std::array<uint32_t, size_t{1} << kMaxDigitBits> places{};
    for (const Entry& entry : distinct()) ++places[digit(entry)];
    std::exclusive_scan(places.begin(), places.begin() + mask + 1, places.begin(), 0U);
    for (const Entry& entry : distinct()) spare_[places[digit(entry)]++] = entry;
    entries_.swap(spare_);
  }
  const std::span<Entry> sorted = std::span(entries_).first(rows_.size());
  if (low_bit > 0 && !std::ranges::is_sorted(sorted, {}, &Entry::id))
    std::ranges::sort(sorted, {}, &Entry::id);
  for (uint32_t place = 0; place < rows_.size(); ++place)
    buckets_[entries_[place].first_position] = place;
  for (uint32_t& slot : slots_) slot = buckets_[slot];
}

void RowBatch::DivideAmongBlocks(const Variable& table) {
  const int64_t width = table.row_elements();
  const int64_t count = std::ssize(rows_);
  parts_.clear();
  const bool is_hashed = table.hashing.has_value();
  const auto row_at = [&](int64_t i) {
    return is_hashed ? ShardOfCode(entries_[i].id) : entries_[i].id;
  };
  for (int64_t next = 0; next < count;) {
    const int index = BlockIndexAt(table, row_at(next) * width);
    const Block& block = table.blocks[index];
    const int64_t first_row = block.offset_elements / width;
    const int64_t end_row = first_row + block.size_elements / width;
    const int64_t first = next;
    do {
      rows_[next] = entries_[next].id - (is_hashed ? 0 : first_row);
    } while (++next < count && row_at(next) < end_row);
    parts_.push_back({index, first, next - first});
  }
}

absl::Status RowBatch::SortRows(const Variable& table) {
  const int64_t table_rows = table.elements() / table.row_elements();
  for (const Entry& entry : distinct()) {
    if (entry.id >= 0 && entry.id < table_rows) continue;
    return BadInput("id ", entry.id, " is out of range: ", Quote(table.name), " has the rows 0 to ",
                    table_rows - 1);
  }
  SortDistinct(0, static_cast<int>(std::bit_width(static_cast<uint64_t>((table_rows - 1) | 1))));
  return absl::OkStatus();
}

absl::Status RowBatch::SortKeys(const Variable& table) {
  if (distinct_count() > MaxKeys(table)) {
    return BadInput("a step has at most ", MaxKeys(table), " distinct keys of ", Quote(table.name),
                    ", not ", distinct_count());
  }
  for (Entry& entry : std::span(entries_).first(rows_.size())) entry.id = CodeOfKey(entry.id);
  // Codes are well mixed, so their leading bits nearly always tell them apart.
  SortDistinct(64 - 3 * kMaxDigitBits, 64);
  return absl::OkStatus();
}

absl::Status RowBatch::Sort(const Variable& table, std::span<const int64_t> ids, size_t value_bytes,
                            const RowBatch* earlier) {
  is_double_ = table.element_bytes() == sizeof(double);
  row_bytes_ = table.row_elements() * table.element_bytes();
  if (std::ssize(ids) > kMaxIds) {
    return BadInput("a step has at most ", kMaxIds, " ids of a table, not ", ids.size());
  }
  if (value_bytes != ids.size() * row_bytes_) {
    return BadInput("the rows of ", Counted(std::ssize(ids), "id"), " of ", Quote(table.name),
                    " take ", ids.size() * row_bytes_, " bytes, not ", value_bytes);
  }
  rows_.reserve(ids.size());
  parts_.reserve(table.blocks.size());
  if (earlier != nullptr && std::ranges::equal(ids, earlier->ids_)) {
    ids_.clear();
    slots_ = earlier->slots_;
    rows_ = earlier->rows_;
    parts_ = earlier->parts_;
  } else {
    ids_.assign(ids.begin(), ids.end());
    FindDistinct();
    RETURN_IF_ERROR(table.hashing ? SortKeys(table) : SortRows(table));
    DivideAmongBlocks(table);
  }
  return absl::OkStatus();
}

void RowBatch::KeepValuesIn(std::span<std::byte> shared) {
  const size_t bytes = rows_.size() * row_bytes_;
  is_shared_ = bytes <= shared.size();
  // With room to spare, so that a step with a few more rows than any before allocates nothing.
  if (!is_shared_ && own_values_.size() < bytes) own_values_.resize(bytes + bytes / 4);
  values_ = (is_shared_ ? shared : std::span(own_values_)).first(bytes);
}

std::span<const int64_t> RowBatch::RowsOf(const Part& part) const {
  return std::span(rows_).subspan(part.first, part.count);
}

std::span<std::byte> RowBatch::ValuesOf(const Part& part) const {
  return values_.subspan(part.first * row_bytes_, part.count * row_bytes_);
}

void RowBatch::Scatter(std::byte* rows) const {
  kernels::GatherRows<uint32_t>(values_.data(), slots_, row_bytes_, rows);
}

void RowBatch::Merge(const std::byte* rows) const {
  std::ranges::fill(values_, std::byte{0});
  kernels::AddRows(rows, slots_, row_bytes_, is_double_, values_.data());
}

}  // namespace blockmap::client
