// A whole job on one thread: the real nodes, with links, tasks and a clock that a seed controls.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "plan/plan.h"
#include "runtime/client/trainer_node.h"
#include "runtime/pserver/pserver_node.h"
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
  bool replaces_trainers = false;
  // The plan of a map that a migration leads to. It must outlive the simulation.
  std::function<const Plan&(const BlockMap& map)> find_plan;
  connection::Duration disk_time{};  // Of each job that works on the disk.
};

// The seed also decides which pairs share memory, and how much a pserver updates at a time. What a
// transport does without the lock is an event of its own here, so anything may come in between:
// reading a payload, writing one, and running a task.
class Simulation {
 public:
  struct Process final : Reporter {
    enum class Health { kUnborn, kRunning, kStopped, kGone };

    explicit Process(ProcessId id) : id(id), name(id.Name()) {}
    void Info(absl::string_view message) override { absl::StrAppend(&log, message, "\n"); }
    void Warning(absl::string_view message) override { Info(absl::StrCat("warning: ", message)); }
    void MapInForce(absl::string_view line) override { epochs.emplace_back(line); }

    const ProcessId id;
    const std::string name;
    connection::Node* node = nullptr;
    int memory = -1;
    Health health = Health::kUnborn;
    connection::Duration born{};
    std::string log;
    std::vector<std::string> epochs;  // Its log's lines of those after the first.
    std::map<int, int> lines;         // To the indexes of the pservers that it has dialed.
    int island = 0;                   // Nothing passes between two, until they are one again.
    bool is_choked = false;           // Its TCP links carry a handshake, and lose all that follows.
  };

  // One end of a connection.
  class Link final : public connection::Link {
   public:
    void Flush() override { is_sending = true; }
    void Close() override { is_closing = true; }
    std::string address() const override { return "a caller"; }
    int peer_memory() const override { return memory ? memory->get() : -1; }
    bool can_drop() const override { return !is_local; }

    Process* owner = nullptr;  // Null for a stranger.
    Link* other = nullptr;
    bool is_local = false;
    std::optional<FileDescriptor> memory;
    bool is_sending = false;
    bool is_closing = false;
    bool is_closed = false;
    bool is_severed = false;  // Nothing more from this end arrives, not even that it has closed.
    bool is_reset = false;    // It is told that the other end is severed.
    std::string incoming;     // Sent by the other end, and not yet read.

    std::span<const wire::Bytes> peeked;
    std::string read;
    wire::Bytes undecoded;  // Of `read`.
    std::vector<wire::Copy> copies;
  };

  // `plan` must outlive it. Every process starts at a moment that the seed decides.
  Simulation(const Plan& plan, const SimulationOptions& options);

  const BlockMap& map() const { return plan_.map; }
  Dice& dice() { return dice_; }
  connection::Duration now() const { return now_; }
  // The pservers, then the trainers, and then all that were added.
  std::deque<Process>& processes() { return processes_; }
  Process& trainer_process(int rank) { return *current_[rank]->process; }
  client::TrainerNode& client(int rank) { return *current_[rank]->node; }
  client::Buffers& buffers(int rank) { return *current_[rank]->buffers; }
  const BlockMap& map_of(int rank) { return current_[rank]->map; }
  // These three are of the latest process with that index.
  pserver::PserverNode& pserver(int index) { return *latest_[index]->node; }
  server::Server& server(int index) { return *pserver(index).share()->server; }
  Process* pserver_process(int index) {
    return index < std::ssize(latest_) && latest_[index] != nullptr ? latest_[index]->process
                                                                    : nullptr;
  }
  std::deque<Link>& links() { return links_; }
  FaultyDisk& disk() { return disk_; }
  EmulatedGpu& gpu(int pserver) { return pservers_[pserver].gpu; }

  // Lets one thing happen, out of all that could. False if nothing can until time passes.
  bool Step();
  void Settle();
  // Moves the clock on by one tick.
  void Tick();
  // Follows a call of a process's node.
  void AfterCall(Process& process);
  bool IsOver() const;

  void Kill(Process& process);
  // Starts another process with that rank. The earlier one stays as it is.
  void AddTrainer(int rank);
  // Starts a pserver that waits to join, at the endpoint that plans give its index.
  void AddJoiner(int index);
  // Breaks one of the links over TCP, if there is any, and loses some of what is under way.
  bool DropALink(bool is_silent);
  // As a signal would.
  void Request(int pserver, SaveRequest request) { latest_[pserver]->request = request; }
  // A connection to a running pserver, whose bytes the test writes and reads itself.
  Link& Intrude(int pserver);

 private:
  struct Pserver final : BackgroundExecutor {
    void Run(std::function<void()> job) override { jobs.push_back(std::move(job)); }
    void Post(std::function<void()> event) override { posted.push_back(std::move(event)); }

    Process* process = nullptr;
    std::deque<std::function<void()>> jobs;
    std::deque<std::function<void()>> posted;
    connection::Duration busy{};  // With the first job.
    SaveRequest request = SaveRequest::kNone;
    bool shares_memory = false;
    std::optional<FileDescriptor> offered;
    std::vector<std::weak_ptr<coordinator::CheckpointFolder>> folders;
    EmulatedGpu gpu;
    std::unique_ptr<PserverLog> log;
    std::unique_ptr<pserver::PserverNode> node;
  };
  struct Trainer {
    Process* process = nullptr;
    BlockMap map;
    std::optional<client::Buffers> buffers;
    std::unique_ptr<client::TrainerNode> node;
  };
  struct Dial {
    Process* from;
    int line;
    int pserver;
    bool is_patient;
    connection::Duration not_before{};
    bool is_done = false;
  };
  struct StartedTask {
    Process* process;
    connection::Task* task;
    bool has_run = false;
  };
  struct Event {
    void (Simulation::*happen)(size_t index);
    size_t index;
  };

  void AddPserver(int index, bool joins);
  std::unique_ptr<pserver::Share> MakeShare(const Plan& plan, Pserver& pserver, bool is_first);
  void LetDial(Process& process);
  Link& Connect(Process* from, int line, int pserver);
  void ListEvents();
  void ListEventsOfLink(size_t index);

  // The events. Each takes an index into the processes, tasks, dials or links.
  void Start(size_t process);
  void RunBackgroundJob(size_t pserver);
  void TakePosted(size_t pserver);
  void AdvanceTask(size_t task);
  void CompleteDial(size_t dial);
  void Send(size_t link);
  void Receive(size_t link);
  void Lose(size_t link);

  const Plan& plan_;
  const SimulationOptions options_;
  FaultyDisk disk_;
  Dice dice_;
  connection::Duration now_{};
  Trace no_trace_;
  std::deque<Process> processes_;
  std::deque<Pserver> pservers_;
  std::vector<Pserver*> latest_;  // By index.
  std::deque<Trainer> trainers_;
  std::vector<Trainer*> current_;  // By rank: the latest.
  std::deque<Link> links_;
  std::vector<size_t> open_links_;
  std::vector<Dial> dials_;
  std::vector<StartedTask> tasks_;
  std::vector<Event> events_;
};

}  // namespace blockmap::test
