// Evens out one measure of a pool by moving as little as it can.
#pragma once

#include <set>
#include <utility>
#include <vector>

#include "transpiler/planning/pool.h"

namespace blockmap {

// Memory moves as the coldest rows and traffic as the hottest, so each disturbs the other little.
class Leveller {
 public:
  // A pserver that bears no more than `tolerated`, or than `margin` times the level, is left alone.
  Leveller(Pool& pool, Pool::Measure measure, double margin, double tolerated);

  // Gives an owner to all rows that have none.
  void Adopt();
  // Brings the pservers above the cap down to the level, and those that `is_new` marks up to it.
  void Run(const std::vector<bool>& is_new = {});

 private:
  using Slice = Pool::Slice;

  double Load(int pserver) const { return pool_.loads(measure_)[pserver]; }
  double Weight(const Slice& slice) const { return pool_.Weight(slice, measure_); }
  void Move(const Slice& slice, int donor, int receiver);
  void Flow(const std::vector<bool>& is_new);
  // By how well they suit a move to `receiver`. Within a rank one is as good as another.
  std::vector<std::vector<Slice>> RankedPieces(int donor, int receiver) const;
  // These say whether anything moved.
  bool HandOver(int donor, int receiver);
  bool HandOverLeast(int donor, int receiver);
  bool Displace();

  Pool& pool_;
  const Pool::Measure measure_;
  const double level_;
  const double slack_;  // How far from the level a pserver may end, to save a cut.
  const double cap_;
  std::set<std::pair<double, int>> by_load_;
};

}  // namespace blockmap
