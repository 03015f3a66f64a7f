// What one thread of each GPU kernel does. No thread waits for another, so a CPU can run them in
// any order. Gradients and sums are added in the order of cpu_loops.h, which gives the same bits.
#pragma once

#include <utility>

#include "runtime/kernels/gpu_launch.h"

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array is not for device code.
namespace blockmap::kernels {

BLOCKMAP_INLINE const GpuPart& PartOfTile(const GpuUpdate& update, int64_t tile) {
  const GpuPart* part = update.parts;
  for (int count = update.part_count; count > 1; count -= count / 2) {
    if (part[count / 2].first_tile <= tile) part += count / 2;
  }
  return *part;
}

template <typename T>
class UpdateThread {
 public:
  using Values = T[kGpuThreadElements];

  // `temporaries` is apart from the rest, which can then stay in registers.
  BLOCKMAP_INLINE UpdateThread(const GpuPart& part, int64_t first, Values* temporaries)
      : part_(part), first_(first), left_(part.end - first), temporaries_(temporaries) {
    const bool is_gathered = part.domain == Domain::kTouchedRows;
    const int64_t width = part.row_elements;
    BLOCKMAP_UNROLL
    for (int i = 0; i < kGpuThreadElements; ++i) {
      elements_[i] = position(i);
      if (!is_gathered || !has(i)) continue;
      elements_[i] =
          part.touched_rows[position(i) / width - part.begin / width] * width + position(i) % width;
    }
  }

  BLOCKMAP_INLINE void Run() {
    T* terms = static_cast<T*>(part_.terms);
    for (int index = 0; index < part_.instruction_count; ++index) {
      if (!Execute(part_.instructions[index], terms)) return;
    }
    if (non_finite_ != 0) CheckNonFiniteOperands();
    if (part_.published == nullptr) return;
    Values values;
    Load({Operand::Place::kByElement, const_cast<void*>(part_.values)}, 0, values);
    Store({Operand::Place::kByPosition, part_.published, part_.begin}, 0, values);
  }

 private:
  BLOCKMAP_INLINE int64_t position(int i) const { return first_ + int64_t{i} * kGpuGroupThreads; }
  BLOCKMAP_INLINE bool has(int i) const { return int64_t{i} * kGpuGroupThreads < left_; }

  BLOCKMAP_INLINE T& At(const GpuOperand& operand, int i) const {
    const bool by_element = operand.place == Operand::Place::kByElement;
    return static_cast<T*>(
        operand.memory)[by_element ? elements_[i] : position(i) - operand.origin];
  }

  BLOCKMAP_INLINE void Load(GpuOperand operand, int index, Values& values) const {
    BLOCKMAP_UNROLL
    for (int i = 0; i < kGpuThreadElements; ++i) {
      if (operand.place == Operand::Place::kTemporary) {
        values[i] = temporaries_[index][i];
      } else {
        values[i] = has(i) ? At(operand, i) : T{1};
      }
    }
  }

  BLOCKMAP_INLINE void Store(GpuOperand operand, int index, const Values& values) const {
    BLOCKMAP_UNROLL
    for (int i = 0; i < kGpuThreadElements; ++i) {
      if (operand.place == Operand::Place::kTemporary) {
        temporaries_[index][i] = values[i];
      } else if (has(i)) {
        At(operand, i) = values[i];
      }
    }
  }

  BLOCKMAP_INLINE void CheckNonFiniteOperands() const {
    for (int index = 0; index < part_.operand_count; ++index) {
      if ((non_finite_ >> index & 1) == 0 || !part_.operands[index].is_checked) continue;
      Values values;
      Load(part_.operands[index], index, values);
      BLOCKMAP_UNROLL
      for (const auto value : values) {
        if (!std::isfinite(value)) part_.faults[1 + index] = 1;
      }
    }
  }

  BLOCKMAP_INLINE void CombineDense(Values& sums) const {
    BLOCKMAP_UNROLL_BY(4)
    for (int s = 0; s < part_.source_count; ++s) {
      const Source source = part_.sources[s];
      const T* const gradient = static_cast<const T*>(source.values);
      BLOCKMAP_UNROLL
      for (int i = 0; i < kGpuThreadElements; ++i) {
        const T term =
            static_cast<T>(source.weight) * (has(i) ? gradient[position(i) - part_.begin] : T{0});
        sums[i] = s == 0 ? term : sums[i] + term;
      }
    }
  }

  BLOCKMAP_INLINE T CombineRows(int64_t element, bool only_marks) const {
    const int64_t width = part_.row_elements;
    T sum = 0;
    for (int s = 0; s < part_.source_count; ++s) {
      const Source& source = part_.sources[s];
      const int64_t index = CountBelow(source, element / width);
      if (index == source.row_count || source.rows[index] != element / width) continue;
      if (only_marks) return 1;
      sum += static_cast<T>(source.weight) *
             static_cast<const T*>(source.values)[index * width + element % width];
    }
    return sum;
  }

  BLOCKMAP_INLINE bool Combine(const Instruction& instruction) const {
    Values sums = {};
    const bool is_dense = part_.domain == Domain::kDense;
    if (is_dense) CombineDense(sums);
    bool is_finite = true;
    BLOCKMAP_UNROLL
    for (int i = 0; i < kGpuThreadElements; ++i) {
      if (!is_dense && has(i)) {
        sums[i] = CombineRows(elements_[i], instruction.opcode == Opcode::kPresent);
      }
      is_finite &= std::isfinite(sums[i]);
    }
    Store(part_.operands[instruction.operands[0]], instruction.operands[0], sums);
    if (!is_finite) part_.faults[0] = 1;
    return is_finite;
  }

  template <typename Step, size_t... Index>
  BLOCKMAP_INLINE void RunStep(const Instruction& instruction,
                               std::index_sequence<Index...> /*operands*/) {
    const uint8_t* const operands = instruction.operands;
    Values values[sizeof...(Index)];
    (Load(part_.operands[operands[Index]], operands[Index], values[Index]), ...);
    T constants[kMaxConstants];
    BLOCKMAP_UNROLL
    for (int i = 0; i < kMaxConstants; ++i) constants[i] = static_cast<T>(instruction.constants[i]);
    BLOCKMAP_UNROLL
    for (int i = 0; i < kGpuThreadElements; ++i) {
      const T before[] = {values[Index][i]...};
      Step::Apply(constants, values[Index][i]...);
      (((Step::kWrites >> Index & 1) != 0 && has(i) &&
                BecameNonFinite(before[Index], values[Index][i])
            ? void(non_finite_ |= uint64_t{1} << operands[Index])
            : void()),
       ...);
    }
    (((Step::kWrites >> Index & 1) != 0
          ? Store(part_.operands[operands[Index]], operands[Index], values[Index])
          : void()),
     ...);
  }

  BLOCKMAP_INLINE bool Execute(const Instruction& instruction, T*& next_terms) {
    switch (instruction.opcode) {
      case Opcode::kCombine:
      case Opcode::kPresent:
        return Combine(instruction);
      case Opcode::kRowMean:  // A pserver on a GPU refuses hashed tables.
        return false;
      case Opcode::kSum:
      case Opcode::kSumOfSquares: {
        Values values;
        Load(part_.operands[instruction.operands[0]], instruction.operands[0], values);
        Store({Operand::Place::kByPosition, next_terms, part_.begin}, 0, values);
        next_terms += part_.end - part_.begin;
        break;
      }
#define BLOCKMAP_RUN_STEP(Name)                                                            \
  case Opcode::k##Name:                                                                    \
    RunStep<maths::Name>(instruction, std::make_index_sequence<maths::Name::kOperands>()); \
    break;
        BLOCKMAP_FOR_EACH_STEP(BLOCKMAP_RUN_STEP)
#undef BLOCKMAP_RUN_STEP
    }
    return true;
  }

  const GpuPart& part_;
  const int64_t first_;
  const int64_t left_;
  Values* const temporaries_;
  int64_t elements_[kGpuThreadElements];
  uint64_t non_finite_ = 0;  // A bit for each operand.
};

template <typename T>
BLOCKMAP_INLINE void RunThread(const GpuUpdateOf<T>& work, int64_t thread) {
  const GpuUpdate& update = work.update;
  const int64_t tile = thread / kGpuGroupThreads;
  const GpuPart& part = PartOfTile(update, tile);
  const int64_t first =
      part.begin + (tile - part.first_tile) * kGpuTileElements + thread % kGpuGroupThreads;
  if (first >= part.end || part.is_double != (sizeof(T) == 8)) return;
  T temporaries[kGpuThreadOperands][kGpuThreadElements];
  UpdateThread<T>(part, first, temporaries).Run();
}

BLOCKMAP_INLINE void AddAtOnce(int64_t& counter, int64_t amount) {
  if (amount == 0) return;
#ifdef __CUDA_ARCH__
  atomicAdd(reinterpret_cast<unsigned long long*>(&counter), amount);
#else
  counter += amount;
#endif
}

template <typename T>
BLOCKMAP_INLINE void AddUpAs(const GpuPart& part, int64_t begin, int64_t end) {
  const T* terms = static_cast<const T*>(part.terms);
  ExactSum* total = part.sums;
  for (int index = 0; index < part.instruction_count; ++index) {
    const Opcode opcode = part.instructions[index].opcode;
    if (!IsSum(opcode)) continue;
    ExactSum sum;
    for (int64_t position = begin, count = 0; position < end; position += count) {
      count =
          maths::Smaller<int64_t>(kPieceElements, part.row_elements - position % part.row_elements);
      const T* const piece = terms + (position - part.begin);
      sum.Add(opcode == Opcode::kSum ? PieceSum<false>(piece, static_cast<int>(count))
                                     : PieceSum<true>(piece, static_cast<int>(count)));
    }
    for (int limb = 0; limb < ExactSum::kLimbs; ++limb) {
      AddAtOnce(total->limbs[limb], sum.limbs[limb]);
    }
    AddAtOnce(total++->non_finite_terms, sum.non_finite_terms);
    terms += part.end - part.begin;
  }
}

BLOCKMAP_INLINE void RunThread(const GpuSums& sums, int64_t thread) {
  const GpuPart& part = PartOfTile(sums.update, thread / GpuSums::kThreadsInATile);
  const int64_t window =
      part.begin + (thread - part.first_tile * GpuSums::kThreadsInATile) * kPieceElements;
  const int64_t begin = CutBefore(maths::Smaller(window, part.end), part.row_elements);
  const int64_t end =
      CutBefore(maths::Smaller(window + kPieceElements, part.end), part.row_elements);
  if (begin == end) return;
  part.is_double ? AddUpAs<double>(part, begin, end) : AddUpAs<float>(part, begin, end);
}

BLOCKMAP_INLINE void RunThread(const GpuGather& gather, int64_t thread) {
  const int64_t width = gather.row_words;
  gather.out[thread] = gather.table[gather.rows[thread / width] * width + thread % width];
}

}  // namespace blockmap::kernels
// NOLINTEND(modernize-avoid-c-arrays)
