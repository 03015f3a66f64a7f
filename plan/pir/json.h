// PIR's types and attributes, and a plan's additions, to and from JSON. A reader throws the
// library's exceptions if the JSON has another form.
#pragma once

#include <nlohmann/json.hpp>
#include <optional>

#include "plan/pir/document.h"

namespace blockmap::pir {

using Json = nlohmann::ordered_json;

std::optional<Var> ReadType(const Json& type);
Json WriteType(const Var& tensor);

// In the form of a ProgramDesc's. Nothing for one that does not bear on any result.
std::optional<Attr> ReadAttribute(const Json& attribute);

absl::StatusOr<Additions> ReadAdditions(const Json& additions);
Json WriteAdditions(const Additions& additions);

// Unlike a range-for over the value itself, it throws for what is no list.
inline const Json::array_t& ListAt(const Json& object, const char* key) {
  return object.at(key).get_ref<const Json::array_t&>();
}
inline const std::string& TextAt(const Json& object, const char* key) {
  return object.at(key).get_ref<const std::string&>();
}
// The library would cast a real number, whatever its size.
int64_t IntegerOf(const Json& number);

}  // namespace blockmap::pir
