// Converts each entry of the map's lists as soon as it is parsed, so that no tree of the whole
// document is ever held.
#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <iterator>
#include <limits>
#include <span>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "base/json_reader.h"
#include "base/status.h"
#include "base/text.h"
#include "plan/figures.h"
#include "plan/map_json.h"
#include "plan/plan.h"
#include "plan/program/rank.h"

namespace blockmap {
namespace {

using Json = nlohmann::ordered_json;

constexpr int64_t kMaxInt = std::numeric_limits<int>::max();
constexpr int64_t kMaxInt64 = std::numeric_limits<int64_t>::max();
constexpr int64_t kMaxTotalElements = int64_t{1} << 58;  // An element takes at most 16 bytes.
constexpr const char* kMapRemedy = "; transpile again for a fresh map";

// Reads the fields of one object. An absent field leaves its target alone, and only the first
// fault is kept, so callers check once at the end.
class Fields {
 public:
  Fields(const Json& object, std::string path, std::string& fault)
      : object_(object), path_(std::move(path)), fault_(fault) {}

  void Fail(absl::string_view key, absl::string_view what) const {
    if (fault_.empty()) fault_ = absl::StrCat("field ", path_, key, " ", what);
  }
  void Require(std::initializer_list<const char*> keys) const {
    for (const char* key : keys) {
      if (Find(key) == nullptr) Fail(key, "is missing");
    }
  }
  void Text(const char* key, std::string& target) const {
    if (const Json* value = Find(key)) target = AsText(key, *value);
  }
  void Texts(const char* key, std::vector<std::string>& target) const {
    for (const Json& value : List(key)) target.push_back(AsText(Item(key, target.size()), value));
  }
  void Flag(const char* key, bool& target) const {
    const Json* value = Find(key);
    if (value == nullptr) return;
    if (!value->is_boolean()) return Fail(key, "must be true or false");
    target = value->get<bool>();
  }
  template <typename Integer>
  void Number(const char* key, Integer& target, int64_t least, int64_t most) const {
    const Json* value = Find(key);
    if (value != nullptr) target = static_cast<Integer>(AsNumber(key, *value, least, most));
  }
  std::optional<double> Real(const char* key, double most) const {
    const Json* value = Find(key);
    if (value == nullptr) return std::nullopt;
    if (value->is_number() && *value >= 0 && *value <= most) return value->get<double>();
    Fail(key, absl::StrCat("must be a number from 0 to ", most));
    return std::nullopt;
  }
  void Dimensions(const char* key, std::vector<int64_t>& target, int64_t least,
                  int64_t most) const {
    if (List(key).size() > kMaxRank) {
      return Fail(key, absl::StrCat("has more than ", kMaxRank, " dimensions"));
    }
    for (const Json& value : List(key)) {
      target.push_back(AsNumber(Item(key, target.size()), value, least, most));
    }
  }
  // Indexes of pservers, of which none is there twice, so that no pserver's sums can overflow.
  void Pservers(const char* key, std::vector<int>& target) const {
    for (const Json& value : List(key)) {
      target.push_back(static_cast<int>(AsNumber(Item(key, target.size()), value, 0, kMaxInt)));
    }
    std::vector<int> sorted = target;
    std::ranges::sort(sorted);
    if (const auto twice = std::ranges::adjacent_find(sorted); twice != sorted.end()) {
      Fail(key, absl::StrCat("has pserver ", *twice, " twice"));
    }
  }
  template <typename Enum>
  void Choice(const char* key, Enum& target, std::initializer_list<Enum> choices) const {
    const Json* value = Find(key);
    if (value == nullptr) return;
    const std::string text = AsText(key, *value);
    const auto* found =
        std::ranges::find_if(choices, [&](Enum each) { return text == Name(each); });
    if (found != choices.end()) {
      target = *found;
      return;
    }
    const auto append_name = [](std::string* out, Enum each) { *out += Name(each); };
    Fail(key, absl::StrCat("must be one of ", absl::StrJoin(choices, ", ", append_name)));
  }
  // Objects are taken out of their list as they are parsed, so whatever is left there is wrong.
  void ListOfObjects(const char* key) const {
    if (!List(key).empty()) Fail(key, "must be a list of objects");
  }
  bool Has(const char* key) const { return Find(key) != nullptr; }

  static std::string Item(absl::string_view list, size_t index) {
    return absl::StrCat(list, "[", index, "]");
  }

 private:
  const Json* Find(const char* key) const {
    const auto found = object_.find(key);
    return found == object_.end() ? nullptr : &*found;
  }
  const Json::array_t& List(const char* key) const {
    static const Json::array_t kNone;
    const Json* value = Find(key);
    if (value == nullptr) return kNone;
    if (value->is_array()) return value->get_ref<const Json::array_t&>();
    Fail(key, "must be a list");
    return kNone;
  }
  std::string AsText(absl::string_view key, const Json& value) const {
    if (value.is_string()) return value.get<std::string>();
    Fail(key, "must be a string");
    return "";
  }
  int64_t AsNumber(absl::string_view key, const Json& value, int64_t least, int64_t most) const {
    bool fits = value.is_number_integer();
    if (value.is_number_unsigned()) fits = value.get<uint64_t>() <= kMaxInt64;
    // JSON has one kind of number, and some tools write 16 as 16.0. Below 2^53 that is exact.
    if (value.is_number_float()) {
      const auto number = value.get<double>();
      fits = std::abs(number) < 0x1p53 && std::trunc(number) == number;
    }
    if (fits && value.get<int64_t>() >= least && value.get<int64_t>() <= most) {
      return value.get<int64_t>();
    }
    Fail(key, absl::StrCat("must be a whole number from ", least, " to ", most));
    return least;
  }

  const Json& object_;
  std::string path_;
  std::string& fault_;
};

class MapReader {
 public:
  absl::StatusOr<BlockMap> Read(absl::string_view text) {
    const auto take = [this](std::span<const JsonStep> place, const Json& object) {
      return Take(place, object);
    };
    const JsonDocument document = ReadJson(text, {.take = take});
    if (document.fault) return BadInput(document.fault->message, kMapRemedy);
    const Json& top = document.root;
    RETURN_IF_ERROR(CheckFormat(top));
    // A fault of the whole explains those of its entries.
    std::string fault;
    ReadTop(Fields(top, "", fault));
    if (fault.empty()) {
      const size_t updated = map_.variables.size();
      std::ranges::move(frozen_tables_, std::back_inserter(map_.variables));
      NumberBlocksAndCheckOwners(updated, Fields(top, "", entry_fault_));
      fault = entry_fault_;
    }
    if (!fault.empty()) return BadInput(fault, kMapRemedy);
    return std::move(map_);
  }

 private:
  static absl::Status CheckFormat(const Json& top) {
    if (!top.contains("format_version") ||
        (top.contains("format") && top["format"] != "blockmap")) {
      return BadInput(R"(not a block map, which has "format": "blockmap" and a "format_version"; )",
                      "give the block_map.json of a plan");
    }
    const Json& version = top["format_version"];
    if (version.is_number_unsigned() && version.get<uint64_t>() > kMapFormatVersion) {
      return BadInput("format_version ", version.get<uint64_t>(), " is newer than ",
                      kMapFormatVersion, ", which this blockmap reads; upgrade blockmap");
    }
    return absl::OkStatus();
  }

  // Converts `object` if it is a block or an entry of one of the lists, and says whether it was.
  bool Take(std::span<const JsonStep> place, const Json& object) {
    const absl::string_view list = place[0].key;
    const bool of_variables = list == "variables" || list == "frozen_tables";
    const bool is_block = of_variables && place.size() == 4 && place[2].key == "blocks";
    const bool is_entry = place.size() == 2 && (of_variables || list == "persistables" ||
                                                list == "programs" || list == "loads");
    if (!is_block && !is_entry) return false;
    // After a fault only the top is still checked, which counts the loads.
    if (!entry_fault_.empty() && list != "loads") return true;
    std::string path = absl::StrCat(list, "[", place[1].index, "].");
    if (is_block) absl::StrAppend(&path, "blocks[", place[3].index, "].");
    const Fields fields(object, std::move(path), entry_fault_);
    if (is_block) {
      ReadBlock(fields);
    } else if (of_variables) {
      ReadVariable(fields, /*frozen=*/list == "frozen_tables");
    } else if (list == "persistables") {
      ReadPersistable(fields);
    } else if (list == "programs") {
      fields.Require({"name", "checksum"});
      fields.Text("name", map_.programs.emplace_back().name);
      fields.Text("checksum", map_.programs.back().checksum);
    } else if (fields.Has("memory_bytes")) {
      fields.Number("memory_bytes", map_.pserver_memory_bytes.emplace_back(), 0, kMaxInt64);
    }
    return true;
  }

  void ReadBlock(const Fields& fields) {
    Block& block = blocks_.emplace_back();
    fields.Require({"name", "offset", "size", "pserver"});
    fields.Text("name", block.name);
    fields.Number("offset", block.offset_elements, 0, kMaxElements);
    fields.Number("size", block.size_elements, 0, kMaxElements);
    fields.Number("pserver", block.pserver, 0, kMaxInt);
    fields.Pservers("replicas", block.replicas);
    fields.Number("traffic_bytes", block.traffic_bytes, 0, kMaxTrafficBytes);
    total_elements_ = std::min(total_elements_ + block.size_elements, kMaxTotalElements + 1);
    if (total_elements_ > kMaxTotalElements) fields.Fail("size", "takes the total past 2^58");
  }

  static void ReadHashing(const Fields& fields, Hashing& rules) {
    fields.Require({"key_bytes"});
    fields.Number("admit_after", rules.admit_after, 1, kMaxInt);
    rules.admit_probability = fields.Real("admit_probability", 1).value_or(1);
    fields.Number("evict_after", rules.evict_after, 0, kMaxInt);
    fields.Number("max_bytes", rules.max_bytes, 0, kMaxInt64);
    fields.Flag("evicts_when_full", rules.evicts_when_full);
    fields.Number("key_bytes", rules.key_bytes, 1, kMaxInt);
  }

  void ReadVariable(const Fields& fields, bool frozen) {
    Variable& variable = (frozen ? frozen_tables_ : map_.variables).emplace_back();
    fields.Require({"name", "shape", "blocks"});
    fields.Text("name", variable.name);
    fields.Dimensions("shape", variable.shape, 0, kMaxElements);
    if (!ElementCount(variable.shape)) fields.Fail("shape", "has more than 2^50 elements");
    variable.dtype = "float32";
    fields.Text("dtype", variable.dtype);
    if (!frozen) {
      variable.gradient = variable.name + "@GRAD";
      fields.Text("gradient", variable.gradient);
      if (variable.frozen()) fields.Fail("gradient", "must not be empty");
    }
    fields.Flag("push_rows", variable.push_rows);
    fields.Flag("pull_rows", variable.pull_rows);
    bool is_hashed = false;
    fields.Flag("hashed", is_hashed);
    if (is_hashed) ReadHashing(fields, variable.hashing.emplace());
    variable.own_rate = fields.Real("own_rate", std::numeric_limits<float>::max());
    fields.Text("transit_dtype", variable.transit_dtype);
    const std::string& transit = variable.transit_dtype;
    if (!transit.empty() &&
        (variable.dtype != "float32" || (transit != "bfloat16" && transit != "float16"))) {
      fields.Fail("transit_dtype", "must be bfloat16 or float16, and is for a float32 table");
    }
    fields.Text("whole_reason", variable.whole_reason);
    fields.Text("pulled_whole_reason", variable.pulled_whole_reason);
    fields.Text("trainer_update_reason", variable.trainer_update_reason);
    fields.ListOfObjects("blocks");
    variable.blocks = std::exchange(blocks_, {});
  }

  void ReadPersistable(const Fields& fields) {
    using enum PersistableClass;
    Persistable& each = map_.persistables.emplace_back();
    fields.Require({"name", "class"});
    fields.Text("name", each.name);
    fields.Choice("class", each.kind, {kParameter, kState, kReplicated, kFrozen, kTrainer});
    // What a trainer keeps for itself may have dimensions that are unknown.
    fields.Dimensions("shape", each.shape, -kMaxInt64, kMaxInt64);
    fields.Text("dtype", each.dtype);
    fields.Text("parameter", each.parameter);
    fields.Number("pserver", each.pserver, 0, kMaxInt);
    fields.Pservers("replicas", each.replicas);
    fields.Number("initializers", each.initializers, 0, kMaxInt);
    fields.Number("updates", each.updates, 0, kMaxInt);
  }

  void ReadTop(const Fields& fields) {
    int version = 0;
    fields.Number("format_version", version, 1, kMapFormatVersion);
    fields.Require({"fingerprint", "pservers", "variables"});
    fields.Text("fingerprint", map_.fingerprint);
    fields.Text("model_fingerprint", map_.model_fingerprint);
    fields.Choice("target", map_.target, {Target::kNative, Target::kFluid18});
    fields.Choice("mode", map_.mode, {Mode::kSync, Mode::kAsync});
    fields.Choice("policy", map_.policy, {Policy::kBalanced, Policy::kRoundRobin});
    fields.Number("trainers", map_.trainers, 1, kMaxInt);
    fields.Number("replicas", map_.replicas, 1, kMaxInt);
    fields.Text("source_checksum", map_.source_checksum);
    fields.Text("loss", map_.loss);
    fields.Choice("loss_reduction", map_.loss_reduction,
                  {LossReduction::kMean, LossReduction::kSum});
    fields.Texts("learning_rates", map_.learning_rates);
    fields.Texts("pservers", map_.pservers);
    if (map_.pservers.empty()) fields.Fail("pservers", "must not be empty");
    fields.Number("lower_bound_elements", map_.lower_bound_elements, 0, kMaxTotalElements);
    fields.Number("lower_bound_traffic_bytes", map_.lower_bound_traffic_bytes, 0, kMaxTrafficBytes);
    fields.Texts("warnings", map_.warnings);
    for (const char* key : {"variables", "frozen_tables", "persistables", "programs", "loads"}) {
      fields.ListOfObjects(key);
    }
    const size_t stated = map_.pserver_memory_bytes.size();
    if (stated != 0 && stated != map_.pservers.size()) {
      fields.Fail("loads", absl::StrCat("gives the memory of ",
                                        Counted(std::ssize(map_.pserver_memory_bytes), "pserver"),
                                        ", but the map has ", map_.pservers.size()));
    }
  }

  void NumberBlocksAndCheckOwners(size_t updated, const Fields& top) {
    const auto has_known_owners = [&](const auto& held) {
      bool are_known = true;
      ForEachOwner(held, [&](int owner) { are_known &= owner < std::ssize(map_.pservers); });
      return are_known;
    };
    const auto fail = [&](const std::string& path, const auto& held) {
      const bool is_first = held.pserver >= std::ssize(map_.pservers);
      top.Fail(path + (is_first ? ".pserver" : ".replicas"),
               absl::StrCat(is_first ? "is " : "has ",
                            is_first ? held.pserver : std::ranges::max(held.replicas),
                            ", but the map has ", Counted(std::ssize(map_.pservers), "pserver")));
    };
    int64_t id = 0;
    for (size_t v = 0; v < map_.variables.size(); ++v) {
      std::vector<Block>& blocks = map_.variables[v].blocks;
      for (size_t b = 0; b < blocks.size(); ++b) {
        blocks[b].id = id++;
        if (has_known_owners(blocks[b])) continue;
        const std::string entry =
            v < updated ? Fields::Item("variables", v) : Fields::Item("frozen_tables", v - updated);
        return fail(absl::StrCat(entry, ".blocks[", b, "]"), blocks[b]);
      }
    }
    for (size_t p = 0; p < map_.persistables.size(); ++p) {
      const Persistable& each = map_.persistables[p];
      if (!has_known_owners(each)) return fail(Fields::Item("persistables", p), each);
    }
  }

  BlockMap map_;
  std::vector<Variable> frozen_tables_;
  std::vector<Block> blocks_;  // Of the variable that is being parsed.
  int64_t total_elements_ = 0;
  std::string entry_fault_;
};

}  // namespace

absl::StatusOr<BlockMap> ParseBlockMap(absl::string_view text) {
  if (text.empty()) return BadInput("the file is empty", kMapRemedy);
  if (absl::StartsWith(text, "\xFF\xFE") || absl::StartsWith(text, "\xFE\xFF")) {
    return BadInput("the file is UTF-16 text; save it as UTF-8");
  }
  return MapReader().Read(text);
}

}  // namespace blockmap
