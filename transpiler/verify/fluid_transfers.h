// Reads the RPC ops of one fluid-1.8 trainer program, and checks their order.
#pragma once

#include <set>
#include <vector>

#include "transpiler/verify/map_index.h"
#include "transpiler/verify/program_index.h"

namespace blockmap::verify {

using PserverAt = absl::flat_hash_map<absl::string_view, int>;  // By endpoint.

// One argument of a send or a recv.
struct Transfer {
  const Var* var = nullptr;
  int position = 0;
  int pserver = 0;
};

class FluidTransfers {
 public:
  // Leaves out, after a fault, what is undeclared or goes to no pserver of the map.
  FluidTransfers(const ProgramIndex& program, const PserverAt& pserver_at, int rank);

  const std::vector<Transfer>& sends() const { return sends_; }
  const std::vector<Transfer>& receives() const { return receives_; }

  // Expects one barrier of this type, for exactly `pservers`, or none if those are null. Sends come
  // before either barrier, and receives between the two.
  void ExpectBarrier(absl::string_view type, const std::set<int>* pservers) const;

 private:
  std::vector<int> Pservers(int position, absl::string_view attr) const;
  void Note(int position, std::span<const std::string> names, std::vector<Transfer>& into) const;

  const ProgramIndex& program_;
  const PserverAt& pserver_at_;
  std::vector<Transfer> sends_;
  std::vector<Transfer> receives_;
  std::vector<int> barriers_;
};

}  // namespace blockmap::verify
