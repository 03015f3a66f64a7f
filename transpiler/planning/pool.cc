#include "transpiler/planning/pool.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <tuple>

namespace blockmap {

Pool::Pool(const std::vector<Member>& members, const std::vector<std::vector<Cut>>& cuts,
           std::array<Loads, 2> base)
    : members_(&members),
      base_(std::move(base)),
      loads_(base_),
      pieces_(members.size()),
      held_(pservers() + 1) {
  for (int member = 0; member < std::ssize(members); ++member) {
    int64_t first = 0;
    for (const Cut& cut : cuts[member]) {
      AddByHeat(member, first, {first + cut.rows, cut.pserver, cut.pserver});
      first += cut.rows;
    }
  }
}

// A block becomes pieces of like heat, so that hot rows can leave from the middle of cold ones.
void Pool::AddByHeat(int member, int64_t first, const Piece& piece) {
  const Member& facts = (*members_)[member];
  const std::vector<int64_t>& ends = facts.heat.end_rows();
  const auto density = [&](int64_t from, int64_t to) {
    return facts.heat.Between(from, to) / static_cast<double>(to - from);
  };
  for (auto end = std::ranges::lower_bound(ends, first + facts.fewest_rows);
       !facts.one_block_per_pserver && end != ends.end() && *end <= piece.end - facts.fewest_rows;
       ++end) {
    if (*end < first + facts.fewest_rows) continue;
    const double before = density(first, *end);
    const double after = density(*end, *end + facts.fewest_rows);
    if (std::max(before, after) <= 2 * std::min(before, after)) continue;
    Add(member, first, {*end, piece.owner, piece.home});
    first = *end;
  }
  Add(member, first, piece);
}

void Pool::Add(int member, int64_t first, const Piece& piece) {
  pieces_[member].emplace(first, piece);
  held_[piece.owner + 1].emplace(member, first);
  if (piece.owner == kNobody) return;
  for (const Measure measure : {kMemory, kTraffic}) {
    loads_[measure][piece.owner] += Weight({member, first, piece.end}, measure);
  }
}

Pool::Piece Pool::Remove(int member, int64_t first) {
  const Piece piece = pieces_[member].at(first);
  pieces_[member].erase(first);
  held_[piece.owner + 1].erase({member, first});
  if (piece.owner == kNobody) return piece;
  for (const Measure measure : {kMemory, kTraffic}) {
    loads_[measure][piece.owner] -= Weight({member, first, piece.end}, measure);
  }
  return piece;
}

int Pool::OwnerOf(int member, int64_t row) const {
  if (row < 0 || row >= (*members_)[member].rows) return kNobody;
  return std::prev(pieces_[member].upper_bound(row))->second.owner;
}

double Pool::Level(Measure measure) const {
  Loads floors = base_[measure];
  double total = std::reduce(floors.begin(), floors.end());
  std::vector<double> lumps;
  for (int member = 0; member < std::ssize(pieces_); ++member) {
    const Slice all = {member, 0, (*members_)[member].rows};
    total += Weight(all, measure);
    if (all.end == 1) lumps.push_back(Weight(all, measure));
  }
  // The largest lumps go to the emptiest pservers, and those that stand out take no more.
  std::ranges::sort(floors);
  std::ranges::sort(lumps, std::greater());
  for (size_t j = 0; j < std::min(floors.size(), lumps.size()); ++j) floors[j] += lumps[j];
  std::ranges::sort(floors);
  while (floors.size() > 1 && floors.back() > total / static_cast<double>(floors.size())) {
    total -= floors.back();
    floors.pop_back();
  }
  return total / static_cast<double>(floors.size());
}

std::vector<Cut> Pool::CutsOf(int member) const {
  std::vector<Cut> cuts;
  for (const auto& [first, piece] : pieces_[member]) {
    AppendCut(cuts, {piece.end - first, piece.owner});
  }
  return cuts;
}

std::vector<Pool::Slice> Pool::PiecesOf(int pserver) const {
  std::vector<Slice> pieces;
  pieces.reserve(held_[pserver + 1].size());
  for (const auto& [member, first] : held_[pserver + 1]) {
    pieces.push_back({member, first, pieces_[member].at(first).end});
  }
  return pieces;
}

double Pool::Weight(const Slice& slice, Measure measure) const {
  const Member& member = (*members_)[slice.member];
  if (measure == kTraffic) return member.heat.Between(slice.first, slice.end);
  return static_cast<double>((slice.end - slice.first) * member.row_elements);
}

double Pool::Grain(const Slice& piece, Measure measure) const {
  return std::min(Weight(EndOf(piece, /*is_head=*/true, measure, -1), measure),
                  Weight(EndOf(piece, /*is_head=*/false, measure, -1), measure));
}

Pool::Slice Pool::EndOf(const Slice& piece, bool is_head, Measure measure, double wanted) const {
  const auto end_with = [&](int64_t rows) {
    return is_head ? Slice{piece.member, piece.first, piece.first + rows}
                   : Slice{piece.member, piece.end - rows, piece.end};
  };
  int64_t low = (*members_)[piece.member].fewest_rows;
  int64_t high = piece.end - piece.first - low;  // What is left must make a block too.
  if (high < low || Weight(piece, measure) <= wanted) return piece;
  if (Weight(end_with(low), measure) > wanted) return end_with(low);
  while (low < high) {
    const int64_t middle = high - (high - low) / 2;
    if (Weight(end_with(middle), measure) <= wanted) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return end_with(low);
}

std::optional<Pool::Slice> Pool::Offer(const Slice& piece, int receiver, Measure measure,
                                       double wanted) const {
  const auto held = held_[receiver + 1].lower_bound({piece.member, 0});
  const bool must_join = (*members_)[piece.member].one_block_per_pserver &&
                         held != held_[receiver + 1].end() && held->first == piece.member;
  std::optional<Slice> best;
  std::tuple<double, bool, double> best_flaws;
  for (const bool is_head : {false, true}) {
    const bool joins = OwnerOf(piece.member, is_head ? piece.first - 1 : piece.end) == receiver;
    if (must_join && !joins) continue;
    const Slice slice = EndOf(piece, is_head, measure, wanted);
    // The better end disturbs the other measure less.
    const std::tuple flaws(std::max(Weight(slice, measure) - wanted, 0.0), !joins,
                           Weight(slice, measure == kMemory ? kTraffic : kMemory));
    if (best && flaws >= best_flaws) continue;
    best = slice;
    best_flaws = flaws;
  }
  return best;
}

void Pool::Move(const Slice& slice, int receiver) {
  const int member = slice.member;
  int64_t first = std::prev(pieces_[member].upper_bound(slice.first))->first;
  const Piece old = Remove(member, first);
  if (first < slice.first) Add(member, first, {slice.first, old.owner, old.home});
  if (slice.end < old.end) Add(member, slice.end, old);
  first = slice.first;
  int64_t end = slice.end;
  // Such a member's pieces are its blocks, so that taking an end never leaves two.
  if ((*members_)[member].one_block_per_pserver) {
    if (OwnerOf(member, first - 1) == receiver) {
      first = std::prev(pieces_[member].lower_bound(first))->first;
      Remove(member, first);
    }
    const auto next = pieces_[member].find(end);
    if (next != pieces_[member].end() && next->second.owner == receiver) {
      end = Remove(member, end).end;
    }
  }
  Add(member, first, {end, receiver, old.home});
}

}  // namespace blockmap
