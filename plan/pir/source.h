// What a Program that was raised from PIR keeps of that, so that it can be written as PIR again.
#pragma once

#include <string>

#include "absl/container/flat_hash_map.h"
#include "plan/pir/document.h"

namespace blockmap::pir {

struct Source {
  // Each value has the name of its variable, or else "%" and its id. PIR has a new value for each
  // result, but one that is made in place takes the name of the value whose memory it has.
  explicit Source(Document read);

  const std::string& NameOf(ValueId id) const { return names.at(id); }
  const Operation& ProducerOf(ValueId id) const {
    return document.ops[document.values.at(id).producer];
  }
  // Whether the op only says what the name of its operand says already.
  bool IsImplied(const Operation& op) const {
    return !op.target_name.empty() && NameOf(op.operands[0]) == op.target_name;
  }

  Document document;
  absl::flat_hash_map<ValueId, std::string> names;
};

std::string DefaultName(ValueId id);

}  // namespace blockmap::pir
