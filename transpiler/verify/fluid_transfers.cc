#include "transpiler/verify/fluid_transfers.h"

#include <algorithm>

#include "base/text.h"

namespace blockmap::verify {
namespace {

bool IsBarrier(const Op& op) { return op.type == "send_barrier" || op.type == "fetch_barrier"; }

bool IsRpc(const Op& op) {
  return IsBarrier(op) || op.type == "send" || op.type == "recv" ||
         op.type == "distributed_lookup_table";
}

}  // namespace

FluidTransfers::FluidTransfers(const ProgramIndex& program, const PserverAt& pserver_at, int rank)
    : program_(program), pserver_at_(pserver_at) {
  for (const OpBlock& block : std::span(program.program().blocks).subspan(1)) {
    if (std::ranges::none_of(block.ops, IsRpc)) continue;
    program.Fault("sub-block ", block.header.idx(),
                  " talks to pservers, and may run any number of times");
  }
  for (int position = 0; position < program.op_count(); ++position) {
    const Op& op = program.op(position);
    if (IsRpc(op) && op.GetInt("trainer_id") != rank) {
      program.Fault(program.OpText(position), " speaks for trainer ", op.GetInt("trainer_id"));
    }
    if (op.type == "send") Note(position, op.Inputs("X"), sends_);
    if (op.type == "recv") Note(position, op.Outputs("Out"), receives_);
    if (IsBarrier(op)) barriers_.push_back(position);
  }
  if (!sends_.empty() && !receives_.empty() &&
      receives_.front().position < sends_.back().position) {
    program.Fault(Quote(sends_.back().var->name), " is sent after ",
                  program.OpText(receives_.front().position));
  }
}

std::vector<int> FluidTransfers::Pservers(int position, absl::string_view attr) const {
  std::vector<int> pservers;
  for (const std::string& endpoint : program_.op(position).GetStrings(attr)) {
    if (const auto found = pserver_at_.find(endpoint); found != pserver_at_.end()) {
      pservers.push_back(found->second);
    } else {
      program_.Fault(program_.OpText(position), " names the endpoint ", Quote(endpoint),
                     ", which is not in the map");
    }
  }
  return pservers;
}

void FluidTransfers::Note(int position, std::span<const std::string> names,
                          std::vector<Transfer>& into) const {
  const std::vector<int> pservers = Pservers(position, "epmap");
  if (pservers.size() != names.size()) {
    return program_.Fault(program_.OpText(position), " has ",
                          Counted(std::ssize(pservers), "pserver"), " for ",
                          Counted(std::ssize(names), "variable"));
  }
  for (size_t i = 0; i < names.size(); ++i) {
    if (const Var* var = program_.ExpectTensor(names[i])) {
      into.push_back({var, position, pservers[i]});
    }
  }
}

void FluidTransfers::ExpectBarrier(absl::string_view type, const std::set<int>* pservers) const {
  std::vector<int> found = barriers_;
  std::erase_if(found, [&](int position) { return program_.op(position).type != type; });
  if (const size_t wanted = pservers == nullptr ? 0 : 1; found.size() != wanted) {
    return program_.Fault("it has ", Counted(std::ssize(found), absl::StrCat(type, " op")),
                          " instead of ", wanted);
  }
  if (pservers == nullptr) return;
  const int barrier = found.front();
  std::vector<int> reached = Pservers(barrier, "endpoints");
  std::ranges::sort(reached);
  if (!std::ranges::equal(reached, *pservers)) {
    program_.Fault(program_.OpText(barrier),
                   " does not name, once each, the pservers that this trainer sends to");
  }
  if (!sends_.empty() && sends_.back().position > barrier) {
    program_.Fault(Quote(sends_.back().var->name), " is sent after ", program_.OpText(barrier));
  }
  const bool ends_sends = type == "send_barrier";
  for (const Transfer& receive : receives_) {
    if ((receive.position > barrier) == ends_sends) continue;
    return program_.Fault(Quote(receive.var->name), " is received ",
                          ends_sends ? "before " : "after ", program_.OpText(barrier));
  }
}

}  // namespace blockmap::verify
