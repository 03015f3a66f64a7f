// The body of RunPass. It is included once for each instruction set, in a namespace of its own, so
// it has no include guard and cpu_pass.h includes what it needs. The loops are plain and the
// compiler vectorises them, so that maths.h also serves CUDA.

// A flag that is as wide as T, so that a vectorised loop keeps one in each lane.
template <typename T>
using FlagOf = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;

// Returns a bit for each of the kernel's operands in which it has made a NaN or an infinity.
// The check is part of this loop because it then overlaps the wait for memory.
template <typename Step, typename T, size_t... Index>
[[gnu::noinline]] uint64_t RunStep(const Instruction& instruction, T* const* data, int count,
                                   std::index_sequence<Index...> /*operands*/) {
  std::array<T, kMaxConstants> constants;
  for (int i = 0; i < kMaxConstants; ++i) constants[i] = static_cast<T>(instruction.constants[i]);
  const std::array<T*, sizeof...(Index)> operands = {data[instruction.operands[Index]]...};
  std::array<FlagOf<T>, sizeof...(Index)> non_finite = {};
  // Two operands are either the same array or disjoint, so iterations are independent.
#if defined(__clang__)
#pragma clang loop vectorize(assume_safety)
#else
#pragma GCC ivdep
#endif
  for (int i = 0; i < count; ++i) {
    const std::array<T, sizeof...(Index)> before = {operands[Index][i]...};
    std::array<T, sizeof...(Index)> values = {before[Index]...};
    Step::Apply(constants.data(), values[Index]...);
    ((void)((Step::kWrites >> Index & 1) != 0 &&
            (non_finite[Index] |= BecameNonFinite(before[Index], values[Index]) ? ~FlagOf<T>{0} : 0,
             operands[Index][i] = values[Index], true)),
     ...);
  }
  return ((uint64_t{non_finite[Index] != 0} << instruction.operands[Index]) | ...);
}

template <typename T>
class Pass {
 public:
  Pass(const Task& task, PassScratch& scratch)
      : task_(task),
        kernel_(*task.kernel),
        width_(kernel_.row_elements),
        stored_rows_(task.stored_rows != nullptr ? task.stored_rows : task.touched_rows),
        scratch_(scratch) {}

  std::optional<int> Run(SharedTotals& shared) {
    const auto is_sum = [](const Instruction& instruction) { return IsSum(instruction.opcode); };
    const std::span instructions(kernel_.instructions, kernel_.instruction_count);
    // Left uninitialised, since most kernels have no sum and each one is half a kilobyte.
    alignas(ExactSum) std::array<std::byte, kMaxKernelSums * sizeof(ExactSum)> storage;
    auto* const sums = reinterpret_cast<ExactSum*>(storage.data());
    const auto sum_count = std::ranges::count_if(instructions, is_sum);
    for (int i = 0; i < sum_count; ++i) new (sums + i) ExactSum();

    for (begin_ = task_.begin; begin_ < task_.end; begin_ += count_) {
      PlaceTile();
      ExactSum* sum = sums;
      for (const Instruction& instruction : instructions) {
        if (!Execute(instruction, sum)) return kFaultyGradient;
      }
      if (non_finite_ != 0) CheckNonFiniteOperands();
      if (kernel_.domain == Domain::kTouchedRows) Scatter();
    }
    if (sum_count == 0) return faulty_operand_;
    const std::lock_guard lock(shared.mutex);
    const ExactSum* sum = sums;
    for (const Instruction& instruction : instructions) {
      if (is_sum(instruction)) shared.totals[instruction.total].Merge(*sum++);
    }
    return faulty_operand_;
  }

 private:
  // A tile is some whole rows, or a part of one row.
  void PlaceTile() {
    first_row_ = begin_ / width_;
    column_ = begin_ % width_;
    const int64_t left = task_.end - begin_;
    if (column_ == 0 && width_ <= std::min<int64_t>(left, kTileElements)) {
      columns_ = static_cast<int>(width_);
      rows_ = static_cast<int>(std::min<int64_t>(left, kTileElements) / width_);
    } else {
      columns_ = static_cast<int>(std::min<int64_t>({left, width_ - column_, kTileElements}));
      rows_ = 1;
    }
    count_ = rows_ * columns_;
    for (int index = 0; index < kernel_.operand_count; ++index) {
      const Operand& operand = kernel_.operands[index];
      T* const memory = static_cast<T*>(operand.memory);
      const bool gathered = IsGathered(operand);
      data_[index] = gathered || operand.place == Operand::Place::kTemporary
                         ? reinterpret_cast<T*>(scratch_.tiles[index])
                         : memory + begin_;
      if (gathered)
        operand.is_one_per_row ? Broadcast(memory, data_[index]) : Gather(memory, data_[index]);
    }
  }

  bool IsGathered(const Operand& operand) const {
    return kernel_.domain == Domain::kTouchedRows && operand.place == Operand::Place::kByElement;
  }

  // Calls visit(a row of the tile, that part of `block`, their bytes) for each row.
  template <typename Visit>
  BLOCKMAP_INLINE void ForEachTouchedRow(T* block, T* tile, const Visit& visit) const {
    const int64_t* const ids = stored_rows_ + first_row_;
    WithRowBytes(columns_ * sizeof(T),
                 [=, rows = rows_, width = width_, start = block + column_](auto bytes) {
                   for (int row = 0; row < rows; ++row) {
                     visit(tile + row * (bytes / sizeof(T)), start + ids[row] * width, bytes);
                   }
                 });
  }

  void Gather(T* block, T* tile) const {
    // The next tile's rows arrive while this one is updated.
    const int64_t next = first_row_ + rows_;
    for (int64_t row = next; row < std::min(next + rows_, task_.end / width_); ++row) {
      __builtin_prefetch(block + stored_rows_[row] * width_, 1);
    }
    ForEachTouchedRow(block, tile,
                      [](T* row, const T* stored, auto bytes) { std::memcpy(row, stored, bytes); });
  }

  void Broadcast(const T* numbers, T* tile) const {
    for (int row = 0; row < rows_; ++row) {
      std::fill_n(tile + row * columns_, columns_, numbers[stored_rows_[first_row_ + row]]);
    }
  }

  void AverageRows(T* tile) const {
    for (T* row = tile; row < tile + count_; row += columns_) {
      T sum = 0;
      for (int column = 0; column < columns_; ++column) sum += row[column];
      std::fill_n(row, columns_, sum / static_cast<T>(columns_));
    }
  }

  void Scatter() const {
    for (int index = 0; index < kernel_.operand_count; ++index) {
      const Operand& operand = kernel_.operands[index];
      if (!IsGathered(operand) || !operand.written) continue;
      if (operand.is_one_per_row) {
        for (int row = 0; row < rows_; ++row) {
          static_cast<T*>(operand.memory)[stored_rows_[first_row_ + row]] =
              data_[index][row * columns_];
        }
        continue;
      }
      ForEachTouchedRow(
          static_cast<T*>(operand.memory), data_[index],
          [](const T* row, T* stored, auto bytes) { std::memcpy(stored, row, bytes); });
    }
  }

  // Calls visit(part of the tile, the source's part, their elements) for each row of the tile that
  // `source` has. The rows are matched first and without branches, since ids are unpredictable.
  template <typename Visit>
  BLOCKMAP_INLINE void ForEachRowOf(const Source& source, T* tile, const Visit& visit) const {
    const bool is_touched = kernel_.domain == Domain::kTouchedRows;
    const int64_t first =
        CountBelow(source, is_touched ? task_.touched_rows[first_row_] : first_row_);
    const int64_t* const ids = source.rows + first;
    const int64_t left = source.row_count - first;
    std::array<int, kTileElements> places;
    int count = 0;
    if (is_touched) {
      for (int row = 0; row < rows_ && count < left; ++row) {
        places[count] = row;
        count += static_cast<int>(ids[count] == task_.touched_rows[first_row_ + row]);
      }
    } else {
      for (; count < left && ids[count] < first_row_ + rows_; ++count) {
        places[count] = static_cast<int>(ids[count] - first_row_);
      }
    }
    WithRowBytes(columns_ * sizeof(T), [&](auto bytes) {
      const int columns = bytes / sizeof(T);
      for (int i = 0; i < count; ++i) {
        visit(tile + places[i] * columns,
              static_cast<const T*>(source.values) + (first + i) * width_ + column_, columns);
      }
    });
  }

  static BLOCKMAP_INLINE void AddWeighted(T* __restrict sum, const T* __restrict values, T weight,
                                          int count) {
#pragma GCC unroll 1  // GCC would otherwise unroll a short row instead of vectorising it.
    for (int i = 0; i < count; ++i) sum[i] += weight * values[i];
  }

  void CombineDense(T* __restrict out) const {
    const auto values = [&](int s) {
      return static_cast<const T*>(task_.sources[s].values) + begin_;
    };
    const auto weight = [&](int s) { return static_cast<T>(task_.sources[s].weight); };
    const int count = count_;
    const T* const first = values(0);
    const T first_weight = weight(0);
    if (task_.source_count == 1) {
      for (int i = 0; i < count; ++i) out[i] = first_weight * first[i];
      return;
    }
    const T* const second = values(1);
    const T second_weight = weight(1);
    for (int i = 0; i < count; ++i) out[i] = first_weight * first[i] + second_weight * second[i];
    for (int s = 2; s < task_.source_count; ++s) AddWeighted(out, values(s), weight(s), count);
  }

  void CombineRows(T* out) const {
    std::fill_n(out, count_, T{0});
    for (const Source& source : std::span(task_.sources, task_.source_count)) {
      ForEachRowOf(source, out,
                   [weight = static_cast<T>(source.weight)](T* row, const T* values, int count) {
                     AddWeighted(row, values, weight, count);
                   });
    }
  }

  void MarkPresent(T* out) const {
    std::fill_n(out, count_, T{0});
    for (const Source& source : std::span(task_.sources, task_.source_count)) {
      ForEachRowOf(source, out, [](T* row, const T*, int count) { std::fill_n(row, count, T{1}); });
    }
  }

  bool IsFinite(const T* values) const {
    FlagOf<T> faults = 0;
    for (int i = 0; i < count_; ++i) {
      faults |= std::abs(values[i]) <= std::numeric_limits<T>::max() ? 0 : 1;
    }
    return faults == 0;
  }

  void CheckNonFiniteOperands() {
    for (int index = 0; index < faulty_operand_.value_or(kernel_.operand_count); ++index) {
      if ((non_finite_ >> index & 1) == 0 || !IsChecked(kernel_.operands[index])) continue;
      if (!IsFinite(data_[index])) faulty_operand_ = index;
    }
    non_finite_ = 0;
  }

  template <bool Squared>
  void AddUp(const T* tile, ExactSum& sum) const {
    for (int row = 0; row < rows_; ++row) {
      for (int column = 0; column < columns_; column += kPieceElements) {
        sum.Add(PieceSum<Squared>(tile + row * columns_ + column,
                                  std::min(kPieceElements, columns_ - column)));
      }
    }
  }

  bool Execute(const Instruction& instruction, ExactSum*& next_sum) {
    T* const first = data_[instruction.operands[0]];
    switch (instruction.opcode) {
      case Opcode::kCombine:
        kernel_.domain == Domain::kDense ? CombineDense(first) : CombineRows(first);
        return IsFinite(first);
      case Opcode::kPresent:
        MarkPresent(first);
        break;
      case Opcode::kRowMean:
        AverageRows(first);
        break;
      case Opcode::kSum:
        AddUp<false>(first, *next_sum++);
        break;
      case Opcode::kSumOfSquares:
        AddUp<true>(first, *next_sum++);
        break;
#define BLOCKMAP_RUN_STEP(Name)                                                              \
  case Opcode::k##Name:                                                                      \
    non_finite_ |= RunStep<maths::Name>(instruction, data_.data(), count_,                   \
                                        std::make_index_sequence<maths::Name::kOperands>()); \
    break;
        BLOCKMAP_FOR_EACH_STEP(BLOCKMAP_RUN_STEP)
#undef BLOCKMAP_RUN_STEP
    }
    return true;
  }

  const Task& task_;
  const Kernel& kernel_;
  const int64_t width_;
  const int64_t* const stored_rows_;
  PassScratch& scratch_;
  std::array<T*, kMaxKernelOperands> data_;
  int64_t begin_ = 0;
  int64_t first_row_ = 0;
  int64_t column_ = 0;
  int rows_ = 0;
  int columns_ = 0;
  int count_ = 0;
  uint64_t non_finite_ = 0;  // In this tile, a bit for each operand.
  std::optional<int> faulty_operand_;
};

inline std::optional<int> RunPassOfTarget(const Task& task, PassScratch& scratch,
                                          SharedTotals& totals) {
  return task.kernel->is_double ? Pass<double>(task, scratch).Run(totals)
                                : Pass<float>(task, scratch).Run(totals);
}
