// A whole job on one thread: the real machines, with links and a clock that a seed controls.
#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "runtime/client/client_machine.h"
#include "runtime/server/pserver_machine.h"
#include "tests/support/emulated_gpu.h"
#include "tests/support/random_models.h"
#include "transpiler/plan/plan.h"

namespace blockmap::test {

struct SimulationOptions {
  int seed = 0;
  std::optional<int64_t> staleness;
  bool on_gpu = false;  // Whether pservers have emulated GPUs.
  JobOptions job = {.connect_timeout = std::chrono::seconds(8),
                    .failure_timeout = std::chrono::seconds(1)};
};

// The seed also decides which pairs share memory, and how much a pserver updates at a time.
class Simulation {
 public:
  struct Process {
    enum class Health { kUnborn, kRunning, kStopped, kGone };

    std::string name;  // "trainer 1"
    protocol::Machine* machine = nullptr;
    int memory = -1;
    Health health = Health::kUnborn;
    protocol::Duration born{};
    std::string log;
  };

  // One end of a connection.
  class Link final : public protocol::Link {
   public:
    void Flush() override { is_sending = !outbox.empty(); }
    void Close() override { is_closing = true; }
    std::string address() const override { return "a caller"; }
    int peer_memory() const override { return memory; }

    Process* owner = nullptr;  // Null for a stranger.
    Link* other = nullptr;
    int memory = -1;
    bool is_sending = false;
    bool is_closing = false;
    bool is_closed = false;
    std::string incoming;  // Sent by the other end, and not yet read.
  };

  // `plan` must outlive it. Every process starts at a moment that the seed decides.
  Simulation(const Plan& plan, const SimulationOptions& options);

  const BlockMap& map() const { return plan_.map; }
  Dice& dice() { return dice_; }
  protocol::Duration now() const { return now_; }
  // The pservers, and then the trainers.
  std::deque<Process>& processes() { return processes_; }
  Process& trainer_process(int rank) { return processes_[pservers_.size() + rank]; }
  client::ClientMachine& client(int rank) { return *trainers_[rank].machine; }
  client::Buffers& buffers(int rank) { return *trainers_[rank].buffers; }
  server::PserverMachine& pserver(int index) { return *pservers_[index].machine; }
  EmulatedGpu& gpu(int pserver) { return pservers_[pserver].gpu; }

  // Lets one thing happen, out of all that could. False if nothing can until time passes.
  bool Step();
  void Settle();
  // Moves the clock on by one tick.
  void Tick();
  // Follows a call of a process's machine.
  void AfterCall(Process& process);
  bool IsOver() const;

  void Kill(Process& process);
  // A connection to a running pserver, whose bytes the test writes and reads itself.
  Link& Intrude(int pserver);

 private:
  struct Pserver {
    EmulatedGpu gpu;
    std::unique_ptr<kernels::Device> device;
    std::unique_ptr<update::Shard> shard;
    std::unique_ptr<PserverLog> log;
    std::unique_ptr<server::PserverMachine> machine;
  };
  struct Trainer {
    std::optional<client::Buffers> buffers;
    std::unique_ptr<client::ClientMachine> machine;
  };
  struct Dial {
    Process* from;
    int pserver;
    bool is_done = false;
  };
  struct Event {
    enum class Kind { kStart, kWork, kConnect, kSend, kReceive, kHangUp } kind;
    size_t index;
  };

  void ListEvents();
  void Happen(const Event& event);
  Link& Connect(Process* from, int pserver);
  size_t SomeOf(size_t bytes);

  const Plan& plan_;
  Dice dice_;
  protocol::Duration now_{};
  Trace no_trace_;
  std::deque<Process> processes_;
  std::deque<Pserver> pservers_;
  std::deque<Trainer> trainers_;
  std::deque<Link> links_;
  std::vector<Dial> dials_;
  std::vector<Event> events_;
};

}  // namespace blockmap::test
