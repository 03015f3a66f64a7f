// The values that ops read and write.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/container/node_hash_map.h"
#include "plan/program/program.h"

namespace blockmap {

// A row-major array. It keeps its memory when it shrinks, so a steady step allocates nothing.
class Tensor {
 public:
  Tensor() = default;
  Tensor(const Tensor&) = delete;
  Tensor& operator=(const Tensor&) = delete;
  ~Tensor();

  // The elements are unspecified afterwards, unless type and element count are as before. Borrowed
  // memory stays in use for as long as it is large enough. Throws std::bad_alloc for a shape that
  // no memory holds.
  void Resize(DataType dtype, std::span<const int64_t> shape);
  // Uses the caller's memory, which must hold the whole shape and outlive its use here.
  void Borrow(void* memory, DataType dtype, std::span<const int64_t> shape);
  // Takes the type, shape, elements and row ids of `other`.
  void CopyFrom(const Tensor& other);
  void SetToZero() const;

  bool has_value() const { return has_value_; }
  DataType dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  int rank() const { return static_cast<int>(shape_.size()); }
  int64_t elements() const { return elements_; }
  std::span<std::byte> bytes() const;
  template <typename T>
  T* data() const {
    return reinterpret_cast<T*>(data_);
  }

  // The first element, converted from or to the tensor's own type.
  double scalar() const;
  void set_scalar(double value);

  // For selected rows: which row of the whole variable each row here is. The executor's ops give
  // each id once, and all but merge_selected_rows and sum expect that.
  bool is_sparse = false;
  std::vector<int64_t> row_ids;

 private:
  void Describe(DataType dtype, std::span<const int64_t> shape, int64_t elements);
  void ReleaseMemory();

  bool has_value_ = false;
  DataType dtype_ = proto::VarType::FP32;
  Shape shape_;
  int64_t elements_ = 0;
  std::byte* data_ = nullptr;
  int64_t capacity_bytes_ = 0;
  bool owns_data_ = false;
};

// Tensors by name. Their addresses never change.
using Scope = absl::node_hash_map<std::string, Tensor>;

}  // namespace blockmap
