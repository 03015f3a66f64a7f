// A whole job on one thread: the real machines, with links and a clock that a seed controls.
#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "plan/plan.h"
#include "runtime/client/client_machine.h"
#include "runtime/server/pserver_machine.h"
#include "tests/support/emulated_gpu.h"
#include "tests/support/faulty_disk.h"
#include "tests/support/random_models.h"

namespace blockmap::test {

struct SimulationOptions {
  int seed = 0;
  std::optional<int64_t> staleness;
  bool on_gpu = false;  // Whether pservers have emulated GPUs.
  JobOptions job = {.connect_timeout = std::chrono::seconds(8),
                    .failure_timeout = std::chrono::seconds(1)};
  CheckpointOptions checkpoints;
  protocol::Duration errand_time{};  // Of each load, save and commit.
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
    bool can_drop() const override { return memory < 0; }

    Process* owner = nullptr;  // Null for a stranger.
    Link* other = nullptr;
    int memory = -1;
    bool is_sending = false;
    bool is_closing = false;
    bool is_closed = false;
    bool is_severed = false;  // Nothing more from this end arrives, not even that it has closed.
    bool is_reset = false;    // It is told that the other end is severed.
    std::string incoming;     // Sent by the other end, and not yet read.
  };

  // `plan` must outlive it. Every process starts at a moment that the seed decides.
  Simulation(const Plan& plan, const SimulationOptions& options);

  const BlockMap& map() const { return plan_.map; }
  Dice& dice() { return dice_; }
  protocol::Duration now() const { return now_; }
  // The pservers, and then the trainers.
  std::deque<Process>& processes() { return processes_; }
  Process& trainer_process(int rank) { return *seated_[rank]->process; }
  client::ClientMachine& client(int rank) { return *seated_[rank]->machine; }
  client::Buffers& buffers(int rank) { return *seated_[rank]->buffers; }
  server::PserverMachine& pserver(int index) { return *pservers_[index].machine; }
  std::deque<Link>& links() { return links_; }
  FaultyDisk& disk() { return disk_; }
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
  // Starts another process with that rank. The earlier one stays as it is.
  void AddTrainer(int rank);
  // Breaks one of the links over TCP, if there is any, and loses some of what is under way.
  bool DropALink(bool is_silent);
  // As a signal would.
  void Request(int pserver, SaveRequest request) { pservers_[pserver].request = request; }
  // A connection to a running pserver, whose bytes the test writes and reads itself.
  Link& Intrude(int pserver);

 private:
  // Errands and their reports are events like any other.
  struct Pserver final : server::Errands {
    void Run(std::function<void()> errand) override { errands.push_back(std::move(errand)); }
    void Report(std::function<void()> event) override { reports.push_back(std::move(event)); }

    std::deque<std::function<void()>> errands;
    std::deque<std::function<void()>> reports;
    protocol::Duration busy{};  // With the first errand.
    SaveRequest request = SaveRequest::kNone;
    EmulatedGpu gpu;
    std::unique_ptr<kernels::Device> device;
    std::unique_ptr<update::Shard> shard;
    std::unique_ptr<server::ShardStore> store;
    std::unique_ptr<PserverLog> log;
    std::unique_ptr<server::PserverMachine> machine;
  };
  struct Trainer {
    Process* process = nullptr;
    std::optional<client::Buffers> buffers;
    std::unique_ptr<client::ClientMachine> machine;
  };
  struct Dial {
    Process* from;
    int pserver;
    bool is_done = false;
  };
  struct Event {
    enum class Kind { kStart, kWork, kErrand, kReport, kConnect, kSend, kReceive, kHangUp } kind;
    size_t index;
  };

  void AddPserver(int index);
  void LetRedial(Process& process);
  void ListEvents();
  void Happen(const Event& event);
  Link& Connect(Process* from, int pserver);
  size_t SomeOf(size_t bytes);

  const Plan& plan_;
  const SimulationOptions options_;
  FaultyDisk disk_;
  Dice dice_;
  protocol::Duration now_{};
  Trace no_trace_;
  std::deque<Process> processes_;
  std::deque<Pserver> pservers_;
  std::deque<Trainer> trainers_;
  std::vector<Trainer*> seated_;  // By rank: the latest.
  std::deque<Link> links_;
  std::vector<Dial> dials_;
  std::vector<Event> events_;
};

}  // namespace blockmap::test
