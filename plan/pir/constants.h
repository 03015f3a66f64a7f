// PIR passes most numbers, axes and shapes as operands. This finds the values of constant ones.
#pragma once

#include <optional>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "plan/pir/source.h"

namespace blockmap::pir {

class Constants {
 public:
  // `source` must outlive it.
  explicit Constants(const Source& source);

  // Whether the op's one result is a constant, which no later op changes in place.
  bool IsMadeBy(const Operation& op) const;

  // A number, or a list of them. Nothing unless the value is such a constant.
  std::optional<Attr> AsAttribute(const std::string& name, ValueId id) const;

 private:
  const Source& source_;
  absl::flat_hash_map<absl::string_view, const Operation*> last_writers_;
};

}  // namespace blockmap::pir
