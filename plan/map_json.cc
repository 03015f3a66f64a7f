// Writes the text entry by entry: a document tree of a large map would take gigabytes.
#include "plan/map_json.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <span>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/text.h"
#include "plan/figures.h"
#include "plan/plan.h"

namespace blockmap {
namespace {

// Appends a list to the top-level object, with an entry a line.
class ListWriter {
 public:
  ListWriter(std::string& json, const char* key) : json_(json) {
    absl::StrAppend(&json_, ",\n \"", key, "\": [");
  }
  ListWriter(const ListWriter&) = delete;
  ListWriter& operator=(const ListWriter&) = delete;
  ~ListWriter() { json_ += empty_ ? "]" : "\n ]"; }

  // The text to which the next entry is to be appended.
  std::string& Next() {
    json_ += empty_ ? "\n  " : ",\n  ";
    empty_ = false;
    return json_;
  }

 private:
  std::string& json_;
  bool empty_ = true;
};

void AppendOptionalText(std::string& json, const char* key, const std::string& value) {
  if (!value.empty()) absl::StrAppend(&json, ", \"", key, "\": ", JsonString(value));
}

void AppendTexts(std::string& json, const char* key, std::span<const std::string> texts) {
  ListWriter list(json, key);
  for (const std::string& text : texts) list.Next() += JsonString(text);
}

void AppendHashing(std::string& json, const Hashing& rules) {
  absl::StrAppend(&json, R"(, "hashed": true, "admit_after": )", rules.admit_after,
                  R"(, "admit_probability": )", nlohmann::json(rules.admit_probability).dump(),
                  R"(, "evict_after": )", rules.evict_after, R"(, "max_bytes": )", rules.max_bytes,
                  R"(, "evicts_when_full": )", rules.evicts_when_full ? "true" : "false",
                  R"(, "key_bytes": )", rules.key_bytes);
}

void AppendVariable(std::string& json, const Variable& variable) {
  absl::StrAppend(&json, R"({"name": )", JsonString(variable.name), R"(, "shape": )",
                  ShapeText(variable.shape), R"(, "dtype": )", JsonString(variable.dtype));
  AppendOptionalText(json, "gradient", variable.gradient);
  if (variable.push_rows) json += R"(, "push_rows": true)";
  if (variable.pull_rows) json += R"(, "pull_rows": true)";
  if (variable.hashing) AppendHashing(json, *variable.hashing);
  if (variable.own_rate) json += R"(, "own_rate": )" + nlohmann::json(*variable.own_rate).dump();
  AppendOptionalText(json, "transit_dtype", variable.transit_dtype);
  AppendOptionalText(json, "whole_reason", variable.whole_reason);
  AppendOptionalText(json, "pulled_whole_reason", variable.pulled_whole_reason);
  AppendOptionalText(json, "trainer_update_reason", variable.trainer_update_reason);
  const int64_t element_bytes = variable.element_bytes();
  const auto append_block = [&](std::string* out, const Block& block) {
    const Rows rows = RowsOf(variable, block);
    absl::StrAppend(out, R"({"name": )", JsonString(block.name), R"(, "offset": )",
                    block.offset_elements, R"(, "size": )", block.size_elements, R"(, "pserver": )",
                    block.pserver, R"(, "replicas": [)", absl::StrJoin(block.replicas, ", "),
                    R"(], "id": )", block.id, R"(, "first_row": )", rows.first, R"(, "rows": )",
                    rows.count, R"(, "bytes": )", block.size_elements * element_bytes);
    if (block.traffic_bytes > 0)
      absl::StrAppend(out, R"(, "traffic_bytes": )", block.traffic_bytes);
    *out += '}';
  };
  absl::StrAppend(&json, R"(, "blocks": [)", absl::StrJoin(variable.blocks, ", ", append_block),
                  "]}");
}

void AppendVariables(std::string& json, const char* key, const BlockMap& map, bool frozen) {
  ListWriter list(json, key);
  for (const Variable& variable : map.variables) {
    if (variable.frozen() == frozen) AppendVariable(list.Next(), variable);
  }
}

void AppendPersistables(std::string& json, const BlockMap& map) {
  ListWriter list(json, "persistables");
  for (const Persistable& each : map.persistables) {
    absl::StrAppend(&list.Next(), R"({"name": )", JsonString(each.name), R"(, "class": ")",
                    Name(each.kind), R"(", "shape": )", ShapeText(each.shape));
    AppendOptionalText(json, "dtype", each.dtype);
    AppendOptionalText(json, "parameter", each.parameter);
    if (each.pserver != -1) absl::StrAppend(&json, R"(, "pserver": )", each.pserver);
    if (!each.replicas.empty()) {
      absl::StrAppend(&json, R"(, "replicas": [)", absl::StrJoin(each.replicas, ", "), "]");
    }
    if (each.initializers != 0) absl::StrAppend(&json, R"(, "initializers": )", each.initializers);
    if (each.updates != 0) absl::StrAppend(&json, R"(, "updates": )", each.updates);
    json += '}';
  }
}

void AppendBalance(std::string& json, const BlockMap& map) {
  const Balance balance = BalanceOf(map);
  absl::StrAppendFormat(&json,
                        ",\n \"imbalance\": %.6f, \"imbalance_lower_bound\": %.6f, "
                        "\"lower_bound_elements\": %d,\n \"idle_pservers\": [%s]",
                        balance.imbalance, balance.lower_bound, map.lower_bound_elements,
                        absl::StrJoin(balance.idle, ", "));
  if (balance.has_traffic) {
    absl::StrAppendFormat(
        &json,
        ",\n \"traffic_imbalance\": %.6f, \"traffic_imbalance_lower_bound\": %.6f, "
        "\"lower_bound_traffic_bytes\": %d",
        balance.traffic_imbalance, balance.traffic_lower_bound, map.lower_bound_traffic_bytes);
  }
  ListWriter list(json, "loads");
  for (size_t j = 0; j < balance.pservers.size(); ++j) {
    const Load& load = balance.pservers[j];
    absl::StrAppend(&list.Next(), R"({"pserver": )", j, R"(, "blocks": )", load.blocks,
                    R"(, "elements": )", load.elements, R"(, "bytes": )", load.bytes);
    if (map.replicas > 1) {
      absl::StrAppend(&json, R"(, "replica_blocks": )", load.replica_blocks,
                      R"(, "replica_elements": )", load.replica_elements);
    }
    if (j < map.pserver_memory_bytes.size()) {
      absl::StrAppend(&json, R"(, "memory_bytes": )", map.pserver_memory_bytes[j]);
    }
    if (balance.has_traffic) absl::StrAppend(&json, R"(, "traffic_bytes": )", load.traffic_bytes);
    json += '}';
  }
}

void AppendPrograms(std::string& json, const BlockMap& map) {
  ListWriter list(json, "programs");
  for (const ProgramFile& file : map.programs) {
    absl::StrAppend(&list.Next(), R"({"name": )", JsonString(file.name), R"(, "checksum": )",
                    JsonString(file.checksum), "}");
  }
}

}  // namespace

std::string JsonString(absl::string_view text) {
  // Nearly every name is like this, and the library sets up a serializer for each call.
  const auto is_plain = [](char c) { return absl::ascii_isprint(c) && c != '"' && c != '\\'; };
  if (std::ranges::all_of(text, is_plain)) return absl::StrCat("\"", text, "\"");
  return nlohmann::json(std::string(text))
      .dump(-1, ' ', /*ensure_ascii=*/false, nlohmann::json::error_handler_t::replace);
}

std::string BlockMapJson(const BlockMap& map) {
  std::string json = absl::StrFormat(
      R"({"format": "blockmap", "format_version": %d,
 "fingerprint": %s, "model_fingerprint": %s,
 "target": "%s", "mode": "%s", "policy": "%s", "trainers": %d, "replicas": %d,
 "loss": %s, "loss_reduction": "%s")",
      kMapFormatVersion, JsonString(map.fingerprint), JsonString(map.model_fingerprint),
      Name(map.target), Name(map.mode), Name(map.policy), map.trainers, map.replicas,
      JsonString(map.loss), Name(map.loss_reduction));
  AppendTexts(json, "learning_rates", map.learning_rates);
  AppendTexts(json, "pservers", map.pservers);
  AppendBalance(json, map);
  AppendTexts(json, "warnings", map.warnings);
  AppendVariables(json, "variables", map, /*frozen=*/false);
  AppendVariables(json, "frozen_tables", map, /*frozen=*/true);
  AppendPersistables(json, map);
  AppendPrograms(json, map);
  if (!map.source_checksum.empty()) {
    absl::StrAppend(&json, ",\n \"source_checksum\": ", JsonString(map.source_checksum));
  }
  json += "\n}\n";
  return json;
}

}  // namespace blockmap
