#include "transpiler/analysis/samples.h"

#include <cmath>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "plan/op_traits.h"
#include "plan/pir/signatures.h"

namespace blockmap {
namespace {

bool IsReducer(const Op& op) {
  return absl::StartsWith(op.type, "reduce_") ||
         IsOneOf(BareType(op), {"logsumexp", "max", "min", "amax", "amin", "prod"});
}

// Empty if it acts on all, or if they are not constants.
std::vector<int64_t> AxesOf(const Op& op) {
  if (op.GetBool("reduce_all")) return {};
  for (const char* name : {"dim", "axis"}) {
    if (op.FindAttr(name) == nullptr) continue;
    const std::vector<int64_t> axes = op.GetInts(name);
    const proto::AttrType type = op.FindAttr(name)->type();
    return type == proto::INT || type == proto::LONG ? std::vector{op.GetInt(name)} : axes;
  }
  return {};
}

}  // namespace

absl::string_view BareType(const Op& op) { return absl::StripPrefix(op.type, pir::kPaddleDialect); }

SampleFlow::SampleFlow(const Program& main, const Dataflow& flow, const StepSplit& split)
    : ops_(main.top().ops),
      flow_(flow),
      is_parameter_(flow.var_count(), false),
      is_trained_(ops_.size(), false),
      selects_(ops_.size(), false),
      extents_(ops_.size()) {
  for (int var = 0; var < flow.var_count(); ++var) {
    batch_is_dynamic_ |= flow.writers(var).empty() && !flow.readers(var).empty() &&
                         !flow.persistable(var) && HasUnknownSize(var);
  }
  for (const StepSplit::Parameter& parameter : split.parameters)
    is_parameter_[parameter.var] = true;
  for (int op = 0; op < flow.op_count(); ++op) {
    if (split.backward[op]) continue;
    is_trained_[op] =
        split.needs_parameters[op] &&
        !IsOneOf(BareType(ops_[op]), {"shape", "shape64", "size", "numel"}) &&
        std::ranges::any_of(flow.reads(op), [&](auto read) { return IsTrained(read); });
    if (!split.needs_samples[op]) continue;
    selects_[op] = MakesSelection(op);
    for (const int var : flow.writes(op)) extents_[op].push_back(OfResult(op, var));
  }
}

bool SampleFlow::MakesSelection(int op) const {
  const absl::string_view type = BareType(ops_[op]);
  if (IsOneOf(type, {"masked_select", "nonzero", "where_index"})) return true;
  // These put what was picked back in its place.
  for (const char* word : {"scatter", "index_put", "index_add", "put_along_axis", "set_value"}) {
    if (absl::StrContains(type, word)) return false;
  }
  return std::ranges::any_of(flow_.reads(op), [&](Dataflow::Read read) {
    return read.writer != Dataflow::kNone && selects_[read.writer] &&
           OfRead(read) == Extent::kPerSample;
  });
}

bool SampleFlow::IsSelection(absl::string_view name, int reader) const {
  const int writer = flow_.WriterOf(name, reader);
  return writer != Dataflow::kNone && selects_[writer];
}

bool SampleFlow::HasUnknownSize(int var) const {
  const Var* declared = flow_.declaration(var);
  return declared != nullptr && declared->is_tensor() && !ElementCount(declared->shape());
}

// Beside a feed of any length, one of a fixed size is a setting or a list of candidates.
Extent SampleFlow::OfFeed(int var) const {
  const Var* feed = flow_.declaration(var);
  if (feed == nullptr || feed->persistable() || flow_.scalar(var)) return Extent::kNone;
  return HasUnknownSize(var) || !batch_is_dynamic_ ? Extent::kPerSample : Extent::kNone;
}

Extent SampleFlow::OfRead(Dataflow::Read read) const {
  if (read.writer == Dataflow::kNone) return OfFeed(read.var);
  if (extents_[read.writer].empty()) return Extent::kNone;
  const std::span<const int> written = flow_.writes(read.writer);
  return extents_[read.writer][std::ranges::find(written, read.var) - written.begin()];
}

Extent SampleFlow::ExtentOf(absl::string_view name, int reader) const {
  const int var = flow_.Find(name);
  return var == Dataflow::kNone ? Extent::kNone : OfRead({var, flow_.WriterOf(name, reader)});
}

bool SampleFlow::IsTrained(Dataflow::Read read) const {
  return is_parameter_[read.var] || (read.writer != Dataflow::kNone && is_trained_[read.writer]);
}

bool SampleFlow::NeedsParameters(absl::string_view name, int reader) const {
  const int var = flow_.Find(name);
  return var != Dataflow::kNone && IsTrained({var, flow_.WriterOf(name, reader)});
}

std::optional<int64_t> SampleFlow::BatchAxisFromEnd(absl::string_view name, int reader) const {
  const Var* var = flow_.Declaration(name);
  if (var == nullptr || !var->is_tensor() || ExtentOf(name, reader) != Extent::kPerSample) {
    return std::nullopt;
  }
  const auto is_unknown = [](int64_t size) { return size < 0; };
  const std::span<const int64_t> shape = var->shape();
  if (std::ranges::count_if(shape, is_unknown) != 1) return std::nullopt;
  return std::ranges::find_if(shape, is_unknown) - shape.end();
}

bool SampleFlow::ActsAlongBatch(int op) const {
  const std::string& x = ops_[op].Input("X");
  const std::optional<int64_t> batch = BatchAxisFromEnd(x, op);
  if (!batch) return false;
  const auto rank = std::ssize(flow_.Declaration(x)->shape());
  std::vector<int64_t> axes = AxesOf(ops_[op]);
  if (const int writer = flow_.WriterOf(ops_[op].Input("Y"), op);
      axes.empty() && writer != Dataflow::kNone && ops_[writer].type == "fill_constant") {
    axes = {std::llround(ops_[writer].GetFloat("value"))};  // PIR has cumsum's as an operand.
  }
  return std::ranges::any_of(axes,
                             [&](int64_t axis) { return axis == *batch || axis == *batch + rank; });
}

std::optional<Extent> SampleFlow::ReductionOf(int index) const {
  const Op& op = ops_[index];
  if (extents_[index].empty() || ExtentOf(op.Input("X"), index) != Extent::kPerSample ||
      std::ranges::count(extents_[index], Extent::kPerSample) == std::ssize(extents_[index])) {
    return std::nullopt;
  }
  const std::string reduction = op.GetString("reduction");
  if (IsOneOf(op.type, {"mean", "reduce_mean"}) || IsOneOf(reduction, {"mean", "batchmean"})) {
    return Extent::kMean;
  }
  if (IsOneOf(BareType(op), {"reduce_sum", "squared_l2_norm", "l1_norm"}) || reduction == "sum") {
    return Extent::kSum;
  }
  return std::nullopt;
}

Extent SampleFlow::OfResult(int index, int var) const {
  const Op& op = ops_[index];
  const Var* result = flow_.declaration(var);
  const bool reads_samples = IsOneOf(op.type, {"feed", "read"}) ||
                             std::ranges::any_of(flow_.reads(index), [&](Dataflow::Read read) {
                               return OfRead(read) == Extent::kPerSample;
                             });
  if (IsOneOf(BareType(op), {"shape", "shape64"})) {
    return reads_samples ? Extent::kShape : Extent::kNone;
  }
  if (HasUnknownSize(var) || result == nullptr || !result->is_tensor()) return Extent::kPerSample;
  if (!reads_samples) return OfFigure(index);
  if (IsOneOf(BareType(op), {"size", "numel"})) return Extent::kCount;
  // A constant of the batch's size fixes the shape of what it is added to, so that says nothing.
  const bool reduces = IsReducer(op) && (HasUnknownSize(flow_.Find(op.Input("X"))) ||
                                         std::ranges::count(AxesOf(op), 0) > 0);
  if (!flow_.scalar(var) && !reduces) return Extent::kPerSample;
  if (IsOneOf(op.type, {"mean", "reduce_mean"})) {
    return IsSelection(op.Input("X"), index) ? Extent::kOther : Extent::kMean;
  }
  return op.type == "reduce_sum" ? Extent::kSum : Extent::kOther;
}

// For a slice of a shape.
Extent SampleFlow::OfDimension(int index) const {
  const Op& op = ops_[index];
  const std::string& shape = op.Input(op.Input("Input").empty() ? "X" : "Input");
  const int shape_op = flow_.WriterOf(shape, index);
  if (shape_op == Dataflow::kNone || flow_.reads(shape_op).empty()) return Extent::kShape;
  const Var* measured = flow_.declaration(flow_.reads(shape_op).front().var);
  std::vector<int64_t> starts = op.GetInts("starts");
  if (const int writer = flow_.WriterOf(op.Input("Y"), index); writer != Dataflow::kNone) {
    starts = ops_[writer].GetInts("value");  // PIR has them as an operand.
  }
  if (!IsOneOf(BareType(ops_[shape_op]), {"shape", "shape64"}) || measured == nullptr ||
      starts.size() != 1 || !flow_.scalar(flow_.writes(index).front())) {
    return Extent::kShape;
  }
  const std::span<const int64_t> sizes = measured->shape();
  const auto unknown = std::ranges::find_if(sizes, [](int64_t size) { return size < 0; });
  const int64_t batch_axis = unknown == sizes.end() ? 0 : unknown - sizes.begin();
  const bool is_batch = starts[0] == batch_axis || starts[0] + std::ssize(sizes) == batch_axis;
  return is_batch ? Extent::kCount : Extent::kNone;
}

// For an op that reads figures of the batch, and no samples.
Extent SampleFlow::OfFigure(int index) const {
  const Op& op = ops_[index];
  std::vector<Extent> read;
  for (const Dataflow::Read each : flow_.reads(index)) {
    if (OfRead(each) != Extent::kNone) read.push_back(OfRead(each));
  }
  if (read.empty()) return Extent::kNone;
  if (read[0] == Extent::kShape && BareType(op) == "slice") return OfDimension(index);
  const bool scales = (op.type == "scale" && op.GetFloat("bias") == 0) ||
                      IsOneOf(op.type, {"elementwise_mul", "assign", "reshape2", "squeeze2"}) ||
                      (op.type == "cast" && read[0] != Extent::kMean);
  if (read.size() == 1 && scales) return read[0];
  return std::ranges::count(read, Extent::kShape) > 0 ? Extent::kShape : Extent::kOther;
}

bool SampleFlow::SlicesBatch(int index) const {
  const Op& op = ops_[index];
  const std::string& x = op.Input(op.pir_op < 0 ? "Input" : "X");
  const std::optional<int64_t> batch = BatchAxisFromEnd(x, index);
  if (!batch) return false;
  // PIR has them as operands. Those that are computed follow the batch, and take all of it.
  const auto constants = [&](const char* attribute, const char* slot) {
    const int writer = flow_.WriterOf(op.Input(slot), index);
    return writer == Dataflow::kNone ? op.GetInts(attribute) : ops_[writer].GetInts("value");
  };
  const std::vector<int64_t> axes = op.GetInts("axes");
  const std::vector<int64_t> starts = constants("starts", "Y");
  const std::vector<int64_t> ends = constants("ends", "In2");
  if (starts.size() != axes.size() || ends.size() != axes.size() ||
      !op.Inputs("EndsTensorList").empty()) {
    return false;
  }
  constexpr int64_t kWholeAxis = 1'000'000'000;
  const auto rank = std::ssize(flow_.Declaration(x)->shape());
  for (size_t i = 0; i < axes.size(); ++i) {
    const bool is_batch = axes[i] == *batch || axes[i] == *batch + rank;
    if (is_batch && (starts[i] != 0 || ends[i] < kWholeAxis)) return true;
  }
  return false;
}

bool SampleFlow::MixesSamples(int index) const {
  const Op& op = ops_[index];
  const absl::string_view type = BareType(op);
  const std::string& x = op.Input("X");
  const std::string& y = op.Input("Y");
  if (IsOneOf(type, {"matmul", "matmul_v2", "mul"})) {
    const Var* right = flow_.Declaration(y);
    if (right != nullptr && right->shape().size() == 2 &&
        ExtentOf(y, index) == Extent::kPerSample && ExtentOf(x, index) == Extent::kPerSample) {
      return true;
    }
  }
  if (IsOneOf(type, {"softmax", "log_softmax", "cumsum", "argsort", "top_k_v2", "topk", "flip",
                     "roll"})) {
    return ActsAlongBatch(index);
  }
  if (type == "slice") return SlicesBatch(index);
  if (absl::StartsWith(type, "elementwise_") && op.GetInt("axis", -1) == -1) {
    const std::optional<int64_t> left = BatchAxisFromEnd(x, index);
    const std::optional<int64_t> right = BatchAxisFromEnd(y, index);
    if (left && right && left != right) return true;
  }
  return SpreadsFigure(index);
}

bool SampleFlow::SpreadsFigure(int index) const {
  // Lengths and sizes are integers, and change no sample's result. Batch norm has its own warning.
  const auto is_real_figure = [&](Dataflow::Read read) {
    const Var* var = flow_.declaration(read.var);
    return OfRead(read) != Extent::kNone && OfRead(read) != Extent::kPerSample && var != nullptr &&
           !var->persistable() && absl::StrContains(DataTypeName(var->dtype()), "float");
  };
  return std::ranges::count(extents_[index], Extent::kPerSample) > 0 &&
         std::ranges::any_of(flow_.reads(index), is_real_figure);
}

}  // namespace blockmap
