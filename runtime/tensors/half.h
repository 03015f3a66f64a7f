// Converts between float32 and the 16-bit types in which rows may travel.
#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string_view>

namespace blockmap {

enum class HalfType { kBfloat16, kFloat16 };

std::optional<HalfType> HalfTypeNamed(std::string_view dtype);

// To the nearest, and from a tie to the even one. What float16 cannot hold becomes infinite.
void Narrow(HalfType type, std::span<const std::byte> floats, std::byte* halves);
void Widen(HalfType type, std::span<const std::byte> halves, std::byte* floats);

}  // namespace blockmap
