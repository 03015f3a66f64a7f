// How each value of a forward pass depends on the samples of a batch.
#pragma once

#include <optional>
#include <vector>

#include "transpiler/analysis/step_split.h"

namespace blockmap {

enum class Extent {
  kNone,       // The same for any batch.
  kPerSample,  // It has a part for each sample.
  kShape,      // The dimensions of such a value.
  kCount,      // A multiple of the number of samples, taken from a shape.
  kSum,        // A sum over the samples. Like a count, it is the sum of all trainers' values.
  kMean,
  kOther,  // Any other figure of the whole batch, such as a maximum or the root of a sum.
};

class SampleFlow {
 public:
  // The references must outlive it.
  SampleFlow(const Program& main, const Dataflow& flow, const StepSplit& split);

  // Of the value that the op reads under that name.
  Extent ExtentOf(absl::string_view name, int reader) const;
  // For more than their shapes.
  bool NeedsParameters(absl::string_view name, int reader) const;
  bool NeedsParameters(int op) const { return is_trained_[op]; }
  // Whether the op reduces its samples to a sum or a mean.
  std::optional<Extent> ReductionOf(int index) const;
  // Whether one sample's part of the op's result depends on other samples.
  bool MixesSamples(int index) const;
  // Whether that is because the op reads a figure of the batch, such as its size or a sum.
  bool SpreadsFigure(int index) const;
  // Whether the value has only the parts that a mask has picked, whose number depends on the data.
  bool IsSelection(absl::string_view name, int reader) const;

 private:
  bool IsTrained(Dataflow::Read read) const;
  Extent OfFeed(int var) const;
  Extent OfRead(Dataflow::Read read) const;
  Extent OfResult(int index, int var) const;
  Extent OfFigure(int index) const;
  Extent OfDimension(int index) const;
  bool MakesSelection(int op) const;
  bool HasUnknownSize(int var) const;
  // If it is per sample, and its shape leaves no doubt.
  std::optional<int64_t> BatchAxisFromEnd(absl::string_view name, int reader) const;
  bool ActsAlongBatch(int op) const;
  bool SlicesBatch(int index) const;

  const std::vector<Op>& ops_;
  const Dataflow& flow_;
  std::vector<bool> is_parameter_;
  std::vector<bool> is_trained_;  // By op.
  std::vector<bool> selects_;     // Likewise.
  bool batch_is_dynamic_ = false;
  std::vector<std::vector<Extent>> extents_;  // By op, in the order of what it writes.
};

// The op's type without the prefix that one of PIR's has.
absl::string_view BareType(const Op& op);

}  // namespace blockmap
