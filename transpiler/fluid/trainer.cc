#include "transpiler/fluid/emit.h"

namespace blockmap::fluid {
namespace {

// Adds one trainer's transfers to a copy of the model's main or startup program.
class TrainerWriter {
 public:
  TrainerWriter(const Wiring& wiring, int rank, Program program)
      : wiring_(wiring),
        map_(wiring.map()),
        rank_(rank),
        program_(std::move(program)),
        out_(pending_, program_.top().vars) {}

  void SendScalar(const Var& fed) {
    std::vector<std::string> endpoints = Endpoints([&](const Expectation& expected) {
      return std::ranges::find(expected.scalars, fed.name, &Var::name) != expected.scalars.end();
    });
    const std::string sent = out_.Declare(wiring_.Scalar(fed, rank_));
    out_.Add("assign", {{"X", {fed.name}}}, {sent});
    SendToEach(sent, endpoints);
  }

  void SendGradient(const Variable& variable) {
    std::vector<std::string> pieces;
    std::vector<std::string> endpoints;
    for (const Block& block : variable.blocks) {
      pieces.push_back(out_.Declare(wiring_.Gradient(variable, block, rank_)));
      endpoints.push_back(map_.pservers[block.pserver]);
    }
    const std::vector<Slot> gradient = {{"X", {variable.gradient}}};
    const std::vector<int64_t> rows = BlockRows(variable);
    if (pieces.size() == 1) {
      out_.Add("assign", gradient, pieces);
    } else if (variable.push_rows) {
      out_.Add("split_selected_rows", gradient, pieces, {LongsAttr("height_sections", rows)});
    } else {
      // split_byref copies nothing, but has no other kernel.
      out_.Add(variable.dtype == "float32" ? "split_byref" : "split", gradient, pieces,
               {IntsAttr("sections", std::vector<int32_t>(rows.begin(), rows.end()))});
    }
    out_.AddRpc("send", std::move(pieces), {}, StringsAttr("epmap", endpoints), rank_);
  }

  // Returns once every pserver has applied this trainer's step.
  void AwaitUpdate() {
    const std::vector<std::string> endpoints =
        Endpoints([](const Expectation& expected) { return expected.token; });
    const Var token = wiring_.Token(rank_);
    if (!endpoints.empty()) {
      SendToEach(out_.Constant(token.name, token.dtype(), {1}, 0), endpoints);
    }
    if (!wiring_.sync()) return;
    Barrier("send_barrier");
    // One at a time, since all replies go to one variable.
    for (const std::string& endpoint : endpoints) {
      out_.AddRpc("recv", {}, {token.name}, StringsAttr("epmap", std::span(&endpoint, 1)), rank_);
    }
  }

  void ReceiveParameters() {
    std::vector<std::string> blocks;
    std::vector<std::string> endpoints;
    for (const Variable& variable : map_.variables) {
      if (variable.pull_rows) continue;
      for (const Block& block : variable.blocks) {
        blocks.push_back(block.name);
        endpoints.push_back(map_.pservers[block.pserver]);
      }
    }
    if (!blocks.empty()) {
      out_.AddRpc("recv", {}, std::move(blocks), StringsAttr("epmap", endpoints), rank_);
    }
    if (wiring_.sync()) Barrier("fetch_barrier");
    for (const Variable& variable : map_.variables) {
      if (variable.pull_rows || variable.blocks.size() == 1) continue;
      std::vector<std::string> parts;
      for (const Block& block : variable.blocks) {
        parts.push_back(
            out_.Declare(TensorVar(block.name, TypeOf(variable), BlockShape(variable, block))));
      }
      out_.Add("concat", {{"X", std::move(parts)}}, {variable.name});
    }
  }

  // Lookups and their gradients read the table's shape. This gives it one, and no memory.
  void ShapeRemoteTables() {
    for (const Variable& table : map_.variables) {
      if (!table.pull_rows) continue;
      out_.Add("fake_init", {}, {table.name}, {LongsAttr("shape", table.shape)});
    }
  }

  // The ops written since the last call go ahead of the model's op `position`.
  void PlaceAt(size_t position) {
    for (Op& op : pending_) insertions_.emplace_back(position, std::move(op));
    pending_.clear();
  }

  Program Finish() {
    InsertOps(std::move(insertions_), program_);
    for (Op& op : program_.top().ops) {
      if (op.type == "distributed_lookup_table") op.SetAttr(IntAttr("trainer_id", rank_));
    }
    return std::move(program_);
  }

 private:
  template <typename Wanted>
  std::vector<std::string> Endpoints(const Wanted& wanted) const {
    std::vector<std::string> endpoints;
    for (int j = 0; j < std::ssize(map_.pservers); ++j) {
      if (wanted(wiring_.of(j))) endpoints.push_back(map_.pservers[j]);
    }
    return endpoints;
  }

  void SendToEach(const std::string& name, const std::vector<std::string>& endpoints) {
    out_.AddRpc("send", std::vector(endpoints.size(), name), {}, StringsAttr("epmap", endpoints),
                rank_);
  }

  void Barrier(const char* type) {
    const auto steps = [](const Expectation& expected) { return expected.steps; };
    out_.AddRpc(type, {}, {}, StringsAttr("endpoints", Endpoints(steps)), rank_);
  }

  const Wiring& wiring_;
  const BlockMap& map_;
  const int rank_;
  Program program_;
  std::vector<Op> pending_;
  OpWriter out_;
  std::vector<std::pair<size_t, Op>> insertions_;
};

}  // namespace

std::vector<ProgramPair> MakeTrainers(const Wiring& wiring, const Model& model) {
  const Dataflow flow(model.trainer);
  std::vector<ProgramPair> trainers;
  for (int rank = 0; rank < model.map.trainers; ++rank) {
    TrainerWriter step(wiring, rank, model.trainer);
    for (const std::string& fed : model.pushed_scalars) {
      if (wiring.SendsScalars(rank)) step.SendScalar(*flow.Declaration(fed));
    }
    step.PlaceAt(0);
    // Trainers work on copies, and no update starts before AwaitUpdate. So a gradient may leave
    // as soon as it is complete.
    for (const Variable& variable : model.map.variables) {
      if (variable.frozen()) continue;
      step.SendGradient(variable);
      step.PlaceAt(flow.LastWriter(flow.Find(variable.gradient)) + 1);
    }
    step.AwaitUpdate();
    step.ReceiveParameters();
    step.PlaceAt(model.ops_before_update);

    TrainerWriter startup(wiring, rank, model.trainer_startup);
    startup.ShapeRemoteTables();
    startup.ReceiveParameters();
    startup.PlaceAt(0);
    trainers.push_back({step.Finish(), startup.Finish()});
  }
  return trainers;
}

}  // namespace blockmap::fluid
