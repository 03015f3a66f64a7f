#include "runtime/checkpoint/export_notes.h"

#include <nlohmann/json.hpp>

#include "absl/strings/match.h"
#include "base/hash.h"
#include "base/json_reader.h"
#include "base/status.h"
#include "base/text.h"

namespace blockmap::checkpoint {
namespace {

using Json = nlohmann::json;

constexpr const char* kFormat = "blockmap-export";

Json JsonOf(const StepId& step) { return {{"step", step.step}, {"id", step.id}}; }
StepId StepIn(const Json& json) { return {json.at("step"), json.at("id")}; }

ExportNotes NotesIn(const Json& json) {
  ExportNotes notes = {json.at("model_fingerprint"), StepIn(json)};
  if (json.contains("since")) notes.since = StepIn(json.at("since"));
  json.at("checksums").get_to(notes.checksums);
  for (const auto& [name, entry] : json.at("tables").get_ref<const Json::object_t&>()) {
    ExportedTable& table = notes.tables[name] = {
        DataTypeNamed(entry.at("dtype").get<std::string>()).value_or(proto::VarType::RAW),
        {},
        entry.at("hashed"),
        entry.value("transit_dtype", "")};
    for (const Json& size : entry.at("shape")) table.shape.push_back(size);
    if (entry.contains("unseen_keys"))
      table.unseen_keys = KeyInitializer::FromJson(entry.at("unseen_keys"));
  }
  return notes;
}

absl::Status CheckTensors(const TensorFile& file, const ExportNotes& notes) {
  for (const auto& [name, checksum] : notes.checksums) {
    const auto found = file.tensors().find(name);
    if (found == file.tensors().end()) return absl::DataLossError("it lacks " + Quote(name));
    const StoredTensor& tensor = found->second;
    if (TensorChecksum({name, tensor.dtype, tensor.shape}, StableHash(AsText(tensor.bytes))) !=
        checksum) {
      return absl::DataLossError(Quote(name) + " does not match its checksum");
    }
  }
  return absl::OkStatus();
}

}  // namespace

std::string TensorChecksum(const TensorHeading& heading, uint64_t values) {
  return HashText(
      StableHash(absl::StrCat(DataTypeName(heading.dtype), ShapeText(heading.shape)), values));
}

std::string NotesText(const ExportNotes& notes) {
  Json json = JsonOf(notes.step);
  json.update({{"format", kFormat},
               {"format_version", kExportVersion},
               {"model_fingerprint", notes.model_fingerprint},
               {"checksums", notes.checksums},
               {"tables", Json::object()}});
  if (notes.since) json["since"] = JsonOf(*notes.since);
  for (const auto& [name, table] : notes.tables) {
    Json& entry = json["tables"][name] = {
        {"dtype", DataTypeName(table.dtype)}, {"shape", table.shape}, {"hashed", table.is_hashed}};
    if (!table.transit_dtype.empty()) entry["transit_dtype"] = table.transit_dtype;
    if (table.unseen_keys) entry["unseen_keys"] = table.unseen_keys->ToJson();
  }
  json["checksum"] = HashText(StableHash(json.dump()));
  return json.dump();
}

absl::StatusOr<std::optional<ExportNotes>> ReadExportNotes(const TensorFile& file,
                                                           bool checks_values) {
  // Either sign will do, so that one wrong byte cannot make an export pass for a plain file.
  const std::string& text = file.notes();
  if (!absl::StrContains(text, kFormat) && !text.starts_with(R"({"checksum":)"))
    return std::nullopt;
  const absl::Status damage = absl::DataLossError("its metadata does not match its checksum");
  const JsonDocument document = ReadJson(text);
  if (document.fault) return damage;
  try {
    Json json = document.root;
    if (json.at("format_version") > kExportVersion) {
      return BadInput("it has format version ", json.at("format_version").dump(),
                      " and this blockmap reads up to ", kExportVersion, "; use a later release");
    }
    const Json stated = json.at("checksum");
    json.erase("checksum");
    if (stated != HashText(StableHash(json.dump()))) return damage;
    ExportNotes notes = NotesIn(json);
    if (checks_values) RETURN_IF_ERROR(CheckTensors(file, notes));
    return notes;
  } catch (const std::exception&) {
    return damage;
  }
}

}  // namespace blockmap::checkpoint
