#include "transpiler/report/diff.h"

#include <algorithm>
#include <limits>
#include <map>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/abridge.h"
#include "base/text.h"
#include "plan/figures.h"
#include "plan/map_layout.h"
#include "plan/plan.h"
#include "transpiler/report/owner_changes.h"

namespace blockmap {
namespace {

struct Move {
  int64_t offset_elements = 0;
  int64_t size_elements = 0;
  int from = 0;
  int to = 0;
};

int64_t End(const Block* block) { return block->offset_elements + block->size_elements; }

// Stops at the largest number, since a map may list any amount of state.
void AddBytes(int64_t& total, int64_t elements, int64_t element_bytes) {
  int64_t bytes = 0;
  if (__builtin_mul_overflow(elements, element_bytes, &bytes) ||
      __builtin_add_overflow(total, bytes, &total)) {
    total = std::numeric_limits<int64_t>::max();
  }
}

bool IsTiled(const Variable& variable) {
  int64_t end = 0;
  for (const Block* block : BlocksByOffset(variable)) {
    if (block->offset_elements != end) return false;
    end = End(block);
  }
  return end == variable.elements();
}

// A range moves to each owner that did not hold it, from the one that was its first.
std::vector<Move> Moves(const std::vector<OwnerChange>& changes) {
  std::vector<Move> moves;
  for (const OwnerChange& change : changes) {
    for (const int owner : change.NewOwners()) {
      moves.push_back(
          {change.offset_elements, change.size_elements, change.before->pserver, owner});
    }
  }
  return moves;
}

// By parameter, the bytes of state that go with one element. State that only one map has is made
// afresh or dropped, and does not move.
absl::flat_hash_map<absl::string_view, int64_t> StateBytes(const BlockMap& before,
                                                           const BlockMap& after) {
  absl::flat_hash_set<absl::string_view> kept;
  for (const Persistable& each : after.persistables) {
    if (each.kind == PersistableClass::kState) kept.insert(each.name);
  }
  absl::flat_hash_map<absl::string_view, int64_t> bytes;
  for (const Persistable& each : before.persistables) {
    if (each.kind != PersistableClass::kState || !kept.contains(each.name)) continue;
    bytes[each.parameter] +=
        DataTypeBytes(DataTypeNamed(each.dtype).value_or(proto::VarType::FP32));
  }
  return bytes;
}

// Which of the things that a fingerprint covers have changed.
std::string WhyFingerprintsDiffer(const BlockMap& before, const BlockMap& after) {
  const auto rules_of = [](const BlockMap& map) {
    std::map<std::string, std::tuple<std::optional<Hashing>, std::optional<double>, std::string>>
        rules;
    for (const Variable& each : map.variables) {
      if (!each.hashing && !each.own_rate && each.transit_dtype.empty()) continue;
      rules[each.name] = {each.hashing, each.own_rate, each.transit_dtype};
    }
    return rules;
  };
  const auto are_alike = [](const Variable& a, const Variable& b) {
    const auto place = [](const Block& block) {
      return std::tuple(End(&block), block.pserver, block.replicas);
    };
    return a.name == b.name && std::ranges::equal(a.blocks, b.blocks, {}, place, place);
  };
  std::vector<absl::string_view> causes;
  if (before.model_fingerprint != after.model_fingerprint) causes.emplace_back("model");
  if (before.target != after.target) causes.emplace_back("target");
  if (before.mode != after.mode) causes.emplace_back("mode");
  if (before.loss_reduction != after.loss_reduction) causes.emplace_back("loss");
  if (rules_of(before) != rules_of(after)) causes.emplace_back("table rules");
  if (before.pservers.size() != after.pservers.size() || before.replicas != after.replicas ||
      !std::ranges::equal(before.variables, after.variables, are_alike)) {
    causes.emplace_back("layout");
  }
  return causes.empty() ? "an edit of the map" : absl::StrJoin(causes, ", ");
}

std::string Settings(const BlockMap& before, const BlockMap& after) {
  Columns lines("ll");
  const auto compare = [&](const absl::AlphaNum& what, const absl::AlphaNum& was,
                           const absl::AlphaNum& is) {
    if (was.Piece() == is.Piece()) return;
    lines.Add({what.Piece(), absl::StrCat(OneLine(was.Piece()), " -> ", OneLine(is.Piece()))});
  };
  const auto imbalance = [](const BlockMap& map) {
    return absl::StrFormat("%.4f", BalanceOf(map).imbalance);
  };
  compare("fingerprint", before.fingerprint, after.fingerprint);
  if (before.fingerprint != after.fingerprint) {
    lines.Add({"because of", WhyFingerprintsDiffer(before, after)});
  }
  compare("model", before.model_fingerprint, after.model_fingerprint);
  compare("target", Name(before.target), Name(after.target));
  compare("mode", Name(before.mode), Name(after.mode));
  compare("policy", Name(before.policy), Name(after.policy));
  compare("loss reduction", Name(before.loss_reduction), Name(after.loss_reduction));
  compare("trainers", before.trainers, after.trainers);
  compare("pservers", before.pservers.size(), after.pservers.size());
  compare("replicas", before.replicas, after.replicas);
  compare("imbalance", imbalance(before), imbalance(after));
  for (size_t j = 0; j < std::min(before.pservers.size(), after.pservers.size()); ++j) {
    compare(absl::StrCat("pserver ", j), before.pservers[j], after.pservers[j]);
  }
  return lines.Text();
}

std::string TypeText(const Variable& variable) {
  return absl::StrCat(QuoteIfOdd(variable.dtype), " ", ShapeText(variable.shape));
}

std::string ExactBytes(int64_t bytes) {
  return bytes < 1024 ? BytesText(bytes) : absl::StrCat(BytesText(bytes), " (", bytes, " B)");
}

class Differ {
 public:
  Differ(const BlockMap& before, const BlockMap& after)
      : before_(before),
        after_(after),
        state_bytes_(StateBytes(before, after)),
        sent_(std::max(before.pservers.size(), after.pservers.size())),
        received_(sent_.size()) {
    moves_.Add({"rows", "offset", "size", "from", "to", "bytes", "with state", "variable"});
    owners_.Add({"rows", "offset", "size", "before", "after", "variable"});
  }

  std::string Text() {
    absl::flat_hash_map<absl::string_view, const Variable*> unmatched;
    for (const Variable& each : after_.variables) unmatched.emplace(each.name, &each);
    for (const Variable& variable : before_.variables) {
      if (const auto match = unmatched.extract(variable.name)) {
        Compare(variable, *match.mapped());
      } else {
        Note("removed", variable, TypeText(variable));
      }
    }
    for (const Variable& variable : after_.variables) {
      if (unmatched.contains(variable.name)) Note("added", variable, TypeText(variable));
    }
    std::string text;
    const auto section = [&](const char* title, const std::string& body) {
      if (!body.empty()) absl::StrAppend(&text, title, "\n", body, "\n");
    };
    section("Settings", Settings(before_, after_));
    section("Variables", variables_.Text());
    if (has_owner_changes_) section("Owners", owners_.Text());
    if (ranges_ == 0) return text + "Nothing moves.\n";
    section("Moves", moves_.Text());
    section("Traffic, with state", Traffic());
    return absl::StrCat(text, Counted(ranges_, "range"), " of ",
                        Counted(moved_variables_, "variable"), ranges_ == 1 ? " moves" : " move",
                        ": ", ExactBytes(bytes_), " of parameters, ", ExactBytes(bytes_with_state_),
                        " with their state.\n");
  }

 private:
  void Note(const char* change, const Variable& variable, const std::string& detail) {
    variables_.Add({change, absl::StrCat(QuoteIfOdd(variable.name), ": ", detail)});
  }

  void Compare(const Variable& was, const Variable& is) {
    if (was.shape != is.shape || was.dtype != is.dtype) {
      return Note("reshaped", was, absl::StrCat(TypeText(was), " -> ", TypeText(is)));
    }
    if (!IsTiled(was) || !IsTiled(is)) {
      Note("broken", was, "its blocks leave a gap or overlap; run `blockmap verify`");
    }
    if (was.frozen() != is.frozen()) {
      Note("changed", was, is.frozen() ? "updated -> frozen" : "frozen -> updated");
    }
    const std::vector<OwnerChange> changes = OwnerChanges(was, is);
    if (!changes.empty()) {
      if (before_.replicas > 1 || after_.replicas > 1) AddOwnerChanges(was, changes);
      AddMoves(was, Moves(changes));
    } else if (!std::ranges::equal(BlocksByOffset(was), BlocksByOffset(is), {}, End, End)) {
      Note("recut", was,
           absl::StrCat(was.blocks.size(), " -> ", Counted(std::ssize(is.blocks), "block"),
                        ", with the same owners"));
    }
  }

  // With replicas, owners can change although nothing moves.
  void AddOwnerChanges(const Variable& variable, const std::vector<OwnerChange>& changes) {
    has_owner_changes_ = true;
    for (const OwnerChange& change : changes) {
      owners_.Add({RowsText(RowsOf(variable, change.offset_elements, change.size_elements)),
                   change.offset_elements, change.size_elements, OwnersText(*change.before),
                   OwnersText(*change.after), QuoteIfOdd(Abridged(variable.name))});
    }
  }

  void AddMoves(const Variable& variable, const std::vector<Move>& moves) {
    if (moves.empty()) return;
    const int64_t own = variable.element_bytes();
    const int64_t with_state = own + state_bytes_[variable.name];
    ++moved_variables_;
    for (const Move& move : moves) {
      ++ranges_;
      int64_t bytes = 0;
      int64_t all_bytes = 0;
      for (int64_t* total : {&bytes, &bytes_}) AddBytes(*total, move.size_elements, own);
      for (int64_t* total :
           {&all_bytes, &bytes_with_state_, &sent_[move.from], &received_[move.to]}) {
        AddBytes(*total, move.size_elements, with_state);
      }
      moves_.Add({RowsText(RowsOf(variable, move.offset_elements, move.size_elements)),
                  move.offset_elements, move.size_elements, move.from, move.to, BytesText(bytes),
                  BytesText(all_bytes), QuoteIfOdd(Abridged(variable.name))});
    }
  }

  std::string Traffic() const {
    Columns table("rrr");
    table.Add({"pserver", "gives", "gets"});
    for (size_t j = 0; j < sent_.size(); ++j) {
      if (sent_[j] > 0 || received_[j] > 0) {
        table.Add({j, BytesText(sent_[j]), BytesText(received_[j])});
      }
    }
    return table.Text();
  }

  const BlockMap& before_;
  const BlockMap& after_;
  absl::flat_hash_map<absl::string_view, int64_t> state_bytes_;
  std::vector<int64_t> sent_;
  std::vector<int64_t> received_;
  Columns variables_{"ll"};
  Columns moves_{"rrrrrrrl"};
  Columns owners_{"rrrrrl"};
  bool has_owner_changes_ = false;
  int64_t ranges_ = 0;
  int64_t moved_variables_ = 0;
  int64_t bytes_ = 0;
  int64_t bytes_with_state_ = 0;
};

}  // namespace

std::string DiffText(const BlockMap& before, const BlockMap& after) {
  return Differ(before, after).Text();
}

}  // namespace blockmap
