// A value of a JSON file, with typed getters that name its faults.
#pragma once

#include <cstdint>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace blockmap {

// Whole numbers are read through doubles, which are exact well past this.
inline constexpr int64_t kMaxWhole = int64_t{1} << 50;

// A getter gives nothing for a value that is absent or null. For one of the wrong kind it also
// notes a fault, so that a reader goes on and the user sees them all.
class ConfigValue {
 public:
  // Allows comments. Refuses a key that is given twice, which JSON would let replace the first.
  static absl::StatusOr<ConfigValue> Parse(absl::string_view text);

  bool is_given() const;
  bool is_object() const;
  bool is_list() const;
  bool is_text(absl::string_view text) const;  // In any case.
  bool is_number() const;

  // Notes a fault for each member that is none of `keys`.
  void AllowOnly(const std::vector<absl::string_view>& keys) const;
  ConfigValue operator[](absl::string_view key) const;
  std::vector<std::pair<std::string, ConfigValue>> Members() const;
  std::vector<ConfigValue> Items() const;

  std::optional<bool> Switch() const;
  std::optional<int64_t> Whole(int64_t least, int64_t most) const;
  std::optional<double> Number() const;
  std::optional<double> Number(double least, double most) const;
  std::optional<std::string> Text() const;  // Not empty.
  std::optional<std::string> OneOf(const std::vector<absl::string_view>& choices) const;
  // A text, a number or a switch, as a word of a command line.
  std::optional<std::string> Word() const;
  std::vector<std::string> Words() const;

  // Puts this value's place in the file before `message`.
  void Fault(absl::string_view message) const;
  // "is 'x'; give <wanted>", unless the value is absent.
  std::nullopt_t Expected(absl::string_view wanted) const;
  // All that were noted in the whole file.
  absl::Status Faults() const;

 private:
  struct File;
  ConfigValue(std::shared_ptr<File> file, const nlohmann::ordered_json* json, std::string place)
      : file_(std::move(file)), json_(json), place_(std::move(place)) {}

  std::shared_ptr<File> file_;
  const nlohmann::ordered_json* json_;
  std::string place_;  // "metric_cfg.name"
};

}  // namespace blockmap
