#include "transpiler/planning/leveller.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <optional>
#include <tuple>

#include "base/log.h"

namespace blockmap {
namespace {

constexpr double kSlack = 0.002;
constexpr int kReceiversTried = 8;  // The emptiest may have a block of all that a donor can give.
constexpr int kMaxDisplacements = 16;
// Pieces are ranked by the doublings of their heat. Those that must move anyway count as so many
// colder when memory is evened.
constexpr int kHeadStart = 2;
constexpr int kColdest = -2000;
constexpr double kMaxBulk = 0.01;  // Of a pserver's memory, to move for the sake of traffic.

}  // namespace

Leveller::Leveller(Pool& pool, Pool::Measure measure, double margin, double tolerated)
    : pool_(pool),
      measure_(measure),
      level_(pool.Level(measure)),
      slack_(level_ * kSlack),
      cap_(std::max(level_ * margin, tolerated)) {
  for (int j = 0; j < pool.pservers(); ++j) by_load_.emplace(Load(j), j);
}

void Leveller::Move(const Slice& slice, int donor, int receiver) {
  if (donor != kNobody) by_load_.erase({Load(donor), donor});
  by_load_.erase({Load(receiver), receiver});
  pool_.Move(slice, receiver);
  if (donor != kNobody) by_load_.emplace(Load(donor), donor);
  by_load_.emplace(Load(receiver), receiver);
}

void Leveller::Adopt() {
  // Coarse pieces go first, so that finer ones fill the gaps they leave.
  std::vector<Slice> orphans = pool_.PiecesOf(kNobody);
  std::ranges::stable_sort(orphans, std::greater(), [&](const Slice& piece) {
    return std::pair(std::max(pool_.Grain(piece, measure_), slack_), Weight(piece));
  });
  for (Slice rest : orphans) {
    while (rest.first < rest.end) {
      std::optional<Slice> slice;
      int receiver = 0;
      for (auto next = by_load_.begin(); !slice; ++next) {
        // Whoever owns the rows beside them can always take them.
        CHECK(next != by_load_.end());
        receiver = next->second;
        const double room = level_ - next->first;
        const bool takes_all = room <= 0 || Weight(rest) <= room + slack_;
        slice = pool_.Offer(rest, receiver, measure_, takes_all ? Weight(rest) : room);
      }
      Move(*slice, kNobody, receiver);
      if (slice->first == rest.first) {
        rest.first = slice->end;
      } else {
        rest.end = slice->first;
      }
    }
  }
}

void Leveller::Run(const std::vector<bool>& is_new) {
  Flow(is_new);
  for (int round = 0; round < kMaxDisplacements && Displace(); ++round) Flow(is_new);
}

// Every move brings two loads closer, so this ends.
void Leveller::Flow(const std::vector<bool>& is_new) {
  std::vector<bool> is_stuck(pool_.pservers());
  while (true) {
    const auto fullest = std::find_if(by_load_.rbegin(), by_load_.rend(),
                                      [&](const auto& each) { return !is_stuck[each.second]; });
    if (fullest == by_load_.rend() || fullest->first <= level_) return;
    const int donor = fullest->second;
    const bool is_over = fullest->first > cap_;
    std::vector<int> receivers;
    for (const auto& [load, j] : by_load_) {
      if (load >= (is_over ? level_ : level_ - slack_) || receivers.size() == kReceiversTried)
        break;
      if (is_over || (!is_new.empty() && is_new[j])) receivers.push_back(j);
    }
    if (receivers.empty()) return;
    is_stuck[donor] = std::ranges::none_of(
        receivers, [&](int j) { return HandOver(donor, j) || HandOverLeast(donor, j); });
  }
}

std::vector<std::vector<Pool::Slice>> Leveller::RankedPieces(int donor, int receiver) const {
  std::map<std::tuple<int, bool, bool>, std::vector<Slice>> ranks;
  for (const Slice& piece : pool_.PiecesOf(donor)) {
    if (Weight(piece) <= 0) continue;
    const double density = pool_.Weight(piece, Pool::kTraffic) / pool_.Weight(piece, Pool::kMemory);
    const int heat = density > 0 ? std::ilogb(density) : kColdest;
    // Rows that go home need not move at all, and those that move anyway cost no more.
    const int home = pool_.HomeOf(piece);
    const int rank = measure_ == Pool::kTraffic ? -heat : heat - (home == kNobody ? kHeadStart : 0);
    ranks[{rank, home != receiver, home == donor}].push_back(piece);
  }
  std::vector<std::vector<Slice>> ranked;
  for (auto& [rank, pieces] : ranks) {
    std::ranges::stable_sort(pieces, std::greater(),
                             [&](const Slice& each) { return Weight(each); });
    ranked.push_back(std::move(pieces));
  }
  return ranked;
}

bool Leveller::HandOver(int donor, int receiver) {
  const double amount = std::min(Load(donor) - level_, level_ - Load(receiver));
  double left = amount;
  std::optional<Slice> too_much;  // The first that only the donor's own level rules out.
  const auto give = [&](const Slice& piece, double wanted) {
    std::optional<Slice> slice = pool_.Offer(piece, receiver, measure_, wanted);
    const auto fits = [&](const Slice& each) {
      return Weight(each) <= std::min(level_ + slack_ - Load(receiver),
                                      (Load(donor) - Load(receiver)) * (1 - kSlack));
    };
    if (!slice || Weight(*slice) <= 0 || !fits(*slice)) return false;
    if (Weight(*slice) > left + slack_) {
      if (!too_much && wanted < Weight(*slice)) too_much = slice;
      return false;
    }
    // One hot block too many, which others then make up for, moves less than many lukewarm rows.
    const double bulk = pool_.Weight(*slice, Pool::kMemory) / pool_.loads(Pool::kMemory)[donor];
    if (measure_ == Pool::kTraffic && bulk > kMaxBulk && too_much && fits(*too_much) &&
        pool_.Weight(*too_much, Pool::kMemory) < pool_.Weight(*slice, Pool::kMemory)) {
      slice = too_much;
    }
    left -= Weight(*slice);
    Move(*slice, donor, receiver);
    return true;
  };
  const auto is_done = [&] { return left < amount && left <= slack_; };
  for (const std::vector<Slice>& pieces : RankedPieces(donor, receiver)) {
    // First those that need no cut, but for crumbs, which would all end up on one pserver.
    std::vector<Slice> others;
    for (const Slice& piece : pieces) {
      if (is_done()) return true;
      if (Weight(piece) < slack_ || !give(piece, Weight(piece))) others.push_back(piece);
    }
    for (const Slice& piece : others) {
      if (is_done()) return true;
      give(piece, Weight(piece) <= left + slack_ ? Weight(piece) : left);
    }
  }
  return left < amount;
}

bool Leveller::HandOverLeast(int donor, int receiver) {
  std::optional<Slice> least;
  for (const Slice& piece : pool_.PiecesOf(donor)) {
    const std::optional<Slice> slice = pool_.Offer(piece, receiver, measure_, 0);
    if (slice && Weight(*slice) > 0 && (!least || Weight(*slice) < Weight(*least))) least = slice;
  }
  if (!least || Weight(*least) > (Load(donor) - Load(receiver)) * (1 - kSlack)) return false;
  Move(*least, donor, receiver);
  return true;
}

// A pserver that is still above the cap has only pieces too coarse for anyone's room. One of them
// goes to the pserver that can make the most room by passing finer pieces on.
bool Leveller::Displace() {
  if (by_load_.rbegin()->first <= cap_) return false;
  const double room = std::max(cap_ - by_load_.begin()->first, slack_);
  std::vector<double> firm = pool_.loads(measure_);
  std::vector<int> donors;
  for (const auto& [load, j] : by_load_) {
    if (load > cap_) donors.push_back(j);
    for (const Slice& piece : pool_.PiecesOf(j)) {
      if (pool_.Grain(piece, measure_) <= room) firm[j] -= Weight(piece);
    }
  }
  std::ranges::reverse(donors);
  bool has_moved = false;
  for (const int donor : donors) {
    const int receiver = static_cast<int>(std::ranges::min_element(firm) - firm.begin());
    std::optional<Slice> least;
    for (const Slice& piece : pool_.PiecesOf(donor)) {
      if (receiver == donor || pool_.Grain(piece, measure_) <= room) continue;
      const std::optional<Slice> slice = pool_.Offer(piece, receiver, measure_, 0);
      if (slice && (!least || Weight(*slice) < Weight(*least))) least = slice;
    }
    if (!least || firm[receiver] + Weight(*least) + slack_ >= firm[donor]) continue;
    firm[donor] -= Weight(*least);
    firm[receiver] += Weight(*least);
    Move(*least, donor, receiver);
    has_moved = true;
  }
  return has_moved;
}

}  // namespace blockmap
