#include "tests/support/simulation.h"

#include <algorithm>
#include <limits>

namespace blockmap::test {
namespace {

using Health = Simulation::Process::Health;

bool Runs(const Simulation::Process* process) {
  return process != nullptr && process->health == Health::kRunning;
}

protocol::Logger LoggerOf(Simulation::Process& process) {
  return [&process](const std::string& message) { process.log += message + "\n"; };
}

void RunFirst(std::deque<std::function<void()>>& queue) {
  const std::function<void()> first = std::move(queue.front());
  queue.pop_front();
  first();
}

}  // namespace

Simulation::Simulation(const Plan& plan, const SimulationOptions& options)
    : plan_(plan), options_(options), dice_(options.seed), seated_(plan.map.trainers) {
  for (int index = 0; index < std::ssize(plan.pservers); ++index) AddPserver(index);
  for (int rank = 0; rank < map().trainers; ++rank) AddTrainer(rank);
}

void Simulation::AddPserver(int index) {
  Process& process = processes_.emplace_back(Process{absl::StrCat("pserver ", index)});
  Pserver& pserver = pservers_.emplace_back();
  const ProgramPair& programs = plan_.pservers[index];
  pserver.device =
      options_.on_gpu ? kernels::MakeGpuDevice(pserver.gpu, 256 << 10) : kernels::MakeCpuDevice(1);
  pserver.shard = update::Shard::Create(map(), index, programs.main, {.shareable = !dice_.OneIn(3)},
                                        *pserver.device)
                      .value();
  const auto initialize = [&] { return pserver.shard->Initialize(programs.startup, nullptr); };
  if (CheckpointOptions saving = options_.checkpoints; !saving.folder.empty()) {
    saving.memory_bytes = dice_.OneIn(2) ? 0 : int64_t{1} << 50;
    pserver.store = server::ShardStore::Open({saving, index, 1, initialize, LoggerOf(process)},
                                             *pserver.shard, disk_)
                        .value();
  } else {
    BLOCKMAP_CHECK(initialize().ok() && pserver.shard->MoveToDevice().ok());
  }
  pserver.log = PserverLog::Open(process.name, std::numeric_limits<int64_t>::max(), {}).value();
  const server::PserverSettings settings = {
      .job = options_.job,
      .index = index,
      .staleness = options_.staleness,
      .slice_elements = dice_.Size(16),
      .store = pserver.store.get(),
      .errands = &pserver,
      .take_request = [&] { return std::exchange(pserver.request, SaveRequest::kNone); }};
  pserver.machine = std::make_unique<server::PserverMachine>(settings, *pserver.shard, *pserver.log,
                                                             no_trace_, LoggerOf(process));
  process.machine = pserver.machine.get();
  process.memory = pserver.shard->arena_memory().descriptor();
  LetRedial(process);
  pserver.machine->Start();
  if (pserver.machine->needs_coordinator()) dials_.push_back({&process, 0});
}

void Simulation::AddTrainer(int rank) {
  Process& process = processes_.emplace_back(Process{absl::StrCat("trainer ", rank)});
  Trainer& trainer = *(seated_[rank] = &trainers_.emplace_back());
  trainer.process = &process;
  trainer.buffers = client::Buffers::Create(map(), !dice_.OneIn(3)).value();
  trainer.machine = std::make_unique<client::ClientMachine>(options_.job, map(), rank,
                                                            *trainer.buffers, LoggerOf(process));
  process.machine = trainer.machine.get();
  process.memory = trainer.buffers->descriptor();
  LetRedial(process);
  for (int index = 0; index < std::ssize(pservers_); ++index) dials_.push_back({&process, index});
}

void Simulation::LetRedial(Process& process) {
  process.machine->set_redial([this, &process](int index) { dials_.push_back({&process, index}); });
}

bool Simulation::DropALink(bool is_silent) {
  std::vector<Link*> whole;
  for (Link& link : links_) {
    if (link.can_drop() && !link.is_closed && !link.is_severed && !link.other->is_severed)
      whole.push_back(&link);
  }
  if (whole.empty()) return false;
  Link* const chosen = whole[dice_.Below(std::ssize(whole))];
  if (is_silent && dice_.OneIn(2)) return chosen->is_severed = true;
  for (Link* end : {chosen, chosen->other}) {
    end->is_severed = true;
    end->incoming.resize(dice_.Below(std::ssize(end->incoming) + 1));
    end->is_reset = !is_silent;
  }
  return true;
}

void Simulation::ListEvents() {
  using Kind = Event::Kind;
  events_.clear();
  size_t index = 0;
  for (const Process& process : processes_) {
    if (process.health == Health::kUnborn) events_.push_back({Kind::kStart, index});
    if (Runs(&process) && process.machine->HasWork()) events_.push_back({Kind::kWork, index});
    if (Runs(&process) && index < pservers_.size()) {
      if (!pservers_[index].errands.empty() && pservers_[index].busy >= options_.errand_time)
        events_.push_back({Kind::kErrand, index});
      if (!pservers_[index].reports.empty()) events_.push_back({Kind::kReport, index});
    }
    ++index;
  }
  std::erase_if(dials_, [](const Dial& dial) { return dial.is_done; });
  for (index = 0; index < dials_.size(); ++index) {
    if (Runs(dials_[index].from) && Runs(&processes_[dials_[index].pserver])) {
      events_.push_back({Kind::kConnect, index});
    }
  }
  index = 0;
  for (const Link& link : links_) {
    if (Runs(link.owner) && !link.is_closed) {
      if (link.is_sending) events_.push_back({Kind::kSend, index});
      if (!link.incoming.empty()) {
        events_.push_back({Kind::kReceive, index});
      } else if (link.other->is_severed ? link.is_reset : link.other->is_closed) {
        events_.push_back({Kind::kHangUp, index});
      }
    }
    ++index;
  }
}

bool Simulation::Step() {
  ListEvents();
  if (events_.empty()) return false;
  // Half of the choices favour one end of the list, which starves the other for a long while.
  const int64_t count = std::ssize(events_);
  const int64_t any = dice_.Below(count);
  Happen(events_[dice_.OneIn(2) ? any : std::min(any, dice_.Below(count))]);
  return true;
}

void Simulation::Settle() {
  while (Step()) {
  }
}

size_t Simulation::SomeOf(size_t bytes) {
  return dice_.OneIn(4) ? 1 + dice_.Below(static_cast<int64_t>(bytes)) : bytes;
}

void Simulation::Happen(const Event& event) {
  switch (event.kind) {
    case Event::Kind::kStart:
      processes_[event.index].health = Health::kRunning;
      processes_[event.index].born = now_;
      return;
    case Event::Kind::kWork:
      processes_[event.index].machine->Work();
      return AfterCall(processes_[event.index]);
    case Event::Kind::kErrand:
      pservers_[event.index].busy = {};
      return RunFirst(pservers_[event.index].errands);
    case Event::Kind::kReport:
      RunFirst(pservers_[event.index].reports);
      return AfterCall(processes_[event.index]);
    case Event::Kind::kConnect:
      dials_[event.index].is_done = true;
      Connect(dials_[event.index].from, dials_[event.index].pserver);
      return;
    default:
      break;
  }
  Link& link = links_[event.index];
  if (event.kind == Event::Kind::kSend) {
    size_t sent = 0;
    for (const protocol::Bytes piece : link.outbox.Peek(dice_.Size(20) + 64, dice_.Size(6))) {
      sent += piece.size();
      if (link.is_severed) continue;
      link.other->incoming.append(reinterpret_cast<const char*>(piece.data()), piece.size());
    }
    link.outbox.Consume(sent);
    return link.Flush();
  }
  if (event.kind == Event::Kind::kReceive) {
    const std::string bytes = link.incoming.substr(0, SomeOf(link.incoming.size()));
    link.incoming.erase(0, bytes.size());
    link.owner->machine->Received(link, protocol::BytesOf(bytes));
  } else {
    link.Close();
  }
  AfterCall(*link.owner);
}

Simulation::Link& Simulation::Connect(Process* from, int pserver) {
  Process& to = processes_[pserver];
  Link& caller = links_.emplace_back();
  Link& callee = links_.emplace_back();
  caller.owner = from;
  caller.other = &callee;
  callee.owner = &to;
  callee.other = &caller;
  if (from != nullptr && from->memory >= 0 && to.memory >= 0) {
    caller.memory = to.memory;
    callee.memory = from->memory;
  }
  to.machine->Opened(callee, std::nullopt);
  AfterCall(to);
  if (from != nullptr) {
    from->machine->Opened(caller, pserver);
    AfterCall(*from);
  }
  return caller;
}

Simulation::Link& Simulation::Intrude(int pserver) { return Connect(nullptr, pserver); }

void Simulation::AfterCall(Process& process) {
  for (bool has_lost = true; has_lost;) {
    process.machine->Flush();
    has_lost = false;
    for (Link& link : links_) {
      if (link.owner != &process || !link.is_closing || link.is_closed) continue;
      has_lost = link.is_closed = true;
      // A cancelled stream may lose what it had in flight.
      if (link.other->owner != nullptr && dice_.OneIn(2)) link.other->incoming.clear();
      process.machine->Lost(link, "its connection was closed");
    }
  }
  if (process.machine->is_over()) process.health = Health::kGone;
}

void Simulation::Tick() {
  const protocol::Duration period = processes_.front().machine->tick_period();
  now_ += period;
  for (Pserver& pserver : pservers_) {
    if (!pserver.errands.empty()) pserver.busy += period;
  }
  for (Process& process : processes_) {
    if (!Runs(&process)) continue;
    process.machine->Advance(now_ - process.born);
    AfterCall(process);
  }
}

bool Simulation::IsOver() const {
  return std::ranges::all_of(
      processes_, [](const Process& process) { return process.health > Health::kRunning; });
}

void Simulation::Kill(Process& process) {
  process.health = Health::kGone;
  for (Link& link : links_) link.is_closed |= link.owner == &process;
}

}  // namespace blockmap::test
