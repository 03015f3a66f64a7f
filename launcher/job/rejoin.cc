#include "launcher/job/rejoin.h"

#include <algorithm>
#include <future>
#include <thread>
#include <vector>

#include "runtime/pserver/resize_client.h"

namespace blockmap::launcher {

bool HasJobGoneOnWithout(int index, const JobOptions& job) {
  using Clock = std::chrono::steady_clock;
  // Every pserver asks at a job's start, so each asks only a few.
  constexpr int kMaxAsked = 8;
  const int count = static_cast<int>(job.pservers.size());
  JobOptions brief = job;
  brief.failure_timeout =
      std::min<std::chrono::milliseconds>(job.failure_timeout, std::chrono::seconds(5));
  for (const Clock::time_point deadline = Clock::now() + job.connect_timeout;
       Clock::now() < deadline; std::this_thread::sleep_for(std::chrono::milliseconds(200))) {
    std::vector<std::future<absl::StatusOr<JobDescription>>> answers;
    for (int step = 1; step <= std::min(count - 1, kMaxAsked); ++step) {
      answers.push_back(std::async(std::launch::async, DescribeJob,
                                   job.pservers[(index + step) % count], brief,
                                   DescriptionExtras()));
    }
    bool has_started = false;
    for (auto& answer : answers) {
      const absl::StatusOr<JobDescription> other = answer.get();
      if (!other.ok()) continue;
      const Roster& roster = other->roster;
      if (other->is_in_force && (index >= roster.size() || !roster.is_present[index])) return true;
      has_started |= other->has_started;
    }
    if (!has_started) break;
  }
  return false;
}

}  // namespace blockmap::launcher
