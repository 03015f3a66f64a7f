// Remembers which rows of a bounded table's block have changed since its last checkpoint, and
// while the block is being copied to another pserver, when each has changed.
#pragma once

#include <atomic>
#include <bit>
#include <cstdint>
#include <span>
#include <vector>

namespace blockmap::update {

// Rows are counted within the block.
class ChangedRows {
 public:
  // Forgets all changes, and notes later ones.
  void Restart(int64_t rows) { words_.assign((rows + kWordBits - 1) / kWordBits, 0); }
  // False if it was not started, or every row may have changed.
  bool is_complete() const { return !words_.empty(); }

  bool takes_notes() const { return is_complete() || has_stamps(); }
  void NoteAll() {
    words_.clear();
    stamp_of_all_ = clock_;
  }
  void Note(int64_t row) {
    if (is_complete()) words_[row / kWordBits] |= uint64_t{1} << row % kWordBits;
    if (has_stamps()) stamps_[row] = clock_;
  }
  void Note(std::span<const int64_t> rows) {
    for (const int64_t row : rows.first(takes_notes() ? rows.size() : 0)) Note(row);
  }

  // With no rows, it stops.
  void StartStamps(int64_t rows) { stamps_ = std::vector<uint32_t>(rows); }
  bool has_stamps() const { return !stamps_.empty(); }
  // A reader calls it, and later asks what has changed since. Readers may do so at once.
  uint32_t Tick() { return ++std::atomic_ref(clock_); }
  bool HasAllChangedSince(uint32_t tick) const { return !has_stamps() || stamp_of_all_ >= tick; }
  bool HasChangedSince(int64_t row, uint32_t tick) const { return stamps_[row] >= tick; }

  int64_t Count() const {
    int64_t count = 0;
    for (const uint64_t word : words_) count += std::popcount(word);
    return count;
  }
  // In ascending order.
  std::vector<int64_t> List() const {
    std::vector<int64_t> rows;
    for (int64_t i = 0; i < std::ssize(words_); ++i) {
      for (uint64_t word = words_[i]; word != 0; word &= word - 1) {
        rows.push_back(i * kWordBits + std::countr_zero(word));
      }
    }
    return rows;
  }

 private:
  static constexpr int64_t kWordBits = 64;

  std::vector<uint64_t> words_;
  std::vector<uint32_t> stamps_;
  uint32_t stamp_of_all_ = 0;
  uint32_t clock_ = 0;
};

}  // namespace blockmap::update
