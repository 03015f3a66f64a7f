#include <algorithm>
#include <cmath>
#include <map>

#include "absl/strings/numbers.h"
#include "base/text.h"
#include "plan/folder_layout.h"
#include "transpiler/verify/fluid.h"
#include "transpiler/verify/storage.h"

namespace blockmap::verify {
namespace {

bool DeclaredAlike(const Var& one, const Var& other) {
  return one.kind() == other.kind() && one.dtype() == other.dtype() &&
         std::ranges::equal(one.shape(), other.shape());
}

// Checks one pserver's step, which is the ops of its optimize blocks.
class ServerVerifier {
 public:
  ServerVerifier(const MapIndex& map, const Traffic& traffic, const PserverPrograms& programs)
      : map_(map),
        traffic_(traffic),
        main_(programs.main),
        pserver_(programs.pserver),
        serve_(main_.program().top().ops.front()),
        sync_(map.map->mode == Mode::kSync) {}

  void Run() {
    CheckSettings();
    CheckMessages();
    CheckValues();
    if (sync_) {
      CheckSideBySide();
    } else {
      FindTriggers();
      CheckWholeSteps();
    }
    CheckMerges();
  }

 private:
  void CheckSettings() const {
    const BlockMap& map = *map_.map;
    if (serve_.GetString("endpoint") != map.pservers[pserver_]) {
      main_.Fault("it listens on ", Quote(serve_.GetString("endpoint")), " instead of ",
                  Quote(map.pservers[pserver_]));
    }
    if (serve_.GetInt("Fanin") != map.trainers) {
      main_.Fault("it expects ", Counted(serve_.GetInt("Fanin"), "trainer"), " instead of ",
                  map.trainers);
    }
    if (serve_.GetInt("distributed_mode") != (sync_ ? 0 : 1)) {
      main_.Fault("it does not serve in ", Name(map.mode), " mode");
    }
    // Each trainer may keep a thread waiting for a barrier, and one must be left to listen.
    for (const char* threads : {"rpc_send_thread_num", "rpc_get_thread_num"}) {
      if (!sync_ || serve_.GetInt(threads, 1) > map.trainers) continue;
      main_.Fault("its ", threads, " is too low for ", Counted(map.trainers, "trainer"));
    }
  }

  void CheckMessages() {
    const std::span<const std::string> listed = serve_.Inputs("X");
    const absl::flat_hash_set<absl::string_view> accepted(listed.begin(), listed.end());
    for (const Message& message : traffic_.sent) {
      const std::string& name = message.var->name;
      last_sent_[message.rank] = name;
      if (!sent_.insert(name).second) main_.Fault(Quote(name), " is sent here more than once");
      if (!accepted.contains(name)) {
        main_.Fault("trainer ", message.rank, " sends ", Quote(name), ", which is not accepted");
      }
      CheckDeclaration(message);
    }
    for (const std::string& name : listed) {
      if (!sent_.contains(name)) main_.Fault(Quote(name), " is accepted, but no trainer sends it");
    }
    for (const Message& message : traffic_.fetched) CheckDeclaration(message);
    const int senders = main_.op_count() == 0 ? 0 : map_.map->trainers;
    if (std::ssize(last_sent_) != senders) {
      main_.Fault("it hears from ", Counted(std::ssize(last_sent_), "trainer"), " instead of ",
                  senders);
    }
  }

  void CheckDeclaration(const Message& message) const {
    const Var* var = main_.ExpectTensor(message.var->name);
    if (var == nullptr || DeclaredAlike(*var, *message.var)) return;
    main_.Fault(Quote(var->name), " has another type or shape than on trainer ", message.rank);
  }

  // `sum` takes selected rows that nothing has written as none, so only dense tensors count.
  void CheckValues() const {
    for (int position = 0; position < main_.op_count(); ++position) {
      ForEachArg(main_.op(position).inputs, [&](const std::string& name) {
        const Usage& usage = main_[name];
        if (usage.var == nullptr) return main_.Fault(Quote(name), " is not declared");
        // An op with sub-blocks lists among its inputs what those write.
        const bool written = usage.WrittenBefore(position) ||
                             (usage.WrittenBefore(position + 1) && HasSubBlocks(position));
        if (written || usage.var->persistable() || sent_.contains(name) ||
            (usage.var->is_sparse() && usage.writers.empty() && main_.op(position).type == "sum")) {
          return;
        }
        main_.Fault(main_.OpText(position), " reads ", Quote(name), ", which has no value yet");
      });
    }
  }

  bool HasSubBlocks(int position) const { return !main_.op(position).SubBlocks().empty(); }

  // Neighbouring blocks with one parent run at the same time, so none may write what another uses.
  void CheckSideBySide() const {
    const std::vector<OpBlock>& blocks = main_.program().blocks;
    std::vector<int> wave_of(blocks.size(), 0);
    int wave = 0;
    int parent = -1;
    for (const int block : serve_.SubBlocks()) {
      const int own_parent = blocks[block].header.parent_idx();
      if (std::exchange(parent, own_parent) != own_parent) ++wave;
      wave_of[block] = wave;
    }
    for (const Var& var : main_.program().top().vars) {
      const Usage& usage = main_[var.name];
      absl::flat_hash_map<int, int> writing_block;  // By wave.
      for (const int writer : usage.writers) {
        writing_block.emplace(wave_of[main_.block_at(writer)], main_.block_at(writer));
      }
      for (const Positions* users : {&usage.writers, &usage.readers}) {
        for (const int user : *users) {
          const auto found = writing_block.find(wave_of[main_.block_at(user)]);
          if (found == writing_block.end() || found->second == main_.block_at(user)) continue;
          main_.Fault(main_.OpText(user), " uses ", Quote(var.name), " while block ", found->second,
                      " writes it");
        }
      }
    }
  }

  void FindTriggers() {
    const std::vector<int> listed = serve_.SubBlocks();
    absl::flat_hash_set<int> unused(listed.begin(), listed.end());
    for (const std::string& entry : serve_.GetStrings("grad_to_block_id")) {
      const size_t colon = entry.find(':');
      int block = 0;
      if (colon == std::string::npos || !absl::SimpleAtoi(entry.substr(colon + 1), &block) ||
          unused.erase(block) == 0 ||
          !block_run_by_.emplace(entry.substr(0, colon), block).second) {
        main_.Fault(Quote(entry), " does not pair a message with a block of its own");
      }
    }
    for (const Message& message : traffic_.sent) {
      if (BlockRunBy(message.var->name) >= 0) continue;
      main_.Fault("no block runs when ", Quote(message.var->name), " arrives");
    }
  }

  int BlockRunBy(absl::string_view message) const {
    const auto found = block_run_by_.find(message);
    return found == block_run_by_.end() ? -1 : found->second;
  }

  // Each trainer's last message runs one whole update, and no other message runs any of it.
  void CheckWholeSteps() const {
    for (const Var& var : main_.program().top().vars) {
      const Positions& writers = main_[var.name].writers;
      if (!var.persistable() || writers.empty()) continue;
      absl::flat_hash_map<int, int64_t> writers_in;
      for (const int writer : writers) ++writers_in[main_.block_at(writer)];
      for (const auto& [rank, message] : last_sent_) {
        if (writers_in[BlockRunBy(message)] * std::ssize(last_sent_) == std::ssize(writers))
          continue;
        main_.Fault("the last message of trainer ", rank, " does not run one update of ",
                    Quote(var.name));
      }
    }
  }

  // The op that takes the message into the step, or -1. An async pserver works on a copy.
  int MergeOf(const Message& message) const {
    absl::string_view name = message.var->name;
    if (!sync_) {
      const Positions& copiers = main_[name].readers;
      if (copiers.size() != 1 || main_.op(copiers.front()).type != "assign" ||
          main_.block_at(copiers.front()) != BlockRunBy(name)) {
        return -1;
      }
      name = main_.op(copiers.front()).Output("Out");
    }
    const Positions& readers = main_[name].readers;
    if (readers.size() != 1) return -1;
    const Op& op = main_.op(readers.front());
    const bool in_own_step =
        sync_ || main_.block_at(readers.front()) == BlockRunBy(last_sent_.at(message.rank));
    const bool once = std::ranges::count(op.Inputs("X"), name) == 1;
    return op.type == "sum" && once && in_own_step ? readers.front() : -1;
  }

  void CheckMerges() const {
    absl::flat_hash_map<int64_t, int> merge_of_block;
    for (const Message& message : traffic_.sent) {
      if (message.block == Message::kNoBlock) continue;
      const Block& block = *map_.blocks[message.block].block;
      const Variable& variable = map_.VariableOf(message.block);
      const std::string gradient = absl::StrCat(variable.gradient, BlockSuffix(variable, block));
      const int merge = MergeOf(message);
      const auto [first, is_first] = merge_of_block.emplace(message.block, merge);
      if (merge < 0 || main_.op(merge).Output("Out") != gradient ||
          (sync_ && merge != first->second)) {
        main_.Fault(Quote(message.var->name), " is not summed, once, into ", Quote(gradient));
      } else if (is_first || !sync_) {
        CheckMerged(merge, gradient);
      }
    }
  }

  // What the op multiplies `gradient` by, if it is one that the transpiler put there to do so.
  std::optional<double> FactorOf(const Op& op, const std::string& gradient) const {
    constexpr int kDistRole = 8;
    if (op.GetInt("op_role") != kDistRole || op.Output("Out") != gradient) return std::nullopt;
    if (op.type == "scale") return op.GetFloat("scale");
    const int fill = main_[op.Input("Y")].last_writer();
    double operand = 0;
    if (fill < 0 || !absl::SimpleAtod(main_.op(fill).GetString("str_value"), &operand)) return 0;
    return op.type == "elementwise_div" ? 1 / operand : operand;
  }

  void CheckMerged(int merge, const std::string& gradient) const {
    const Positions& readers = main_[gradient].readers;
    const auto* reader = std::ranges::upper_bound(readers, merge);
    double factor = 1;
    for (; reader != readers.end(); ++reader) {
      const std::optional<double> next = FactorOf(main_.op(*reader), gradient);
      if (!next) break;
      factor *= *next;
    }
    const bool averages = sync_ && map_.map->loss_reduction == LossReduction::kMean;
    const double wanted = averages ? 1.0 / map_.map->trainers : 1;
    if (!(std::abs(factor / wanted - 1) < 1e-6)) {
      main_.Fault("the sum ", Quote(gradient), " is scaled by ", factor, " instead of ", wanted);
    }
    if (reader == readers.end() || (!sync_ && main_.block_at(*reader) != main_.block_at(merge))) {
      main_.Fault("the sum ", Quote(gradient), " is never used");
    }
  }

  const MapIndex& map_;
  const Traffic& traffic_;
  const ProgramIndex& main_;
  const int pserver_;
  const Op& serve_;
  const bool sync_;
  absl::flat_hash_set<absl::string_view> sent_;
  std::map<int, absl::string_view> last_sent_;  // By rank.
  absl::flat_hash_map<std::string, int> block_run_by_;
};

}  // namespace

void VerifyFluidPservers(const Plan& plan, const MapIndex& map, const std::vector<Traffic>& traffic,
                         Faults& faults) {
  StorageVerifier storage(map);
  for (int j = 0; j < std::ssize(plan.pservers) && !faults.full(); ++j) {
    const std::string stem = PserverStem(j);
    const std::vector<Op>& top = plan.pservers[j].main.top().ops;
    if (top.size() != 1 || top.front().type != "listen_and_serv" ||
        top.front().SubBlocks().empty()) {
      faults.Add(ProgramFileName(stem), "its top block is not one listen_and_serv with blocks");
      continue;
    }
    const PserverPrograms programs = {
        j, ProgramIndex(stem, plan.pservers[j].main, top.front().SubBlocks(), faults),
        ProgramIndex(stem + kStartupSuffix, plan.pservers[j].startup, faults),
        plan.map.mode == Mode::kSync ? 1 : plan.map.trainers};
    programs.main.ExpectOwnOpsAmong({});
    storage.Add(programs);
    ServerVerifier(map, traffic[j], programs).Run();
  }
  storage.Finish(faults);
}

}  // namespace blockmap::verify
