#include "tests/support/random_models.h"

#include "absl/strings/str_cat.h"

namespace blockmap::test {

ModelSpec RandomModel(Dice& dice) {
  const std::vector<std::string> optimizers = {"sgd",  "momentum",      "adam",   "adam",
                                               "lamb", "lars_momentum", "mystery"};
  ModelSpec spec{.clip = static_cast<Clip>(dice.Below(3)), .scheduled = dice.OneIn(2)};
  for (int64_t left = dice.Size(4); left > 0; --left) {
    ParameterSpec& parameter = spec.parameters.emplace_back();
    parameter.name = absl::StrCat(dice.OneIn(8) ? "p1.block" : "p", left);
    parameter.optimizer = optimizers[dice.Below(std::ssize(optimizers))];
    parameter.is_table = dice.OneIn(4);
    parameter.decays = dice.OneIn(3);
    parameter.shape.resize(parameter.is_table ? 2 : dice.Below(4));
    for (int64_t& size : parameter.shape) {
      size = dice.Size(&size == parameter.shape.data() ? 20 : 8);
    }
  }
  return spec;
}

TranspileOptions RandomOptions(Dice& dice) {
  return {.pservers = absl::StrCat(dice.Size(5)),
          .trainers = static_cast<int>(dice.Size(4)),
          .mode = dice.OneIn(2) ? Mode::kSync : Mode::kAsync,
          .policy = dice.OneIn(3) ? Policy::kRoundRobin : Policy::kBalanced,
          .min_block_elements = dice.Size(14)};
}

}  // namespace blockmap::test
