#include "runtime/checkpoint/manifest.h"

#include <algorithm>
#include <charconv>
#include <limits>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "base/hash.h"
#include "base/json_reader.h"
#include "base/status.h"
#include "base/text.h"
#include "plan/keys.h"
#include "plan/plan.h"
#include "runtime/checkpoint/key_shard.h"

namespace blockmap::checkpoint {
namespace {

using Json = nlohmann::json;

constexpr const char* kFormat = "blockmap-checkpoint";
constexpr size_t kHashDigits = 16;
constexpr int64_t kMaxCount = int64_t{1} << 58;
constexpr size_t kMaxDifferences = 8;

// A field at its default is left out, so that a manifest of version 1 keeps its checksum.
template <typename T>
void SetUnlessDefault(Json& json, const char* key, const T& value) {
  if (value != T()) json[key] = value;
}

Json ToJson(const Piece& piece) {
  Json json = {{"file", piece.file},
               {"position", piece.position},
               {"offset", piece.offset_elements},
               {"size", piece.size_elements}};
  SetUnlessDefault(json, "before", piece.before);
  SetUnlessDefault(json, "after", piece.after);
  return json;
}

// What tensors and hashed tables have in common.
template <typename Saved>
Json EntryOf(const Saved& saved) {
  Json json = {{"dtype", DataTypeName(saved.dtype)}, {"pieces", Json::array()}};
  for (const Piece& piece : saved.pieces) json["pieces"].push_back(ToJson(piece));
  for (const Change& change : saved.changes) {
    Json& entry = json["changes"].emplace_back(ToJson(change.piece));
    entry["parent"] = change.parent;
    SetUnlessDefault(entry, "merged", change.is_merged);
    SetUnlessDefault(entry, "steps", change.steps);
    SetUnlessDefault(entry, "rows", change.rows);
    SetUnlessDefault(entry, "ids_position", change.ids_position);
  }
  SetUnlessDefault(json, "transit_dtype", saved.transit_dtype);
  return json;
}

// Keys come out sorted and nothing is spaced, so that equal manifests give equal text.
Json ToJson(const Manifest& manifest) {
  Json json = {{"format", kFormat},
               {"format_version", manifest.version},
               {"model_fingerprint", manifest.model_fingerprint},
               {"step", manifest.step},
               {"frozen_file", manifest.frozen_file},
               {"trainers", Json::array()},
               {"files", Json::array()},
               {"tensors", Json::object()}};
  SetUnlessDefault(json, "rewrites", manifest.rewrites);
  for (const SavedTrainer& trainer : manifest.trainers) {
    json["trainers"].push_back(
        {{"steps", trainer.steps}, {"file", trainer.file}, {"position", trainer.position}});
  }
  for (const SavedFile& file : manifest.files) {
    std::string checksums;
    for (const uint64_t checksum : file.checksums) checksums += HashText(checksum);
    json["files"].push_back({{"name", file.name}, {"bytes", file.bytes}, {"checksums", checksums}});
  }
  for (const auto& [name, tensor] : manifest.tensors) {
    Json& entry = json["tensors"][name] = EntryOf(tensor);
    entry["class"] = Name(tensor.kind);
    entry["shape"] = tensor.shape;
    SetUnlessDefault(entry, "is_table", tensor.is_table);
  }
  for (const auto& [name, table] : manifest.tables) {
    Json& entry = json["tables"][name] = EntryOf(table);
    if (table.unseen_keys) entry["unseen_keys"] = table.unseen_keys->ToJson();
    if (table.seed) entry["seed"] = *table.seed;
    for (const SavedColumn& column : table.columns) {
      entry["columns"].push_back({{"name", column.name}, {"width", column.width}});
    }
  }
  return json;
}

void Require(bool holds, const char* field) {
  if (!holds) throw std::invalid_argument(absl::StrCat("a wrong ", field));
}

int64_t Count(const Json& number, const char* field, int64_t least = 0, int64_t most = kMaxCount) {
  Require(number.is_number_integer(), field);
  const auto count = number.get<int64_t>();
  Require(count >= least && count <= most, field);
  return count;
}

const Json::array_t& ArrayAt(const Json& json, const char* key) {
  return json.at(key).get_ref<const Json::array_t&>();
}

int FileIndex(const Json& number, const Manifest& manifest, int least) {
  return static_cast<int>(Count(number, "file", least, std::ssize(manifest.files) - 1));
}

SavedFile ReadFileEntry(const Json& json) {
  SavedFile file = {json.at("name"), Count(json.at("bytes"), "file size")};
  // A manifest must not lead outside its folder.
  const auto is_plain = [](char c) { return absl::ascii_isalnum(c) || c == '_' || c == '.'; };
  Require(!file.name.empty() && file.name[0] != '.' && std::ranges::all_of(file.name, is_plain),
          "file name");
  const auto& digits = json.at("checksums").get_ref<const std::string&>();
  const auto chunks = static_cast<size_t>((file.bytes + kChunkBytes - 1) / kChunkBytes);
  Require(digits.size() == chunks * kHashDigits, "count of checksums");
  for (size_t chunk = 0; chunk < chunks; ++chunk) {
    const char* start = &digits[chunk * kHashDigits];
    const char* end = start + kHashDigits;
    Require(std::from_chars(start, end, file.checksums.emplace_back(), 16).ptr == end, "checksum");
  }
  return file;
}

int64_t CountOrZero(const Json& json, const char* field, int64_t most) {
  return json.contains(field) ? Count(json.at(field), field, 0, most) : 0;
}

// `unit` is the fewest bytes that each element or shard of its range takes in the file.
Piece ReadPiece(const Json& json, const Manifest& manifest, int64_t unit) {
  const int file = FileIndex(json.at("file"), manifest, 0);
  const int64_t bytes = manifest.files[file].bytes;
  const int64_t position = Count(json.at("position"), "position", 0, bytes);
  return {file,
          position,
          Count(json.at("offset"), "offset"),
          Count(json.at("size"), "size", 0, unit == 0 ? kMaxCount : (bytes - position) / unit),
          CountOrZero(json, "before", Hashing::kShards),
          CountOrZero(json, "after", Hashing::kShards)};
}

// `row_bytes` is that of a bounded table, and 0 for a hashed one.
template <typename Saved>
void ReadRanges(const Json& json, const Manifest& manifest, int64_t unit, int64_t row_bytes,
                Saved& saved) {
  for (const Json& each : ArrayAt(json, "pieces")) {
    saved.pieces.push_back(ReadPiece(each, manifest, unit));
  }
  saved.transit_dtype = json.value("transit_dtype", "");
  if (!json.contains("changes")) return;
  for (const Json& each : ArrayAt(json, "changes")) {
    Change change = {ReadPiece(each, manifest, row_bytes == 0 ? unit : 0), each.at("parent"),
                     each.value("merged", false),
                     CountOrZero(each, "steps", std::numeric_limits<uint32_t>::max())};
    const int64_t bytes = manifest.files[change.piece.file].bytes;
    change.ids_position = CountOrZero(each, "ids_position", bytes);
    const int64_t ids = (bytes - change.ids_position) / int64_t{sizeof(int64_t)};
    change.rows = CountOrZero(
        each, "rows",
        row_bytes == 0 ? 0 : std::min(ids, (bytes - change.piece.position) / row_bytes));
    saved.changes.push_back(std::move(change));
  }
}

SavedTensor ReadTensorEntry(const Json& json, const Manifest& manifest) {
  SavedTensor tensor;
  while (json.at("class") != Name(tensor.kind)) {
    Require(tensor.kind != PersistableClass::kTrainer, "class");
    tensor.kind = static_cast<PersistableClass>(static_cast<int>(tensor.kind) + 1);
  }
  tensor.dtype = DataTypeNamed(json.at("dtype").get<std::string>()).value_or(proto::VarType::RAW);
  for (const Json& size : ArrayAt(json, "shape")) tensor.shape.push_back(Count(size, "shape"));
  const int64_t unit = DataTypeBytes(tensor.dtype);
  Require(unit > 0 && ElementCount(tensor.shape).has_value(), "type or shape");
  ReadRanges(json, manifest, unit, tensor.row_elements() * unit, tensor);
  tensor.is_table = json.value("is_table", false);
  Require(tensor.changes.empty() || tensor.bytes() > 0, "change");
  return tensor;
}

SavedTable ReadTableEntry(const std::string& name, const Json& json, const Manifest& manifest) {
  constexpr size_t kMaxColumns = 64;
  SavedTable table = {
      DataTypeNamed(json.at("dtype").get<std::string>()).value_or(proto::VarType::RAW)};
  for (const Json& column : ArrayAt(json, "columns")) {
    table.columns.push_back(
        {column.at("name"), Count(column.at("width"), "width", 1, kMaxKeyWidth)});
  }
  Require(table.row_bytes() > 0 && table.columns.size() <= kMaxColumns &&
              table.columns.front().name == name,
          "table");
  ReadRanges(json, manifest, sizeof(KeyCounts), 0, table);
  if (json.contains("unseen_keys")) {
    table.unseen_keys = KeyInitializer::FromJson(json.at("unseen_keys"));
  }
  if (json.contains("seed")) {
    Require(json.at("seed").is_number_unsigned(), "seed");
    table.seed = json.at("seed").get<uint64_t>();
  }
  return table;
}

Manifest FromJson(const Json& json) {
  Manifest manifest = {.model_fingerprint = json.at("model_fingerprint"),
                       .step = Count(json.at("step"), "step"),
                       .rewrites = CountOrZero(json, "rewrites", kMaxCount),
                       .version = json.at("format_version"),
                       .stated_checksum = json.at("checksum")};
  for (const Json& file : ArrayAt(json, "files")) manifest.files.push_back(ReadFileEntry(file));
  manifest.frozen_file = FileIndex(json.at("frozen_file"), manifest, kNoFile);
  for (const Json& trainer : ArrayAt(json, "trainers")) {
    manifest.trainers.push_back({Count(trainer.at("steps"), "step"),
                                 FileIndex(trainer.at("file"), manifest, kNoFile),
                                 Count(trainer.at("position"), "position")});
  }
  for (const auto& [name, tensor] : json.at("tensors").get_ref<const Json::object_t&>()) {
    manifest.tensors[name] = ReadTensorEntry(tensor, manifest);
  }
  if (!json.contains("tables")) return manifest;
  for (const auto& [name, table] : json.at("tables").get_ref<const Json::object_t&>()) {
    manifest.tables[name] = ReadTableEntry(name, table, manifest);
  }
  return manifest;
}

absl::Status CheckTiles(const std::string& name, const std::vector<Piece>& pieces,
                        std::optional<int64_t> size) {
  int64_t end = 0;
  const auto follows = [&](const Piece& piece) {
    return std::exchange(end, piece.offset_elements + piece.size_elements) == piece.offset_elements;
  };
  if (std::ranges::all_of(pieces, follows) && end == size) return absl::OkStatus();
  return absl::DataLossError(absl::StrCat("its pieces of ", Quote(name), " do not add up"));
}

std::string TypeText(const std::string& dtype, const Shape& shape) {
  return absl::StrCat(dtype, " ", ShapeText(shape));
}

template <typename Saved>
void AddRanges(const std::map<std::string, Saved>& part, std::span<const int> files,
               std::map<std::string, Saved>& whole) {
  for (const auto& [name, given] : part) {
    Saved& saved = whole[name];
    std::vector<Piece> pieces = std::move(saved.pieces);
    std::vector<Change> changes = std::move(saved.changes);
    for (const Piece& piece : given.pieces) pieces.emplace_back(piece).file = files[piece.file];
    for (const Change& change : given.changes) {
      changes.emplace_back(change).piece.file = files[change.piece.file];
    }
    saved = given;
    saved.pieces = std::move(pieces);
    saved.changes = std::move(changes);
  }
}

}  // namespace

std::vector<const Change*> ChangesAt(std::span<const Change> changes, int64_t offset) {
  std::vector<const Change*> found;
  for (const Change& each : changes) {
    if (each.piece.offset_elements <= offset && offset < each.piece.end()) found.push_back(&each);
  }
  return found;
}

std::vector<const Change*> ChangesSince(const std::string& parent, std::span<const Change> changes,
                                        int64_t offset) {
  std::vector<const Change*> found = ChangesAt(changes, offset);
  found.erase(found.begin(), std::ranges::find(found, parent, &Change::parent));
  return found;
}

void AddPart(const Manifest& part, Manifest& whole) {
  std::vector<int> files;
  for (const SavedFile& file : part.files) {
    const auto same = std::ranges::find(whole.files, file.name, &SavedFile::name);
    files.push_back(static_cast<int>(same - whole.files.begin()));
    if (same == whole.files.end()) whole.files.push_back(file);
  }
  AddRanges(part.tensors, files, whole.tensors);
  AddRanges(part.tables, files, whole.tables);
}

int64_t SavedTable::row_bytes() const {
  int64_t elements = 0;
  for (const SavedColumn& column : columns) elements += column.width;
  return elements * DataTypeBytes(dtype);
}

uint64_t Manifest::Checksum() const { return StableHash(ToJson(*this).dump()); }

std::string ManifestJson(const Manifest& manifest) {
  Json json = ToJson(manifest);
  json["checksum"] = HashText(StableHash(json.dump()));
  return json.dump(1) + "\n";
}

absl::StatusOr<Manifest> ParseManifest(absl::string_view text) {
  const JsonDocument document = ReadJson(text);
  const Json json = document.fault ? Json() : Json(document.root);
  if (!json.is_object()) return absl::DataLossError("its manifest is cut short or is not JSON");
  try {
    Require(json.at("format") == kFormat, "format");
    if (const int64_t version = Count(json.at("format_version"), "version", 1);
        version > kFormatVersion) {
      return BadInput("it has format version ", version, " and this blockmap reads up to ",
                      kFormatVersion, "; use a later release");
    }
    return FromJson(json);
  } catch (const Json::exception&) {
    return absl::DataLossError("its manifest lacks a field, or has one of the wrong type");
  } catch (const std::invalid_argument& fault) {
    return absl::DataLossError(absl::StrCat("its manifest has ", fault.what()));
  }
}

absl::Status CheckTiling(const Manifest& manifest) {
  for (const auto& [name, tensor] : manifest.tensors) {
    RETURN_IF_ERROR(CheckTiles(name, tensor.pieces, ElementCount(tensor.shape)));
  }
  for (const auto& [name, table] : manifest.tables) {
    RETURN_IF_ERROR(CheckTiles(name, table.pieces, Hashing::kShards));
  }
  return absl::OkStatus();
}

absl::Status CheckSameModel(const Manifest& manifest, const BlockMap& map) {
  if (manifest.model_fingerprint == map.model_fingerprint) return absl::OkStatus();
  std::vector<std::string> differences;
  std::map<std::string, SavedTensor> left = manifest.tensors;
  for (const auto& [name, table] : manifest.tables) {
    for (const SavedColumn& column : table.columns) {
      left[column.name] = {.dtype = table.dtype,
                           .shape = {Hashing::kShards, table.columns[0].width}};
    }
  }
  for (const Persistable& each : map.persistables) {
    if (each.dtype.empty()) continue;
    const auto saved = left.extract(each.name);
    const std::string wanted = TypeText(each.dtype, each.shape);
    if (saved.empty()) {
      differences.push_back(absl::StrCat("only the program has ", Quote(each.name)));
    } else if (const SavedTensor& tensor = saved.mapped();
               TypeText(DataTypeName(tensor.dtype), tensor.shape) != wanted) {
      differences.push_back(absl::StrCat(Quote(each.name), " is ",
                                         TypeText(DataTypeName(tensor.dtype), tensor.shape),
                                         " there and ", wanted, " in the program"));
    }
  }
  for (const auto& each : left) {
    differences.push_back(absl::StrCat("only the checkpoint has ", Quote(each.first)));
  }
  if (differences.empty()) {
    differences.emplace_back("the variables are alike, but an op or an attribute differs");
  } else if (const size_t count = differences.size(); count > kMaxDifferences) {
    differences.resize(kMaxDifferences);
    differences.push_back(absl::StrCat("and ", count - kMaxDifferences, " more"));
  }
  return BadInput("it is of another model: ", absl::StrJoin(differences, "; "),
                  ". To carry over what the two have in common, start a job in another folder with "
                  "--continue-from");
}

}  // namespace blockmap::checkpoint
