#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <thread>
#include <vector>

#include "runtime/kernels/cpu_pass.h"
#include "runtime/kernels/device.h"

namespace blockmap::kernels {
namespace {

// What a thread takes at a time, and the least work that is worth waking one more thread for.
constexpr int64_t kShareElements = int64_t{1} << 16;
constexpr int64_t kElementsForAThread = 4 * kShareElements;
static_assert(kShareElements <= kMaxPassElements);

// An element of a row that is picked out of a table takes about so many times as long as a dense
// one.
int64_t CostOfAnElement(const Task& task) {
  return task.kernel->domain == Domain::kTouchedRows ? 4 : 1;
}

class CpuDevice final : public Device {
 public:
  explicit CpuDevice(int threads) : most_helpers_(threads - 1) {}

  ~CpuDevice() override {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    work_posted_.notify_all();
    for (std::thread& helper : helpers_) helper.join();
  }

  std::optional<Fault> Run(std::span<const Task> tasks, std::span<ExactSum> totals) override {
    int64_t elements = 0;
    for (const Task& task : tasks) elements += (task.end - task.begin) * CostOfAnElement(task);
    const int64_t wanted =
        std::clamp<int64_t>(elements / kElementsForAThread - 1, 0, most_helpers_);
    while (std::ssize(helpers_) < wanted) helpers_.emplace_back([this] { Help(); });

    std::unique_lock lock(mutex_);
    tasks_ = tasks;
    totals_.totals = totals;
    next_task_ = 0;
    next_position_ = 0;
    fault_.reset();
    for (int64_t i = 0; i < wanted; ++i) work_posted_.notify_one();
    Work(lock, *scratch_);
    work_done_.wait(lock, [&] { return working_ == 0; });
    return fault_;
  }

 private:
  bool HasWork() const { return next_task_ < tasks_.size(); }

  void Help() {
    const auto scratch = std::make_unique_for_overwrite<PassScratch>();
    std::unique_lock lock(mutex_);
    while (true) {
      work_posted_.wait(lock, [&] { return stopping_ || HasWork(); });
      if (stopping_) return;
      Work(lock, *scratch);
      if (working_ == 0) work_done_.notify_one();
    }
  }

  void Work(std::unique_lock<std::mutex>& lock, PassScratch& scratch) {
    ++working_;
    while (HasWork()) {
      const size_t index = next_task_;
      const Task share = TakeShare();
      lock.unlock();
      const std::optional<int> operand = RunPass(share, scratch, totals_);
      lock.lock();
      if (operand) KeepFirst(fault_, {index, *operand});
    }
    --working_;
  }

  Task TakeShare() {
    Task share = tasks_[next_task_];
    share.begin = std::max(share.begin, next_position_);
    const int64_t most = kShareElements / CostOfAnElement(share);
    if (share.end - share.begin > most) {
      share.end = next_position_ = CutBefore(share.begin + most, share.kernel->row_elements);
    } else {
      ++next_task_;
      next_position_ = 0;
    }
    return share;
  }

  const int most_helpers_;
  const std::unique_ptr<PassScratch> scratch_ = std::make_unique_for_overwrite<PassScratch>();
  std::vector<std::thread> helpers_;  // Started when work first calls for them.
  SharedTotals totals_;

  std::mutex mutex_;  // Guards all below.
  std::condition_variable work_posted_;
  std::condition_variable work_done_;
  std::span<const Task> tasks_;
  size_t next_task_ = 0;
  int64_t next_position_ = 0;
  int working_ = 0;
  std::optional<Fault> fault_;
  bool stopping_ = false;
};

}  // namespace

std::unique_ptr<Device> MakeCpuDevice(int threads) { return std::make_unique<CpuDevice>(threads); }

}  // namespace blockmap::kernels
