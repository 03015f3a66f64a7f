#include "plan/key_initializer.h"

#include <cstring>
#include <nlohmann/json.hpp>
#include <stdexcept>

#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "base/hash.h"
#include "base/status.h"

namespace blockmap {

absl::Status KeyInitializer::Read(Distribution::Attribute attribute) {
  attributes_.clear();
  const auto kept = [&](const char* name, double otherwise) {
    return attributes_[name] = attribute(name, otherwise);
  };
  if (op_type_ == "fill_constant") {
    constant_ = kept("value", 0);
    return absl::OkStatus();
  }
  ASSIGN_OR_RETURN(distribution_, Distribution::Of(op_type_, kept));
  return absl::OkStatus();
}

absl::StatusOr<KeyInitializer> KeyInitializer::Of(const Op& op, const std::string& name,
                                                  uint64_t job_seed) {
  KeyInitializer made;
  made.op_type_ = op.type;
  const int64_t own_seed = op.GetInt("seed");
  made.seed_ = StableHash(name, own_seed != 0 ? own_seed : job_seed);
  RETURN_IF_ERROR(made.Read([&](const char* key, double otherwise) {
    double exact = 0;
    const bool has_text =
        op.type == "fill_constant" && absl::SimpleAtod(op.GetString("str_value"), &exact);
    return has_text ? exact : op.GetFloat(key, otherwise);
  }));
  return made;
}

// Attributes are texts, since JSON has no number for an infinite bound.
nlohmann::json KeyInitializer::ToJson() const {
  nlohmann::json json = {{"op", op_type_}, {"seed", seed_}};
  for (const auto& [name, value] : attributes_) json[name] = absl::StrFormat("%.17g", value);
  return json;
}

KeyInitializer KeyInitializer::FromJson(const nlohmann::json& json) {
  KeyInitializer made;
  made.op_type_ = json.at("op");
  bool is_valid = json.at("seed").is_number_unsigned();
  if (is_valid) made.seed_ = json.at("seed");
  const absl::Status status = made.Read([&](const char* key, double value) {
    is_valid &= absl::SimpleAtod(json.at(key).get<std::string>(), &value);
    return value;
  });
  if (!is_valid || !status.ok()) throw std::invalid_argument("a wrong initializer");
  return made;
}

template <typename T>
void KeyInitializer::WriteAs(int64_t key, int64_t width, std::byte* out) const {
  const auto fill = [&](const auto& value_at) {
    for (int64_t i = 0; i < width; ++i) {
      const auto value = static_cast<T>(value_at(i));
      std::memcpy(out + i * sizeof(T), &value, sizeof(T));
    }
  };
  if (!distribution_) return fill([constant = constant_](int64_t) { return constant; });
  const uint64_t row_seed = RandomBits(seed_, key);
  fill([&](int64_t i) { return (*distribution_)(RandomFraction(row_seed, i)); });
}

void KeyInitializer::Write(int64_t key, int64_t width, bool is_double, std::byte* out) const {
  is_double ? WriteAs<double>(key, width, out) : WriteAs<float>(key, width, out);
}

}  // namespace blockmap
