// A hashed block's rows of the table, or of one tensor of its optimizer's state.
#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "plan/key_initializer.h"
#include "runtime/memory/growing_array.h"

namespace blockmap::update {

class KeyColumn {
 public:
  // `initializer` is the op that fills this tensor in the startup program.
  static absl::StatusOr<KeyColumn> Create(std::string name, int64_t width, bool is_double,
                                          const Op& initializer, uint64_t seed);

  const std::string& name() const { return name_; }
  int64_t width() const { return width_; }
  int64_t row_bytes() const { return width_ * (is_double_ ? 8 : 4); }
  std::byte* Row(int64_t row) const { return rows_.data() + row * row_bytes(); }
  absl::Status Reserve(int64_t rows) { return rows_.Reserve(rows * row_bytes()); }

  const KeyInitializer& initializer() const { return initializer_; }
  void WriteInitialValues(int64_t key, std::byte* out) const {
    initializer_.Write(key, width_, is_double_, out);
  }
  // A rough estimate of the nanoseconds that WriteInitialValues takes.
  int64_t initialization_cost() const { return width_ * (initializer_.is_random() ? 8 : 1); }

 private:
  std::string name_;
  int64_t width_ = 0;
  bool is_double_ = false;
  KeyInitializer initializer_;
  GrowingArray rows_;
};

}  // namespace blockmap::update
