#include "runtime/trainer/position.h"

#include <nlohmann/json.hpp>

#include "base/status.h"
#include "base/text.h"

namespace blockmap {

using Json = nlohmann::json;

std::string PositionNotes(const Position& position) {
  return Json{{"batches", position.batches},
              {"steps", position.steps},
              {"trainers", position.trainers},
              {"order", position.order}}
      .dump();
}

absl::StatusOr<Position> ReadPosition(const std::string& notes, const std::string& order) {
  if (notes.empty()) return Position{.order = order};
  constexpr const char* kRemedy =
      "; use --continue-from to keep its values and start the data anew";
  Json json = Json::parse(notes, nullptr, /*allow_exceptions=*/false);
  const auto is_count = [&](const char* key) {
    return json[key].is_number_unsigned() && json[key].get<int64_t>() >= 0;
  };
  if (!json.is_object() || !is_count("batches") || !is_count("steps") || !is_count("trainers") ||
      !json["order"].is_string()) {
    return BadInput("the checkpoint is from another kind of trainer", kRemedy);
  }
  Position position = {json["batches"], json["steps"], json["trainers"], json["order"]};
  if (position.order == order) return position;
  return BadInput("the checkpoint was trained with ", Quote(position.order), ", and this job has ",
                  Quote(order), ". Give the same", kRemedy);
}

}  // namespace blockmap
