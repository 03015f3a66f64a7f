#include "runtime/kernels/gpu_batch.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "absl/algorithm/container.h"
#include "base/round_up.h"

namespace blockmap::kernels {
namespace {

using Place = Operand::Place;

constexpr int64_t kAlignment = 128;
// A smaller array is packed with others, which is cheaper than a transfer of its own.
constexpr int64_t kMinDirectBytes = int64_t{64} << 10;

int64_t Aligned(int64_t bytes) { return RoundUp(bytes, kAlignment); }
int64_t ElementBytes(const Kernel& kernel) { return kernel.is_double ? 8 : 4; }

std::span<const Instruction> InstructionsOf(const Kernel& kernel) {
  return {kernel.instructions, static_cast<size_t>(kernel.instruction_count)};
}

int64_t SumCount(const Kernel& kernel) {
  return std::ranges::count_if(InstructionsOf(kernel),
                               [](const Instruction& each) { return IsSum(each.opcode); });
}

bool ReadsGradients(const Kernel& kernel) {
  const auto reads = [](Opcode opcode) { return opcode <= Opcode::kPresent; };
  return std::ranges::any_of(InstructionsOf(kernel), reads, &Instruction::opcode);
}

// The rows of the task that its positions from `begin` to `end` lie in.
std::span<const int64_t> TouchedRows(const Task& task, int64_t begin, int64_t end) {
  if (task.kernel->domain != Domain::kTouchedRows) return {};
  const int64_t width = task.kernel->row_elements;
  return {task.touched_rows + begin / width, task.touched_rows + (end - 1) / width + 1};
}

// The source's rows that the task's positions from `begin` to `end` lie in.
std::span<const int64_t> RowsOf(const Source& source, const Task& task, int64_t begin,
                                int64_t end) {
  const int64_t width = task.kernel->row_elements;
  const std::span<const int64_t> touched = TouchedRows(task, begin, end);
  const std::span rows(source.rows, source.row_count);
  return {std::ranges::lower_bound(rows, touched.empty() ? begin / width : touched.front()),
          std::ranges::upper_bound(rows, touched.empty() ? (end - 1) / width : touched.back())};
}

bool PublishesDirectly(const Task& task, int64_t positions) {
  return task.kernel->domain != Domain::kTouchedRows &&
         positions * ElementBytes(*task.kernel) >= kMinDirectBytes;
}

}  // namespace

std::byte* GpuBatch::Region::Take(int64_t bytes) {
  return on_gpu.get() + std::exchange(used, used + Aligned(bytes));
}

std::byte* GpuBatch::Region::OnHost(const void* address) const {
  return on_host.get() + (static_cast<const std::byte*>(address) - on_gpu.get());
}

bool GpuBatch::Reserve(int64_t bytes) {
  if (bytes > capacity_) {
    capacity_ = Aligned(bytes);
    for (Region* region : {&inputs_, &outputs_, &scratch_}) {
      *region = {};
      region->on_gpu = gpu_.Allocate(capacity_);
      if (region != &scratch_) region->on_host = gpu_.AllocatePinned(capacity_);
    }
  }
  return gpu_.failure().empty();
}

int64_t GpuBatch::CostOf(const Task& task, int64_t begin, int64_t end) const {
  const Kernel& kernel = *task.kernel;
  const int64_t unit = ElementBytes(kernel);
  const int64_t array = Aligned((end - begin) * unit);
  const auto items = [](int64_t count, int64_t bytes) { return Aligned(count * bytes); };
  int64_t cost = items(1, sizeof(GpuPart)) + items(1 + kernel.operand_count, 1) +
                 items(kernel.instruction_count, sizeof(Instruction)) +
                 items(kernel.operand_count, sizeof(GpuOperand)) +
                 items(task.source_count, sizeof(Source)) +
                 items(std::ssize(TouchedRows(task, begin, end)), sizeof(int64_t)) +
                 SumCount(kernel) * (array + items(1, sizeof(ExactSum))) +
                 std::max(kernel.operand_count - kGpuThreadOperands, 0) * array +
                 (task.published != nullptr ? array : 0);
  for (const Source& source : std::span(task.sources, task.source_count)) {
    if (kernel.domain == Domain::kDense) {
      cost += arrays_.Find(source.values) == nullptr ? array : 0;
    } else {
      const int64_t rows = std::ssize(RowsOf(source, task, begin, end));
      cost += items(rows, sizeof(int64_t)) + items(rows, kernel.row_elements * unit);
    }
  }
  return cost;
}

template <typename T>
const T* GpuBatch::Pack(std::span<const T> items) {
  std::byte* const address = inputs_.Take(items.size_bytes());
  absl::c_copy(std::as_bytes(items), inputs_.OnHost(address));
  return reinterpret_cast<const T*>(address);
}

const void* GpuBatch::Upload(const void* values, int64_t bytes) {
  if (const std::byte* on_gpu = arrays_.Find(values)) return on_gpu;
  const std::span from(static_cast<const std::byte*>(values), bytes);
  if (bytes < kMinDirectBytes) return Pack(from);
  std::byte* const address = scratch_.Take(bytes);
  gpu_.CopyIn(stream_, address, from);
  return address;
}

const Source* GpuBatch::UploadSources(const Task& task, int64_t begin, int64_t end) {
  const int64_t unit = ElementBytes(*task.kernel);
  const int64_t row_bytes = task.kernel->row_elements * unit;
  sources_.assign(task.sources, task.sources + task.source_count);
  for (Source& source : sources_) {
    const auto* values = static_cast<const std::byte*>(source.values);
    if (task.kernel->domain == Domain::kDense) {
      source.values = Upload(values + begin * unit, (end - begin) * unit);
      continue;
    }
    const std::span<const int64_t> rows = RowsOf(source, task, begin, end);
    source.row_count = std::ssize(rows);
    if (rows.empty()) continue;
    source.values =
        Upload(values + (rows.data() - source.rows) * row_bytes, source.row_count * row_bytes);
    source.rows = Pack(rows);
  }
  return Pack<Source>(sources_);
}

const GpuOperand* GpuBatch::UploadOperands(const Kernel& kernel, int64_t begin, int64_t end) {
  operands_.clear();
  for (const Operand& operand : std::span(kernel.operands, kernel.operand_count)) {
    if (operand.place != Place::kTemporary) {
      operands_.push_back({operand.place, arrays_.Find(operand.memory), 0, IsChecked(operand)});
    } else if (std::ssize(operands_) < kGpuThreadOperands) {
      operands_.emplace_back();
    } else {
      operands_.push_back(
          {Place::kByPosition, scratch_.Take((end - begin) * ElementBytes(kernel)), begin});
    }
  }
  return Pack<GpuOperand>(operands_);
}

void GpuBatch::Add(const Task& task, size_t index, int64_t begin, int64_t end) {
  const Kernel& kernel = *task.kernel;
  const int64_t array_bytes = (end - begin) * ElementBytes(kernel);
  const int64_t sums = SumCount(kernel);
  const bool packs_values = task.published != nullptr && !PublishesDirectly(task, end - begin);
  cost_ += CostOf(task, begin, end);
  has_sums_ |= sums > 0;
  origins_.push_back({&task, index});
  parts_.push_back({
      .instructions = Pack(InstructionsOf(kernel)),
      .instruction_count = kernel.instruction_count,
      .operands = UploadOperands(kernel, begin, end),
      .operand_count = kernel.operand_count,
      .sources = ReadsGradients(kernel) ? UploadSources(task, begin, end) : nullptr,
      .source_count = task.source_count,
      .is_double = kernel.is_double,
      .domain = kernel.domain,
      .row_elements = kernel.row_elements,
      .touched_rows = Pack(TouchedRows(task, begin, end)),
      .begin = begin,
      .end = end,
      .first_tile = tiles_,
      .terms = scratch_.Take(sums * array_bytes),
      .sums = reinterpret_cast<ExactSum*>(outputs_.Take(sums * int64_t{sizeof(ExactSum)})),
      .faults = reinterpret_cast<uint8_t*>(outputs_.Take(1 + kernel.operand_count)),
      .values = arrays_.Find(task.published),
      .published = packs_values ? outputs_.Take(array_bytes) : nullptr,
  });
  tiles_ += (end - begin + kGpuTileElements - 1) / kGpuTileElements;
}

void GpuBatch::Launch() {
  if (empty()) return;
  const GpuUpdate update = {Pack<GpuPart>(parts_), static_cast<int>(parts_.size()), tiles_};
  const std::span outputs(outputs_.on_gpu.get(), outputs_.used);
  gpu_.CopyIn(stream_, inputs_.on_gpu.get(), std::span(inputs_.on_host.get(), inputs_.used));
  gpu_.Zero(stream_, outputs);
  const auto doubles = std::ranges::count(parts_, true, &GpuPart::is_double);
  if (doubles < std::ssize(parts_)) gpu_.Launch(stream_, GpuUpdateOf<float>{update});
  if (doubles > 0) gpu_.Launch(stream_, GpuUpdateOf<double>{update});
  if (has_sums_) gpu_.Launch(stream_, GpuSums{update});
  gpu_.CopyOut(stream_, outputs_.on_host.get(), outputs);
  for (size_t i = 0; i < parts_.size(); ++i) {
    const GpuPart& part = parts_[i];
    const Task& task = *origins_[i].task;
    if (task.published == nullptr || part.published != nullptr) continue;
    const int64_t unit = ElementBytes(*task.kernel);
    gpu_.CopyOut(stream_, static_cast<std::byte*>(task.published) + part.begin * unit,
                 std::span(static_cast<const std::byte*>(part.values) + part.begin * unit,
                           (part.end - part.begin) * unit));
  }
}

void GpuBatch::Unpack(const Task& task, const GpuPart& part) const {
  const int64_t unit = ElementBytes(*task.kernel);
  const int64_t width = part.row_elements;
  const bool by_rows = part.domain == Domain::kTouchedRows;
  for (int64_t position = part.begin, count = 0; position < part.end; position += count) {
    count = std::min(part.end - position, by_rows ? width - position % width : part.end);
    const int64_t element =
        by_rows ? task.touched_rows[position / width] * width + position % width : position;
    std::memcpy(static_cast<std::byte*>(task.published) + element * unit,
                outputs_.OnHost(part.published) + (position - part.begin) * unit, count * unit);
  }
}

void GpuBatch::Finish(std::span<ExactSum> totals, std::optional<Fault>& fault) {
  if (empty()) return;
  gpu_.Finish(stream_);
  if (!gpu_.failure().empty()) return Clear();
  for (size_t i = 0; i < parts_.size(); ++i) {
    const GpuPart& part = parts_[i];
    const Origin& origin = origins_[i];
    const std::byte* const faults = outputs_.OnHost(part.faults);
    for (int operand = kFaultyGradient; operand < part.operand_count; ++operand) {
      if (faults[1 + operand] != std::byte{0}) KeepFirst(fault, {origin.index, operand});
    }
    const auto* sum = reinterpret_cast<const ExactSum*>(outputs_.OnHost(part.sums));
    for (const Instruction& instruction : InstructionsOf(*origin.task->kernel)) {
      if (IsSum(instruction.opcode)) totals[instruction.total].Merge(*sum++);
    }
    if (part.published != nullptr) Unpack(*origin.task, part);
  }
  Clear();
}

void GpuBatch::Gather(const std::byte* table, std::span<const int64_t> rows, int64_t row_bytes,
                      std::byte* out) {
  const int64_t bytes = std::ssize(rows) * row_bytes;
  std::byte* const gathered = outputs_.Take(bytes);
  const GpuGather gather = {reinterpret_cast<const uint32_t*>(table), Pack(rows), std::ssize(rows),
                            row_bytes / 4, reinterpret_cast<uint32_t*>(gathered)};
  gpu_.CopyIn(stream_, inputs_.on_gpu.get(), std::span(inputs_.on_host.get(), inputs_.used));
  gpu_.Launch(stream_, gather);
  gpu_.CopyOut(stream_, outputs_.on_host.get(), std::span(gathered, bytes));
  gpu_.Finish(stream_);
  std::memcpy(out, outputs_.on_host.get(), bytes);
  Clear();
}

void GpuBatch::Clear() {
  peak_used_ = std::max(peak_used_, inputs_.used + outputs_.used + scratch_.used);
  inputs_.used = outputs_.used = scratch_.used = cost_ = tiles_ = 0;
  has_sums_ = false;
  parts_.clear();
  origins_.clear();
}

}  // namespace blockmap::kernels
