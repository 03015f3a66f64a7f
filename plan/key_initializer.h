// The values of a hashed table's key that has no row yet. Pservers, checkpoints and exports share
// this, so that such a key reads the same wherever the table is.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>

#include "plan/program/program.h"
#include "plan/random.h"

namespace blockmap {

// The values depend only on the seed and the key, so any thread may make them at any time. By
// default they are zeros.
class KeyInitializer {
 public:
  // `op` fills the tensor `name` in the startup program.
  static absl::StatusOr<KeyInitializer> Of(const Op& op, const std::string& name,
                                           uint64_t job_seed);
  // Throws a std::exception for anything that ToJson cannot have written.
  static KeyInitializer FromJson(const nlohmann::json& json);
  nlohmann::json ToJson() const;

  bool is_random() const { return distribution_.has_value(); }
  // `out` need not be aligned.
  void Write(int64_t key, int64_t width, bool is_double, std::byte* out) const;

 private:
  absl::Status Read(Distribution::Attribute attribute);
  template <typename T>
  void WriteAs(int64_t key, int64_t width, std::byte* out) const;

  std::string op_type_ = "fill_constant";
  std::map<std::string, double> attributes_ = {{"value", 0}};
  uint64_t seed_ = 0;
  double constant_ = 0;
  std::optional<Distribution> distribution_;
};

}  // namespace blockmap
