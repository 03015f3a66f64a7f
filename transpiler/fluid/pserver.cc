#include <algorithm>
#include <map>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "transpiler/fluid/emit.h"

namespace blockmap::fluid {
namespace {

constexpr int kStockThreads = 12;  // What stock's transpiler gives each kind of request.

// For each op, the earliest phase in which it may run if a phase's lanes run side by side.
std::vector<int> Phases(const Step& step) {
  const Dataflow flow(step.program);
  std::vector<int> phases(flow.op_count(), 0);
  std::vector<std::vector<int>> users_since_write(flow.var_count());
  for (int op = 0; op < flow.op_count(); ++op) {
    const auto follow = [&](int earlier) {
      const int wait = step.lanes[earlier] == step.lanes[op] ? 0 : 1;
      phases[op] = std::max(phases[op], phases[earlier] + wait);
    };
    for (const Dataflow::Read read : flow.reads(op)) {
      if (read.writer != Dataflow::kNone) follow(read.writer);
      users_since_write[read.var].push_back(op);
    }
    for (const int var : flow.writes(op)) {
      std::ranges::for_each(users_since_write[var], follow);
      users_since_write[var] = {op};
    }
  }
  return phases;
}

class PserverWriter {
 public:
  PserverWriter(const Wiring& wiring, int pserver, std::span<const Owned> owned, const Step& update)
      : wiring_(wiring),
        pserver_(pserver),
        owned_(owned),
        update_(update),
        program_(EmptyProgramLike(update.program)) {}

  // Stock runs neighbouring blocks side by side, and waits wherever their parent changes.
  void AddSyncStep() {
    std::vector<int> ranks(wiring_.of(pserver_).steps ? wiring_.map().trainers : 0);
    std::iota(ranks.begin(), ranks.end(), 0);
    Step step = CompleteStep(wiring_, pserver_, owned_, update_, ranks);
    const std::vector<int> phases = Phases(step);
    std::map<std::pair<int, int>, std::vector<size_t>> ops_by_phase_and_lane;
    for (size_t op = 0; op < phases.size(); ++op) {
      ops_by_phase_and_lane[{phases[op], step.lanes[op]}].push_back(op);
    }
    program_.top().vars = std::move(step.program.top().vars);
    for (const auto& [key, ops] : ops_by_phase_and_lane) {
      const int block = AddBlock(key.first % 2 == 0 ? 0 : blocks_.front());
      for (const size_t op : ops) {
        AppendOp(step.program, std::move(step.program.top().ops[op]), program_, block);
      }
    }
    for (const int rank : ranks) {
      for (const Var& var : Data(rank)) Accept(var);
      if (wiring_.of(pserver_).token) Accept(wiring_.Token(rank));
    }
  }

  // Stock runs one block for each message. Data is only kept; the trainer's token then runs the
  // whole update, so that schedules and tied parameters take one step for each step of a trainer.
  void AddAsyncSteps() {
    for (const Var& var : update_.program.top().vars) {
      if (var.persistable()) program_.top().vars.push_back(var);
    }
    for (int rank = 0; wiring_.of(pserver_).steps && rank < wiring_.map().trainers; ++rank) {
      for (const Var& var : Data(rank)) {
        const std::string kept = KeptName(wiring_, var.name);
        program_.top().vars.push_back(var.WithName(kept));
        const int block = AddBlockFor(var);
        OpWriter(program_.blocks[block]).Add("assign", {{"X", {var.name}}}, {kept});
      }
      Step step = CompleteStep(wiring_, pserver_, owned_, update_, std::span(&rank, 1));
      const int block = AddBlockFor(wiring_.Token(rank));
      // Declared in the block, temporaries are private to a run, whatever other trainers do.
      for (Var& var : step.program.top().vars) {
        if (!var.persistable()) program_.blocks[block].vars.push_back(std::move(var));
      }
      for (Op& op : step.program.top().ops) AppendOp(step.program, std::move(op), program_, block);
    }
  }

  Program Finish() && {
    if (blocks_.empty()) AddBlock(0);  // Stock needs one, which may be empty.
    Op serve{.type = "listen_and_serv",
             .inputs = {{"X", std::move(accepted_)}},
             .attrs = {StringAttr("endpoint", wiring_.map().pservers[pserver_]),
                       IntAttr("Fanin", wiring_.map().trainers),
                       IntAttr("distributed_mode", wiring_.sync() ? 0 : 1),
                       BlocksAttr("optimize_blocks", blocks_)}};
    if (wiring_.sync()) {
      // A request that comes early holds its thread until the barrier. Were none left to poll for
      // connections, a trainer that starts late could never reach that barrier.
      const int threads = std::max(kStockThreads, wiring_.map().trainers + 1);
      serve.SetAttr(IntAttr("rpc_send_thread_num", threads));
      serve.SetAttr(IntAttr("rpc_get_thread_num", threads));
    } else {
      // One thread, the default, takes all that is sent. So no two updates overlap.
      serve.SetAttr(StringsAttr("grad_to_block_id", block_of_message_));
    }
    program_.top().ops.push_back(std::move(serve));
    return std::move(program_);
  }

 private:
  // All that a trainer sends here, but for its token.
  std::vector<Var> Data(int rank) const {
    std::vector<Var> sent;
    for (const Var& fed : wiring_.of(pserver_).scalars) {
      if (wiring_.SendsScalars(rank)) sent.push_back(wiring_.Scalar(fed, rank));
    }
    for (const Owned& each : owned_) {
      sent.push_back(wiring_.Gradient(*each.variable, *each.block, rank));
    }
    return sent;
  }

  void Accept(const Var& sent) {
    accepted_.push_back(sent.name);
    program_.top().vars.push_back(sent);
  }

  int AddBlock(int parent) { return blocks_.emplace_back(program_.AddBlock(parent)); }

  int AddBlockFor(const Var& sent) {
    Accept(sent);
    const int block = AddBlock(0);
    block_of_message_.push_back(absl::StrCat(sent.name, ":", block));
    return block;
  }

  const Wiring& wiring_;
  const int pserver_;
  const std::span<const Owned> owned_;
  const Step& update_;
  Program program_;
  std::vector<std::string> accepted_;
  std::vector<int32_t> blocks_;
  std::vector<std::string> block_of_message_;
};

}  // namespace

Program MakePserver(const Wiring& wiring, int pserver, std::span<const Owned> owned,
                    const Step& update) {
  PserverWriter writer(wiring, pserver, owned, update);
  if (wiring.sync()) {
    writer.AddSyncStep();
  } else {
    writer.AddAsyncSteps();
  }
  return std::move(writer).Finish();
}

}  // namespace blockmap::fluid
