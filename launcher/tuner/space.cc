#include "launcher/tuner/space.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/text.h"

namespace blockmap::tuner {

Space::Space(std::vector<Dimension> dimensions)
    : dimensions_(std::move(dimensions)), strides_(dimensions_.size()) {
  for (int d = dimension_count() - 1; d >= 0; --d) {
    strides_[d] = size_;
    size_ *= static_cast<int>(dimensions_[d].values.size());
  }
}

int Space::Choice(Setting setting, int dimension) const {
  return setting / strides_[dimension] % static_cast<int>(dimensions_[dimension].values.size());
}

Setting Space::With(Setting setting, int dimension, int choice) const {
  return setting + (choice - Choice(setting, dimension)) * strides_[dimension];
}

Values Space::ValuesOf(Setting setting) const {
  Values values;
  for (int d = 0; d < dimension_count(); ++d) {
    values[dimensions_[d].key] = dimensions_[d].values[Choice(setting, d)];
  }
  return values;
}

std::optional<Setting> Space::Find(const Values& values) const {
  if (values.size() != dimensions_.size()) return std::nullopt;
  Setting setting = 0;
  for (int d = 0; d < dimension_count(); ++d) {
    const Dimension& dimension = dimensions_[d];
    if (!values.contains(dimension.key)) return std::nullopt;
    const auto found = std::ranges::find(dimension.values, values.at(dimension.key));
    if (found == dimension.values.end()) return std::nullopt;
    setting = With(setting, d, static_cast<int>(found - dimension.values.begin()));
  }
  return setting;
}

std::string Space::Text(Setting setting) const {
  std::string text;
  for (int d = 0; d < dimension_count(); ++d) {
    const Dimension& dimension = dimensions_[d];
    if (dimension.values.size() == 1 && size_ > 1) continue;
    absl::StrAppend(&text, text.empty() ? "" : " ", dimension.key, "=",
                    QuoteIfOdd(dimension.values[Choice(setting, d)]));
  }
  return text;
}

}  // namespace blockmap::tuner
