#include "runtime/tensors/half.h"

#include <Eigen/Core>

namespace blockmap {
namespace {

template <typename From, typename To>
void Convert(std::span<const std::byte> from, std::byte* to) {
  const auto* const values = reinterpret_cast<const From*>(from.data());
  auto* const results = reinterpret_cast<To*>(to);
  for (size_t i = 0; i < from.size() / sizeof(From); ++i) results[i] = static_cast<To>(values[i]);
}

}  // namespace

std::optional<HalfType> HalfTypeNamed(std::string_view dtype) {
  if (dtype == "bfloat16") return HalfType::kBfloat16;
  return dtype == "float16" ? std::optional(HalfType::kFloat16) : std::nullopt;
}

void Narrow(HalfType type, std::span<const std::byte> floats, std::byte* halves) {
  (type == HalfType::kBfloat16 ? Convert<float, Eigen::bfloat16>
                               : Convert<float, Eigen::half>)(floats, halves);
}

void Widen(HalfType type, std::span<const std::byte> halves, std::byte* floats) {
  (type == HalfType::kBfloat16 ? Convert<Eigen::bfloat16, float>
                               : Convert<Eigen::half, float>)(halves, floats);
}

}  // namespace blockmap
