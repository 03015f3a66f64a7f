#include "runtime/executor/tensor.h"

#include <algorithm>
#include <new>

#include "absl/algorithm/container.h"
#include "runtime/executor/elements.h"
#include "runtime/memory/usage.h"

namespace blockmap {
namespace {

constexpr std::align_val_t kCacheLine{64};

// Dimensions of zero are left out of the limit, so that no product of some dimensions overflows.
int64_t CountOrThrow(std::span<const int64_t> shape) {
  int64_t count = 1;
  bool empty = false;
  for (const int64_t size : shape) {
    empty |= size == 0;
    if (size < 0 || __builtin_mul_overflow(count, std::max<int64_t>(size, 1), &count) ||
        count > kMaxElements) {
      throw std::bad_alloc();
    }
  }
  return empty ? 0 : count;
}

}  // namespace

Tensor::~Tensor() { ReleaseMemory(); }

void Tensor::ReleaseMemory() {
  if (owns_data_) {
    ::operator delete(data_, kCacheLine);
    CountTensorBytes(-capacity_bytes_);
  }
  has_value_ = owns_data_ = false;
  data_ = nullptr;
  elements_ = capacity_bytes_ = 0;
}

void Tensor::Describe(DataType dtype, std::span<const int64_t> shape, int64_t elements) {
  if (!std::ranges::equal(shape, shape_)) shape_.assign(shape.begin(), shape.end());
  dtype_ = dtype;
  elements_ = elements;
  has_value_ = true;
}

void Tensor::Resize(DataType dtype, std::span<const int64_t> shape) {
  if (has_value_ && dtype == dtype_ && std::ranges::equal(shape, shape_)) return;
  const int64_t elements = CountOrThrow(shape);
  const int64_t size = elements * DataTypeBytes(dtype);
  if (size > capacity_bytes_) {
    ReleaseMemory();
    data_ = static_cast<std::byte*>(::operator new(size, kCacheLine));
    capacity_bytes_ = size;
    owns_data_ = true;
    CountTensorBytes(size);
  }
  Describe(dtype, shape, elements);
}

void Tensor::Borrow(void* memory, DataType dtype, std::span<const int64_t> shape) {
  const int64_t elements = CountOrThrow(shape);
  ReleaseMemory();
  data_ = static_cast<std::byte*>(memory);
  capacity_bytes_ = elements * DataTypeBytes(dtype);
  Describe(dtype, shape, elements);
}

void Tensor::CopyFrom(const Tensor& other) {
  if (&other == this) return;
  Resize(other.dtype_, other.shape_);
  absl::c_copy(other.bytes(), data_);
  is_sparse = other.is_sparse;
  row_ids = other.row_ids;
}

void Tensor::SetToZero() const { std::ranges::fill(bytes(), std::byte{0}); }

std::span<std::byte> Tensor::bytes() const {
  return {data_, static_cast<size_t>(elements_ * DataTypeBytes(dtype_))};
}

double Tensor::scalar() const {
  double value = 0;
  if (elements_ > 0) ConvertElements(dtype_, data_, proto::VarType::FP64, &value, 1).IgnoreError();
  return value;
}

void Tensor::set_scalar(double value) {
  if (elements_ > 0) ConvertElements(proto::VarType::FP64, &value, dtype_, data_, 1).IgnoreError();
}

}  // namespace blockmap
