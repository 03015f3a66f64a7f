#include "runtime/client/sorted_ids.h"

#include <algorithm>
#include <array>
#include <bit>
#include <limits>
#include <numeric>

#include "base/status.h"
#include "base/text.h"
#include "plan/keys.h"
#include "runtime/memory/arenas.h"

namespace blockmap::client {
namespace {

constexpr int kMaxDigitBits = 11;
constexpr int64_t kSignBit = std::numeric_limits<int64_t>::min();
// Up to so many words of a bitmap cost less than hashing and sorting one id.
constexpr int64_t kBitmapWordsForAnId = 4;

// std::popcount is a call, unless the build may assume a recent CPU.
uint32_t CountBits(uint64_t bits) {
  bits -= bits >> 1 & 0x5555555555555555;
  bits = (bits & 0x3333333333333333) + (bits >> 2 & 0x3333333333333333);
  return ((bits + (bits >> 4)) & 0x0F0F0F0F0F0F0F0F) * 0x0101010101010101 >> 56;
}

}  // namespace

// Open addressing at a load of a half or less. A bucket holds 1 plus the position at which its id
// first came. Whether an id is new cannot be predicted, so nothing branches on it.
void SortedIds::FindDistinct() {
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

// A radix sort of the distinct ids, by the bits from `low_bit` to below `end_bit`, which is several
// times faster than comparing. Ties are settled by comparing.
void SortedIds::SortByHashing(int low_bit, int end_bit) {
  FindDistinct();
  const int bits = end_bit - low_bit;
  const int passes = (bits + kMaxDigitBits - 1) / kMaxDigitBits;
  const int digit_bits = (bits + passes - 1) / passes;
  const int64_t mask = (int64_t{1} << digit_bits) - 1;
  for (int shift = low_bit; shift < end_bit; shift += digit_bits) {
    const auto digit = [&](const Entry& entry) { return (entry.id ^ kSignBit) >> shift & mask; };
    std::array<uint32_t, size_t{1} << kMaxDigitBits> places;
    std::fill_n(places.begin(), mask + 1, 0);
    for (const Entry& entry : distinct()) ++places[digit(entry)];
    std::exclusive_scan(places.begin(), places.begin() + mask + 1, places.begin(), 0U);
    for (const Entry& entry : distinct()) spare_[places[digit(entry)]++] = entry;
    entries_.swap(spare_);
  }
  const std::span<Entry> sorted = std::span(entries_).first(rows_.size());
  // The few ties stand next to each other, so an insertion sort has little to do.
  int64_t moves_left = std::ssize(sorted);
  for (size_t i = 1; low_bit > 0 && i < sorted.size() && moves_left >= 0; ++i) {
    for (size_t j = i; j > 0 && sorted[j].id < sorted[j - 1].id; --j, --moves_left) {
      std::swap(sorted[j], sorted[j - 1]);
    }
  }
  if (moves_left < 0) std::ranges::sort(sorted, {}, &Entry::id);
  for (uint32_t place = 0; place < rows_.size(); ++place) {
    buckets_[sorted[place].first_position] = place;
    rows_[place] = sorted[place].id;
  }
  for (uint32_t& slot : slots_) slot = buckets_[slot];
}

// An id's slot is the number of bits that are set below its own.
void SortedIds::SortByBitmap(int64_t table_rows) {
  const size_t words = (table_rows + 63) / 64;
  bitmap_.assign(words, 0);
  if (buckets_.size() < words) buckets_.resize(words);
  uint64_t* const bitmap = bitmap_.data();
  uint32_t* const before = buckets_.data();
  for (const int64_t id : ids_) bitmap[id >> 6] |= uint64_t{1} << (id & 63);
  uint32_t count = 0;
  for (size_t word = 0; word < words; ++word) {
    before[word] = count;
    count += CountBits(bitmap[word]);
  }
  rows_.resize(count);
  slots_.resize(ids_.size());
  int64_t* const rows = rows_.data();
  uint32_t* slot = slots_.data();
  for (const int64_t id : ids_) {
    *slot = before[id >> 6] + CountBits(bitmap[id >> 6] & ((uint64_t{1} << (id & 63)) - 1));
    rows[*slot++] = id;
  }
}

void SortedIds::KeepOrder() {
  rows_ = ids_;
  slots_.resize(ids_.size());
  std::iota(slots_.begin(), slots_.end(), 0);
}

void SortedIds::DivideAmongBlocks(const Variable& table) {
  const int64_t width = table.row_elements();
  parts_.clear();
  first_rows_.clear();
  const auto row_of = [&](int64_t id) { return is_hashed_ ? ShardOfCode(id) : id; };
  for (auto first = rows_.begin(); first != rows_.end();) {
    const int index = BlockIndexAt(table, row_of(*first) * width);
    const Block& block = table.blocks[index];
    const int64_t end_row = (block.offset_elements + block.size_elements) / width;
    const auto end = std::ranges::lower_bound(first, rows_.end(), end_row, {}, row_of);
    const int64_t first_row = is_hashed_ ? 0 : block.offset_elements / width;
    parts_.push_back({index, first - rows_.begin(), end - first});
    first_rows_.push_back(first_row);
    if (first_row != 0) std::for_each(first, end, [=](int64_t& row) { row -= first_row; });
    first = end;
  }
}

absl::Status SortedIds::SortRows(const Variable& table) {
  const int64_t table_rows = table.elements() / table.row_elements();
  for (const int64_t id : ids_) {
    if (static_cast<uint64_t>(id) < static_cast<uint64_t>(table_rows)) continue;
    return BadInput("id ", id, " is out of range: ", Quote(table.name), " has the rows 0 to ",
                    table_rows - 1);
  }
  if (are_in_order_) {
    KeepOrder();
  } else if (table_rows / 64 <= kBitmapWordsForAnId * std::ssize(ids_)) {
    SortByBitmap(table_rows);
  } else {
    SortByHashing(0, static_cast<int>(std::bit_width(static_cast<uint64_t>(table_rows - 1))));
  }
  return absl::OkStatus();
}

absl::Status SortedIds::SortKeys(const Variable& table) {
  // Codes are well mixed, so a few more leading bits than it takes to count them tell most apart.
  const int bits = static_cast<int>(std::bit_width(ids_.size())) + 4;
  are_in_order_ ? KeepOrder() : SortByHashing(64 - bits, 64);
  if (distinct_count() <= MaxKeys(table)) return absl::OkStatus();
  return BadInput("a step has at most ", MaxKeys(table), " distinct keys of ", Quote(table.name),
                  ", not ", distinct_count());
}

absl::Status SortedIds::Sort(const Variable& table, std::span<const IdList> lists,
                             const SortedIds* earlier) {
  is_hashed_ = table.hashing.has_value();
  list_starts_.assign(1, 0);
  for (const IdList list : lists) list_starts_.push_back(list_starts_.back() + list.size());
  const size_t count = list_starts_.back();
  if (count > kMaxIds) {
    return BadInput("a step has at most ", kMaxIds, " ids of a table, not ", count);
  }
  ids_.clear();
  for (const IdList list : lists) ids_.insert(ids_.end(), list.begin(), list.end());
  if (is_hashed_) std::ranges::transform(ids_, ids_.begin(), CodeOfKey);
  rows_.reserve(count);
  parts_.reserve(table.blocks.size());
  first_rows_.reserve(table.blocks.size());
  are_in_order_ = std::ranges::adjacent_find(ids_, std::greater_equal()) == ids_.end();
  if (earlier != nullptr && ids_ == earlier->ids_) {
    slots_ = earlier->slots_;
    rows_ = earlier->rows_;
    parts_ = earlier->parts_;
    first_rows_ = earlier->first_rows_;
    return absl::OkStatus();
  }
  RETURN_IF_ERROR(is_hashed_ ? SortKeys(table) : SortRows(table));
  DivideAmongBlocks(table);
  return absl::OkStatus();
}

std::span<const uint32_t> SortedIds::SlotsOf(size_t list) const {
  return slots().subspan(list_starts_[list], list_starts_[list + 1] - list_starts_[list]);
}

std::optional<size_t> SortedIds::FindList(IdList ids, std::span<const size_t> taken) const {
  for (size_t list = 0; list + 1 < list_starts_.size(); ++list) {
    const IdList own = IdList(ids_).subspan(list_starts_[list], SlotsOf(list).size());
    if (std::ranges::count(taken, list) > 0) continue;
    if (is_hashed_ ? std::ranges::equal(ids, own, {}, CodeOfKey) : std::ranges::equal(ids, own)) {
      return list;
    }
  }
  return std::nullopt;
}

void SortedIds::WriteDistinct(int64_t* ids) const {
  for (size_t part = 0; part < parts_.size(); ++part) {
    const int64_t first_row = first_rows_[part];
    ids = std::ranges::transform(RowsOf(parts_[part]), ids, [&](int64_t row) {
            return is_hashed_ ? KeyOfCode(row) : first_row + row;
          }).out;
  }
}

IdList SortedIds::RowsOf(const Part& part) const {
  return IdList(rows_).subspan(part.first, part.count);
}

}  // namespace blockmap::client
