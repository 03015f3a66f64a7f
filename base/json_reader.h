// Reads JSON in time that is linear in its length, within limits of nesting and memory. The
// library's own trees have no limits, and take quadratic time with a callback or with ordered keys.
#pragma once

#include <cstdint>
#include <functional>
#include <nlohmann/json.hpp>
#include <optional>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"

namespace blockmap {

// The way from a list or an object to one of its values.
struct JsonStep {
  std::string key;  // Empty in a list.
  int64_t index = 0;
};

struct JsonOptions {
  int max_depth = 32;
  // Of the values that are in the tree at one time, and of the items of any one list or object.
  int64_t max_values = 20'000'000;
  bool allows_comments = false;
  bool allows_more_text = false;  // After the first value.
  // Gets each object but the outermost as it ends, and returns true to keep it out of the tree. A
  // reader that converts its entries here never holds a tree of the whole text.
  std::function<bool(std::span<const JsonStep> place, const nlohmann::ordered_json& object)> take;
};

struct JsonFault {
  enum Kind { kCutShort, kSyntax, kOverflow, kTooDeep, kTooLarge, kRepeatedKey };

  Kind kind = kSyntax;
  std::string message;  // "not valid JSON at line 6"
  std::string details;  // For the first three kinds: the column, and what was expected there.
};

struct JsonDocument {
  std::optional<JsonFault> fault;
  // Finding a key takes as long as its object has members, so walk an object of many names.
  nlohmann::ordered_json root;
  size_t bytes = 0;  // How much of the text was read.
};

// Refuses a key that stands twice in an object of the tree, where JSON leaves open which counts.
JsonDocument ReadJson(absl::string_view text, const JsonOptions& options = {});

// A StartCheck for a file of one or more JSON objects.
absl::Status CheckStartsAsJsonObject(absl::string_view start);

}  // namespace blockmap
