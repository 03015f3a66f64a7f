#include "runtime/store/key_column.h"

#include <cmath>
#include <cstring>

#include "absl/strings/numbers.h"
#include "base/hash.h"
#include "base/status.h"
#include "base/text.h"

namespace blockmap::update {

absl::StatusOr<KeyColumn> KeyColumn::Create(std::string name, int64_t width, bool is_double,
                                            const Op& initializer, uint64_t seed) {
  KeyColumn column;
  if (initializer.type == "fill_constant") {
    if (!absl::SimpleAtod(initializer.GetString("str_value"), &column.constant_)) {
      column.constant_ = initializer.GetFloat("value");
    }
  } else {
    const auto attribute = [&](const char* key, double otherwise) {
      return initializer.GetFloat(key, otherwise);
    };
    ASSIGN_OR_RETURN(column.distribution_, Distribution::Of(initializer.type, attribute));
  }
  const int64_t own_seed = initializer.GetInt("seed");
  column.seed_ = StableHash(name, own_seed != 0 ? own_seed : seed);
  column.name_ = std::move(name);
  column.width_ = width;
  column.is_double_ = is_double;
  return column;
}

template <typename T>
void KeyColumn::Write(int64_t key, std::byte* out) const {
  const auto fill = [&, width = width_](const auto& value_at) {
    for (int64_t i = 0; i < width; ++i) {
      const auto value = static_cast<T>(value_at(i));
      std::memcpy(out + i * sizeof(T), &value, sizeof(T));
    }
  };
  if (!distribution_) return fill([constant = constant_](int64_t) { return constant; });
  const uint64_t row_seed = RandomBits(seed_, key);
  fill([&](int64_t i) { return (*distribution_)(RandomFraction(row_seed, i)); });
}

void KeyColumn::WriteInitialValues(int64_t key, std::byte* out) const {
  is_double_ ? Write<double>(key, out) : Write<float>(key, out);
}

}  // namespace blockmap::update
