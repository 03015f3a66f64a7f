#include "launcher/remote/shares.h"

#include <algorithm>
#include <set>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/status.h"
#include "base/text.h"

namespace blockmap::launcher {
namespace {

absl::Status ShareRole(std::span<const ShareRequest> requests, bool is_pserver, int total,
                       std::vector<Share>& shares) {
  const auto wish_of = is_pserver ? &ShareRequest::pservers : &ShareRequest::trainers;
  const char* const role = is_pserver ? "pserver" : "trainer";
  int64_t requested = 0;
  int open = 0;
  for (const ShareRequest& request : requests) {
    requested += (request.*wish_of).value_or(0);
    if (!(request.*wish_of)) ++open;
  }
  if (requested > total || (requested < total && open == 0)) {
    return BadInput("it places ", Counted(requested, role), ", but the job has ", total);
  }
  const int64_t left = total - requested;
  int next = 0;
  int seen = 0;
  for (size_t place = 0; place < requests.size(); ++place) {
    int64_t count = (requests[place].*wish_of).value_or(0);
    if (!(requests[place].*wish_of)) {
      count = left / open + ((is_pserver ? seen : open - 1 - seen) < left % open ? 1 : 0);
      ++seen;
    }
    std::vector<int>& indexes = is_pserver ? shares[place].pservers : shares[place].trainers;
    while (count-- > 0) indexes.push_back(next++);
  }
  return absl::OkStatus();
}

// In order, as MPI fills them.
std::vector<ShareRequest> WithSlotsFilled(std::span<const ShareRequest> requests, int trainers) {
  int64_t left = trainers;
  for (const ShareRequest& request : requests) left -= request.trainers.value_or(0);
  std::vector<ShareRequest> filled(requests.begin(), requests.end());
  for (ShareRequest& request : filled) {
    if (!request.slots) continue;
    request.trainers = static_cast<int>(std::clamp<int64_t>(left, 0, *request.slots));
    left -= *request.trainers;
  }
  return filled;
}

}  // namespace

absl::StatusOr<std::vector<Share>> ShareOut(std::span<const ShareRequest> requests, int pservers,
                                            int trainers) {
  const std::vector<ShareRequest> exact = WithSlotsFilled(requests, trainers);
  std::vector<Share> shares(requests.size());
  RETURN_IF_ERROR(ShareRole(exact, /*is_pserver=*/true, pservers, shares));
  RETURN_IF_ERROR(ShareRole(exact, /*is_pserver=*/false, trainers, shares));
  return shares;
}

absl::StatusOr<Share> ParseShare(absl::string_view text, int pservers, int trainers) {
  using Two = std::pair<absl::string_view, absl::string_view>;
  std::set<int> own_pservers;
  std::set<int> own_trainers;
  for (const absl::string_view piece : absl::StrSplit(text, ',', absl::SkipWhitespace())) {
    const Two named = absl::StrSplit(piece, absl::MaxSplits(':', 1));
    const std::string role(absl::StripSuffix(absl::StripAsciiWhitespace(named.first), "s"));
    const bool is_pserver = role == "pserver" || role == "server";
    const size_t dash = named.second.find('-');
    int first = 0;
    int last = 0;
    if ((!is_pserver && role != "trainer" && role != "worker") ||
        !absl::SimpleAtoi(named.second.substr(0, dash), &first) ||
        !absl::SimpleAtoi(named.second.substr(dash + 1), &last) || last < first) {
      return BadInput(Quote(piece), " names no process; write as in pserver:0,trainer:2-3");
    }
    if (const int count = is_pserver ? pservers : trainers; last >= count) {
      return BadInput("the job has ", Counted(count, role), ", so none has index ", last,
                      "; indexes count from 0");
    }
    while (first <= last) (is_pserver ? own_pservers : own_trainers).insert(first++);
  }
  Share share = {{own_pservers.begin(), own_pservers.end()},
                 {own_trainers.begin(), own_trainers.end()}};
  if (share.empty()) return BadInput("name a process, as in pserver:0,trainer:2-3");
  return share;
}

}  // namespace blockmap::launcher
