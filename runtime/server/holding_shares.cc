#include "runtime/server/holding_shares.h"

#include <algorithm>
#include <atomic>
#include <future>

namespace blockmap::server {

absl::Status InShares(std::span<const update::Holding> holdings, int threads,
                      absl::FunctionRef<absl::Status(std::span<const HoldingPart>)> work) {
  constexpr int64_t kShareBytes = int64_t{32} << 20;
  std::vector<std::vector<HoldingPart>> shares;
  int64_t room = 0;
  for (size_t index = 0; index < holdings.size(); ++index) {
    const int64_t bytes = std::ssize(holdings[index].values);
    for (int64_t start = 0; start < bytes; start += kShareBytes) {
      if (room <= 0) {
        shares.emplace_back();
        room = kShareBytes;
      }
      shares.back().push_back({index, start, std::min(kShareBytes, bytes - start)});
      room -= shares.back().back().bytes;
    }
  }
  std::atomic<size_t> next = 0;
  const auto take_shares = [&] {
    absl::Status status;
    for (size_t share = 0; status.ok() && (share = next++) < shares.size();) {
      status = work(shares[share]);
    }
    next = shares.size();
    return status;
  };
  std::vector<std::future<absl::Status>> helpers(
      std::clamp<int64_t>(std::ssize(shares) - 1, 0, threads - 1));
  for (auto& helper : helpers) helper = std::async(std::launch::async, take_shares);
  absl::Status status = take_shares();
  for (auto& helper : helpers) status.Update(helper.get());
  return status;
}

}  // namespace blockmap::server
