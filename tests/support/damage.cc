#include "tests/support/damage.h"

#include <array>
#include <limits>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "tests/support/plans.h"

namespace blockmap::test {
namespace {

using proto::VarType;

constexpr absl::string_view kOpTypes =
    "sgd adam lamb lars_momentum momentum adadelta sum scale assign cast clip clip_by_norm sqrt "
    "reduce_sum squared_l2_norm mean elementwise_mul elementwise_div fill_constant assign_value "
    "uniform_random lookup_table lookup_table_grad merge_selected_rows feed fetch mystery";
constexpr absl::string_view kSlots =
    "X Y Out W Ids Param ParamOut Grad MasterParam SkipUpdate Beta1Tensor Beta1Pow Beta1PowOut "
    "ShapeTensor SquaredNorm GradSquaredNorm";
constexpr absl::string_view kSuffixes = ".block0 .block_1 @GRAD @GRAD@RENAME@0 @blockmap.rows \n";
constexpr std::array<int64_t, 12> kNumbers = {
    -1,  0,   1,      2,         5,         16,
    257, 320, 20'000, 1LL << 33, 1LL << 45, std::numeric_limits<int64_t>::max()};

class Damager {
 public:
  Damager(std::mt19937_64& random, ProgramPair& programs)
      : random_(random),
        programs_(programs),
        program_(Below(4) == 0 ? programs.startup : programs.main),
        block_(Below(2) == 0 ? program_.top() : Pick(program_.blocks)) {}

  void Run() {
    if (block_.ops.empty() || block_.vars.empty()) return;
    const std::array edits = {&Damager::EditOpList, &Damager::EditSlot, &Damager::EditSlot,
                              &Damager::EditAttr,   &Damager::EditVar,  &Damager::EditName};
    (this->*Pick(edits))();
  }

 private:
  size_t Below(size_t end) { return random_() % end; }
  template <typename List>
  auto Pick(List& list) -> decltype(list[0]) {
    return list[Below(list.size())];
  }
  template <typename List>
  auto Anywhere(List& list) {
    return list.begin() + Below(list.size());
  }
  std::string Word(absl::string_view words) {
    const std::vector<std::string> list = absl::StrSplit(words, ' ');
    return Pick(list);
  }
  std::string AnyName() {
    return Below(16) == 0 ? Word("@EMPTY@ undeclared ") : Pick(block_.vars).name;
  }

  void EditOpList() {
    const auto chosen = Anywhere(block_.ops);
    Op op = *chosen;
    const size_t edit = Below(5);
    if (edit == 0) {
      chosen->type = Word(kOpTypes);
    } else if (edit == 1) {
      block_.ops.erase(chosen);
    } else {
      if (edit == 2) block_.ops.erase(chosen);
      if (edit == 3) {
        op = {.type = Word(kOpTypes),
              .inputs = {{"X", {AnyName()}}},
              .outputs = {{"Out", {AnyName()}}}};
      }
      block_.ops.insert(block_.ops.begin() + Below(block_.ops.size() + 1), std::move(op));
    }
  }

  void EditSlot() {
    Op& op = Pick(block_.ops);
    std::vector<Slot>& slots = Below(2) == 0 ? op.inputs : op.outputs;
    if (slots.empty() || Below(6) == 0) slots.push_back({Word(kSlots), {AnyName()}});
    std::vector<std::string>& args = Pick(slots).args;
    const size_t edit = args.empty() ? 0 : Below(4);
    if (edit == 0) {
      args.push_back(AnyName());
    } else if (edit == 1) {
      args.erase(Anywhere(args));
    } else {
      Pick(args) = AnyName();
    }
  }

  void EditAttr() {
    Op& op = Pick(block_.ops);
    const std::array attrs = {
        LongAttr(Word("op_role op_role padding_idx diag_num value bias"), Pick(kNumbers)),
        BoolAttr(Word("is_distributed is_sparse always_adapt use_global_beta_pow"), Below(2) == 0),
        LongsAttr("shape", Shape{Pick(kNumbers), Pick(kNumbers)}),
        BlockAttr("sub_block", static_cast<int>(Below(4)))};
    if (!op.attrs.empty() && Below(4) == 0) {
      op.attrs.erase(Anywhere(op.attrs));
    } else {
      op.SetAttr(Pick(attrs));
    }
  }

  void EditVar() {
    const auto chosen = Anywhere(block_.vars);
    Var var = *chosen;
    Shape shape(var.shape().begin(), var.shape().end());
    const std::array dtypes = {VarType::FP16, VarType::FP64, VarType::INT64, VarType::RAW};
    const std::array kinds = {VarType::LOD_TENSOR, VarType::SELECTED_ROWS, VarType::STEP_SCOPES};
    switch (Below(6)) {
      case 0:
        block_.vars.erase(chosen);
        return;
      case 1:
        var = var.WithPersistable(!var.persistable());
        break;
      case 2:
        var = TensorVar(var.name, Below(2) == 0 ? Pick(dtypes) : var.dtype(), shape, Pick(kinds))
                  .WithPersistable(var.persistable());
        break;
      case 3:
        var = var.WithShape(Pick(block_.vars).shape());
        break;
      default:
        shape.resize(Below(2) == 0 ? shape.size() : Below(4), 1);
        if (!shape.empty()) Pick(shape) = Pick(kNumbers);
        var = var.WithShape(shape);
    }
    *chosen = var;
    if (Below(4) == 0) return;
    // Mostly the two programs stay in agreement, or little would get past that check.
    for (Program* program : {&programs_.main, &programs_.startup}) {
      for (Var& same : program->top().vars) {
        if (same.name == var.name) same = var;
      }
    }
  }

  void EditName() {
    const std::string from = Pick(block_.vars).name;
    const std::string to = Below(8) == 0 ? AnyName() : AnyName() + Word(kSuffixes);
    Rename(from, to, programs_);
  }

  std::mt19937_64& random_;
  ProgramPair& programs_;
  Program& program_;
  OpBlock& block_;
};

}  // namespace

void Damage(std::mt19937_64& random, ProgramPair& programs) { Damager(random, programs).Run(); }

std::string DamageJson(std::mt19937_64& random, absl::string_view json) {
  std::array<std::vector<absl::string_view>, 2> tokens;  // Numbers, and strings.
  for (size_t at = 0; at < json.size(); ++at) {
    const bool is_string = json[at] == '"';
    if (!is_string && !absl::ascii_isdigit(json[at])) continue;
    const size_t end = is_string ? json.find('"', at + 1) : json.find_first_of(",]}", at) - 1;
    if (end >= json.size()) break;
    tokens.at(is_string ? 1 : 0).push_back(json.substr(at, end + 1 - at));
    at = end;
  }
  const std::vector<absl::string_view>& kind = tokens.at(random() % 2);
  if (kind.empty()) return std::string(json);
  constexpr std::array<absl::string_view, 8> kOdd = {"0",  "-1", "1e300", "9223372036854775807",
                                                     "[]", "{}", "null",  R"("")"};
  const absl::string_view old = kind[random() % kind.size()];
  const absl::string_view other =
      random() % 4 == 0 ? kOdd.at(random() % kOdd.size()) : kind[random() % kind.size()];
  return std::string(json).replace(old.data() - json.data(), old.size(), other.data(),
                                   other.size());
}

}  // namespace blockmap::test
