#include "runtime/store/key_column.h"

#include "base/status.h"

namespace blockmap::update {

absl::StatusOr<KeyColumn> KeyColumn::Create(std::string name, int64_t width, bool is_double,
                                            const Op& initializer, uint64_t seed) {
  KeyColumn column;
  ASSIGN_OR_RETURN(column.initializer_, KeyInitializer::Of(initializer, name, seed));
  column.name_ = std::move(name);
  column.width_ = width;
  column.is_double_ = is_double;
  return column;
}

}  // namespace blockmap::update
