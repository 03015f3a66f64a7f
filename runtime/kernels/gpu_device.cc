// Cuts tasks into batches, and gives those to the streams in turn. One batch's gradients are then
// uploaded while a second batch is updated and a third is downloaded.
#include <algorithm>

#include "runtime/kernels/gpu_batch.h"

namespace blockmap::kernels {
namespace {

// Keeps the limbs of a part's sums from overflowing.
constexpr int64_t kMaxPartElements = int64_t{1} << 30;

class GpuDevice final : public Device {
 public:
  GpuDevice(Gpu& gpu, int64_t batch_bytes) : gpu_(gpu), batch_bytes_(batch_bytes) {
    for (int stream = 0; stream < Gpu::kStreams; ++stream)
      batches_.emplace_back(gpu, arrays_, stream);
  }

  bool Upload(std::span<const std::span<std::byte>> arrays) override {
    arrays_.Upload(gpu_, arrays);
    return true;
  }

  std::shared_ptr<void> Pin(std::span<std::byte> memory) override {
    return memory.empty() ? nullptr : gpu_.Pin(memory);
  }

  std::optional<Fault> Run(std::span<const Task> tasks, std::span<ExactSum> totals) override {
    std::optional<Fault> fault;
    for (const Task& task : tasks) UploadHostArrays(*task.kernel);
    size_t stream = 0;
    for (size_t index = 0; index < tasks.size(); ++index) {
      for (int64_t begin = tasks[index].begin; begin < tasks[index].end && IsOk();) {
        begin = Fill(batches_[stream], tasks[index], index, begin);
        if (begin < tasks[index].end) {
          batches_[stream].Launch();
          stream = (stream + 1) % batches_.size();
          batches_[stream].Finish(totals, fault);
        }
      }
    }
    batches_[stream].Launch();
    for (size_t i = 1; i <= batches_.size(); ++i) {
      batches_[(stream + i) % batches_.size()].Finish(totals, fault);
    }
    return fault;
  }

  void Read(std::span<const std::byte> values, std::byte* out) override {
    const std::byte* on_gpu = arrays_.Find(values.data());
    if (on_gpu == nullptr) return Device::Read(values, out);
    gpu_.CopyOut(0, out, {on_gpu, values.size()});
    gpu_.Finish(0);
  }

  void Write(std::span<std::byte> values, const std::byte* from) override {
    Device::Write(values, from);
    std::byte* on_gpu = arrays_.Find(values.data());
    if (on_gpu == nullptr) return;
    gpu_.CopyIn(0, on_gpu, {from, values.size()});
    gpu_.Finish(0);
  }

  void GatherRows(const std::byte* table, std::span<const int64_t> rows, int64_t row_bytes,
                  std::byte* out) override {
    const std::byte* on_gpu = arrays_.Find(table);
    if (on_gpu == nullptr) return Device::GatherRows(table, rows, row_bytes, out);
    const int64_t cost = std::max<int64_t>(row_bytes, sizeof(int64_t));
    if (!batches_[0].Reserve(std::max(batch_bytes_, cost))) return;
    for (size_t count = 0; !rows.empty(); rows = rows.subspan(count), out += count * row_bytes) {
      count = std::min<size_t>(rows.size(), batches_[0].room() / cost);
      batches_[0].Gather(on_gpu, rows.first(count), row_bytes, out);
    }
  }

  std::string failure() const override { return gpu_.failure(); }

  std::optional<MemoryPeaks> peaks() const override {
    MemoryPeaks peaks = arrays_.bytes();
    for (const GpuBatch& batch : batches_) {
      peaks.reserved_bytes += batch.peaks().reserved_bytes;
      peaks.allocated_bytes += batch.peaks().allocated_bytes;
    }
    return peaks;
  }

 private:
  bool IsOk() const { return gpu_.failure().empty(); }

  void UploadHostArrays(const Kernel& kernel) {
    for (const Operand& operand : std::span(kernel.operands, kernel.operand_count)) {
      if (!operand.is_host_written || !IsOk()) continue;
      gpu_.CopyIn(0, arrays_.Find(operand.memory), arrays_.ArrayAt(operand.memory));
      gpu_.Finish(0);
    }
  }

  // Adds as much of the task as fits, and returns where that ends. An empty batch always takes
  // at least one piece.
  int64_t Fill(GpuBatch& batch, const Task& task, size_t index, int64_t begin) const {
    const auto cut = [&](int64_t count) {
      return count >= task.end - begin ? task.end
                                       : CutBefore(begin + count, task.kernel->row_elements);
    };
    if (batch.empty() &&
        !batch.Reserve(std::max(batch_bytes_, batch.CostOf(task, begin, cut(kPieceElements))))) {
      return begin;
    }
    for (int64_t count = std::min(task.end - begin, kMaxPartElements);;
         count = std::max<int64_t>(count / 2, kPieceElements)) {
      if (batch.CostOf(task, begin, cut(count)) <= batch.room()) {
        batch.Add(task, index, begin, cut(count));
        return cut(count);
      }
      if (count <= kPieceElements) return begin;
    }
  }

  Gpu& gpu_;
  const int64_t batch_bytes_;
  GpuArrays arrays_;
  std::vector<GpuBatch> batches_;
};

}  // namespace

std::unique_ptr<Device> MakeGpuDevice(Gpu& gpu, int64_t batch_bytes) {
  return std::make_unique<GpuDevice>(gpu, batch_bytes);
}

}  // namespace blockmap::kernels
