// Checks reductions: on each pserver their order, and across pservers that all agree on them.
#pragma once

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "transpiler/verify/storage.h"

namespace blockmap::verify {

class TotalsVerifier {
 public:
  explicit TotalsVerifier(const MapIndex& map) : map_(map) {}

  // Takes the pservers in order. Their programs outlive this object.
  void Add(const PserverPrograms& programs, const BlockOf& block_of);
  // Checks what only all pservers together can show.
  void Finish(Faults& faults) const;

 private:
  struct Stage {
    int first_pserver = 0;
    int64_t participants = 0;  // As its first op says.
    int64_t ops = 0;
    absl::string_view shared_total;  // Empty if each total stays on one pserver.
  };
  struct Total {
    int first_pserver = 0;
    int64_t stage = 0;
    int64_t id = 0;
    bool has_part = false;
  };
  // The parts that one variable, or something cut with it, adds to one total.
  struct Parts {
    int variable = 0;
    std::vector<std::pair<int64_t, int>> copies;  // A block and the pserver that adds it.
  };

  void AddStage(const PserverPrograms& programs, int position);
  void AddTotal(const PserverPrograms& programs, int position, const std::string& name,
                int64_t stage, int64_t id);
  void AddReduction(const PserverPrograms& programs, int position, const BlockOf& block_of);
  void CheckStage(int64_t number, const Stage& stage, Faults& faults) const;
  void CheckParts(absl::string_view total, const Parts& parts, Faults& faults) const;

  const MapIndex& map_;
  // Ordered, so that faults come in the same order every time.
  std::map<int64_t, Stage> stages_;
  std::map<absl::string_view, Total> totals_;
  std::map<std::pair<absl::string_view, absl::string_view>, Parts> parts_;  // By total and whole.
  absl::flat_hash_map<std::pair<int64_t, int64_t>, absl::string_view> names_;  // By stage and id.
};

}  // namespace blockmap::verify
