// Cuts tasks into chunks, and runs those on the device's threads.
#include <vector>

#include "runtime/kernels/cpu_pass.h"
#include "runtime/kernels/device.h"

namespace blockmap::kernels {
namespace {

static_assert(ThreadPool::kChunkCost <= kMaxPassElements);

// In nanoseconds. Rows that are picked out of a table miss the cache, and so take longer.
int64_t CostPerElement(const Task& task) {
  return task.kernel->domain == Domain::kTouchedRows ? 4 : 1;
}

class CpuDevice final : public Device {
 public:
  explicit CpuDevice(int threads) : Device(threads) {}

  std::optional<Fault> Run(std::span<const Task> tasks, std::span<ExactSum> totals) override {
    chunks_.clear();
    int64_t cost = 0;
    for (size_t index = 0; index < tasks.size(); ++index) {
      AddChunks(tasks[index], index);
      cost += (tasks[index].end - tasks[index].begin) * CostPerElement(tasks[index]);
    }
    while (std::ssize(scratch_) < pool().ThreadsFor(cost)) {
      scratch_.push_back(std::make_unique_for_overwrite<PassScratch>());
    }
    SharedTotals shared_totals;
    shared_totals.totals = totals;
    pool().ParallelFor(std::ssize(chunks_), cost, [&](int64_t index, int thread) {
      Chunk& chunk = chunks_[index];
      Task part = tasks[chunk.task];
      part.begin = chunk.begin;
      part.end = chunk.end;
      chunk.faulty_operand = RunPass(part, *scratch_[thread], shared_totals);
    });
    std::optional<Fault> fault;
    for (const Chunk& chunk : chunks_) {
      if (chunk.faulty_operand) KeepFirst(fault, {chunk.task, *chunk.faulty_operand});
    }
    return fault;
  }

 private:
  // The range of a task's positions that one thread runs at a time.
  struct Chunk {
    size_t task = 0;
    int64_t begin = 0;
    int64_t end = 0;
    std::optional<int> faulty_operand;
  };

  void AddChunks(const Task& task, size_t index) {
    const int64_t max_elements = ThreadPool::kChunkCost / CostPerElement(task);
    for (int64_t begin = task.begin; begin < task.end; begin = chunks_.back().end) {
      const int64_t end = task.end - begin > max_elements
                              ? CutBefore(begin + max_elements, task.kernel->row_elements)
                              : task.end;
      chunks_.push_back({index, begin, end, std::nullopt});
    }
  }

  // These are members so that a steady step allocates nothing.
  std::vector<Chunk> chunks_;
  std::vector<std::unique_ptr<PassScratch>> scratch_;  // One for each thread.
};

}  // namespace

std::unique_ptr<Device> MakeCpuDevice(int threads) { return std::make_unique<CpuDevice>(threads); }

}  // namespace blockmap::kernels
