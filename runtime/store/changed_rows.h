// Remembers which rows of a bounded table's block have changed since its last checkpoint.
#pragma once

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

  void NoteAll() { words_.clear(); }
  void Note(int64_t row) {
    if (is_complete()) words_[row / kWordBits] |= uint64_t{1} << row % kWordBits;
  }
  void Note(std::span<const int64_t> rows) {
    for (const int64_t row : rows.first(is_complete() ? rows.size() : 0)) Note(row);
  }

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
};

}  // namespace blockmap::update
