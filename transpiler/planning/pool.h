// Variables that are spread together, as pieces that pservers can hand to each other.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "transpiler/planning/cuts.h"
#include "transpiler/planning/heat.h"

namespace blockmap {

// A variable, or whole variables that stay together, as one row.
struct Member {
  int64_t rows = 1;
  int64_t row_elements = 1;
  int64_t fewest_rows = 1;  // Of a block.
  bool one_block_per_pserver = false;
  Heat heat;
};

class Pool {
 public:
  enum Measure { kMemory, kTraffic };  // Elements, and the heat's unit.
  using Loads = std::vector<double>;   // By pserver.

  // Rows that lie in one piece, and are all of it or one of its ends.
  struct Slice {
    int member = 0;
    int64_t first = 0;
    int64_t end = 0;
  };

  // `members` must outlive it. `base` is what the pservers bear besides, by measure.
  Pool(const std::vector<Member>& members, const std::vector<std::vector<Cut>>& cuts,
       std::array<Loads, 2> base);

  int pservers() const { return static_cast<int>(loads_[kMemory].size()); }
  const Loads& loads(Measure measure) const { return loads_[measure]; }
  // What the pservers would be filled to if all rows that can be divided flowed like water.
  double Level(Measure measure) const;
  std::vector<Cut> CutsOf(int member) const;

  std::vector<Slice> PiecesOf(int pserver) const;  // Or of kNobody.
  // Who had the piece at first.
  int HomeOf(const Slice& piece) const { return pieces_[piece.member].at(piece.first).home; }
  double Weight(const Slice& slice, Measure measure) const;
  // The weight of the lightest block that the piece can give.
  double Grain(const Slice& piece, Measure measure) const;

  // What `receiver` may take of `piece`: the most that weighs no more than `wanted`, or else the
  // least. Nothing if it would then have two blocks where it may have one.
  std::optional<Slice> Offer(const Slice& piece, int receiver, Measure measure,
                             double wanted) const;
  void Move(const Slice& slice, int receiver);

 private:
  struct Piece {
    int64_t end = 0;
    int owner = kNobody;
    int home = kNobody;
  };

  void AddByHeat(int member, int64_t first, const Piece& piece);
  void Add(int member, int64_t first, const Piece& piece);
  Piece Remove(int member, int64_t first);
  int OwnerOf(int member, int64_t row) const;
  Slice EndOf(const Slice& piece, bool is_head, Measure measure, double wanted) const;

  const std::vector<Member>* members_;
  std::array<Loads, 2> base_;
  std::array<Loads, 2> loads_;
  std::vector<std::map<int64_t, Piece>> pieces_;         // By member, then by first row.
  std::vector<std::set<std::pair<int, int64_t>>> held_;  // By owner + 1: members and first rows.
};

}  // namespace blockmap
