#include "tests/support/simulation.h"

#include <unistd.h>

#include <algorithm>
#include <limits>

#include "base/log.h"

namespace blockmap::test {
namespace {

bool Runs(const Simulation::Process* process) {
  return process != nullptr && process->health == Simulation::Process::Health::kRunning;
}

std::function<void()> TakeFirst(std::deque<std::function<void()>>& queue) {
  std::function<void()> first = std::move(queue.front());
  queue.pop_front();
  return first;
}

}  // namespace

Simulation::Simulation(const Plan& plan, const SimulationOptions& options)
    : plan_(plan), options_(options), dice_(options.seed), current_(plan.map.trainers) {
  for (int index = 0; index < std::ssize(plan.pservers); ++index) AddPserver(index, false);
  for (int rank = 0; rank < map().trainers; ++rank) AddTrainer(rank);
}

std::unique_ptr<pserver::Share> Simulation::MakeShare(const Plan& plan, Pserver& pserver,
                                                      bool is_first) {
  Process& process = *pserver.process;
  const int index = process.id.index;
  const ProgramPair& programs = plan.pservers[index];
  auto share = std::make_unique<pserver::Share>();
  share->map = plan.map;
  share->device =
      options_.on_gpu ? kernels::MakeGpuDevice(pserver.gpu, 256 << 10) : kernels::MakeCpuDevice(1);
  share->shard =
      update::Shard::Create(share->map, index, programs.main,
                            {.shareable = pserver.shares_memory, .startup = &programs.startup},
                            *share->device)
          .value();
  const auto initialize = [&shard = *share->shard, &programs] {
    return shard.Initialize(programs.startup, nullptr);
  };
  CheckpointOptions saving = options_.checkpoints;
  if (saving.folder.empty()) {
    CHECK(!is_first || (initialize().ok() && share->shard->MoveToDevice().ok()));
    return share;
  }
  saving.memory_bytes = dice_.OneIn(2) ? 0 : int64_t{1} << 50;
  share->folder =
      is_first && index == 0
          ? coordinator::CheckpointFolder::Claim(saving, share->map, disk_, process).value()
          : std::make_unique<coordinator::CheckpointFolder>(saving, share->map, disk_, process);
  pserver.folders.push_back(share->folder);
  share->files = std::make_unique<server::ShardFiles>(
      server::ShardFiles::Settings{saving, index, 1, initialize}, *share->shard, disk_, process);
  return share;
}

void Simulation::AddPserver(int index, bool joins) {
  Process& process = processes_.emplace_back(ProcessId::Pserver(index));
  Pserver& pserver = pservers_.emplace_back();
  pserver.process = &process;
  pserver.shares_memory = !dice_.OneIn(3);
  if (index >= std::ssize(latest_)) latest_.resize(index + 1);
  latest_[index] = &pserver;
  std::optional<pserver::Charter> charter;
  std::unique_ptr<pserver::Share> share;
  const auto offer = [&](int descriptor) {
    if (descriptor < 0) return;
    pserver.offered.emplace(dup(descriptor));
    process.memory = pserver.offered->get();
  };
  if (joins) {
    if (pserver.shares_memory) offer(Mapping::Shareable(0).value().descriptor());
  } else {
    share = MakeShare(plan_, pserver, true);
    offer(share->shard->arena_memory().descriptor());
    charter = {.first_layout = map().fingerprint,
               .trainers = map().trainers,
               .keeps_checkpoints = share->files != nullptr,
               .replaces_trainers = options_.replaces_trainers};
  }
  pserver.log = PserverLog::Open(process.name, std::numeric_limits<int64_t>::max(), {}).value();
  const pserver::PserverSettings settings = {
      .job = options_.job,
      .index = index,
      .staleness = options_.staleness,
      .slice_elements = dice_.Size(16),
      .background = &pserver,
      .make_share =
          [&](const BlockMap& next, const pserver::Charter& /*charter*/, bool /*is_resize*/) {
            return MakeShare(options_.find_plan(next), pserver, false);
          },
      .offer_memory = offer,
      .take_save_request = [&] { return std::exchange(pserver.request, SaveRequest::kNone); }};
  pserver.node = std::make_unique<pserver::PserverNode>(
      settings, std::move(charter), std::move(share), *pserver.log, no_trace_, process);
  process.node = &pserver.node->node();
  LetDial(process);
  pserver.node->Begin();
}

void Simulation::AddJoiner(int index) { AddPserver(index, true); }

void Simulation::AddTrainer(int rank) {
  Process& process = processes_.emplace_back(ProcessId::Trainer(rank));
  Trainer& trainer = *(current_[rank] = &trainers_.emplace_back());
  trainer.process = &process;
  trainer.map = map();
  trainer.buffers = client::Buffers::Create(trainer.map, !dice_.OneIn(3)).value();
  trainer.node = std::make_unique<client::TrainerNode>(
      client::TrainerNode::Settings{options_.job, rank}, trainer.map, *trainer.buffers, process);
  process.node = &trainer.node->node();
  process.memory = trainer.buffers->descriptor();
  LetDial(process);
  trainer.node->DialPservers();
}

void Simulation::LetDial(Process& process) {
  process.node->set_dialing(
      [this, &process](int line, int pserver, const std::string& /*endpoint*/, bool is_patient) {
        process.lines[line] = pserver;
        dials_.push_back({&process, line, pserver, is_patient});
      },
      [this, &process](int line) {
        dials_.push_back({&process, line, process.lines[line], true});
      });
}

bool Simulation::DropALink(bool is_silent) {
  std::vector<Link*> whole;
  for (Link& link : links_) {
    if (link.can_drop() && !link.is_closed && !link.is_severed && !link.other->is_severed) {
      whole.push_back(&link);
    }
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

void Simulation::ListEventsOfLink(size_t index) {
  const Link& link = links_[index];
  if (!Runs(link.owner) || link.is_closed) return;
  if (!link.peeked.empty() || (link.is_sending && !link.is_closing)) {
    events_.push_back({&Simulation::Send, index});
  }
  const bool is_cut =
      link.other->owner != nullptr && link.other->owner->island != link.owner->island;
  const bool has_hung_up =
      !is_cut && (link.other->is_severed ? link.is_reset : link.other->is_closed);
  if (!link.copies.empty() || (!link.incoming.empty() && !link.is_closing && !is_cut)) {
    events_.push_back({&Simulation::Receive, index});
  } else if ((link.is_closing || has_hung_up) && link.peeked.empty()) {
    events_.push_back({&Simulation::Lose, index});
  }
}

void Simulation::ListEvents() {
  events_.clear();
  for (size_t index = 0; index < processes_.size(); ++index) {
    const Process& process = processes_[index];
    if (process.health == Process::Health::kUnborn) events_.push_back({&Simulation::Start, index});
  }
  for (size_t index = 0; index < pservers_.size(); ++index) {
    const Pserver& pserver = pservers_[index];
    if (!Runs(pserver.process)) continue;
    if (!pserver.jobs.empty() && pserver.busy >= options_.disk_time) {
      events_.push_back({&Simulation::RunBackgroundJob, index});
    }
    if (!pserver.posted.empty()) events_.push_back({&Simulation::TakePosted, index});
  }
  for (size_t index = 0; index < tasks_.size(); ++index) {
    if (Runs(tasks_[index].process)) events_.push_back({&Simulation::AdvanceTask, index});
  }
  std::erase_if(dials_, [](const Dial& dial) {
    return dial.is_done || !dial.from->node->WantsLine(dial.line);
  });
  for (size_t index = 0; index < dials_.size(); ++index) {
    const Dial& dial = dials_[index];
    const Process* const to = pserver_process(dial.pserver);
    const bool answers = to == nullptr || (to->island == dial.from->island &&
                                           to->health != Process::Health::kStopped);
    if (Runs(dial.from) && answers && (Runs(to) || now_ >= dial.not_before)) {
      events_.push_back({&Simulation::CompleteDial, index});
    }
  }
  std::erase_if(open_links_, [&](size_t index) { return links_[index].is_closed; });
  for (const size_t index : open_links_) ListEventsOfLink(index);
}

bool Simulation::Step() {
  ListEvents();
  if (events_.empty()) return false;
  // Half of the choices favour one end of the list, which starves the other for a long while.
  const int64_t count = std::ssize(events_);
  const int64_t any = dice_.Below(count);
  const Event event = events_[dice_.OneIn(2) ? any : std::min(any, dice_.Below(count))];
  (this->*event.happen)(event.index);
  return true;
}

void Simulation::Settle() {
  while (Step()) {
  }
}

void Simulation::Start(size_t process) {
  processes_[process].health = Process::Health::kRunning;
  processes_[process].born = now_;
  AfterCall(processes_[process]);
}

void Simulation::RunBackgroundJob(size_t pserver) {
  pservers_[pserver].busy = {};
  TakeFirst(pservers_[pserver].jobs)();
}

void Simulation::TakePosted(size_t pserver) {
  const std::function<void()> event = TakeFirst(pservers_[pserver].posted);
  if (!pservers_[pserver].process->node->outcome()) event();
  AfterCall(*pservers_[pserver].process);
}

void Simulation::AdvanceTask(size_t task) {
  const StartedTask started = tasks_[task];
  if (!std::exchange(tasks_[task].has_run, true)) {
    started.task->Run();
    if (dice_.OneIn(3)) return;
  }
  tasks_.erase(tasks_.begin() + static_cast<ptrdiff_t>(task));
  started.task->Finish();
  AfterCall(*started.process);
}

void Simulation::CompleteDial(size_t dial) {
  const Dial call = dials_[dial];
  const bool listens = Runs(pserver_process(call.pserver));
  dials_[dial].is_done = listens || !call.is_patient;
  dials_[dial].not_before = now_ + call.from->node->tick_period();
  if (listens) {
    Connect(call.from, call.line, call.pserver);
    return;
  }
  call.is_patient ? call.from->node->NobodyListens(call.line)
                  : call.from->node->DialFailed(call.line, "nobody listens");
  AfterCall(*call.from);
}

void Simulation::Send(size_t link) {
  Link& end = links_[link];
  if (end.peeked.empty()) {
    end.peeked = end.Peek(dice_.Size(20) + 64, dice_.Size(6));
    if (!end.peeked.empty() && dice_.OneIn(4)) return;
  }
  // A link that resumes a connection belongs to a stranger until it has been answered.
  end.is_severed |= end.owner->is_choked && end.can_drop() &&
                    end.connection().state() == connection::Connection::State::kMember;
  size_t sent = 0;
  for (const wire::Bytes piece : std::exchange(end.peeked, {})) {
    sent += piece.size();
    if (end.is_severed) continue;
    end.other->incoming.append(reinterpret_cast<const char*>(piece.data()), piece.size());
  }
  end.Consume(sent);
  end.is_sending = end.unsent_bytes() > 0;
}

void Simulation::Receive(size_t link) {
  Link& end = links_[link];
  if (end.copies.empty()) {
    const int64_t bytes = std::ssize(end.incoming);
    end.read = end.incoming.substr(0, dice_.OneIn(4) ? 1 + dice_.Below(bytes) : bytes);
    end.incoming.erase(0, end.read.size());
    end.undecoded = wire::BytesOf(end.read);
  }
  do {
    for (const wire::Copy& copy : std::exchange(end.copies, {})) {
      std::ranges::copy(copy.from, copy.to);
    }
    end.owner->node->Receive(end, end.undecoded, end.copies);
    AfterCall(*end.owner);
  } while (!end.copies.empty() && !dice_.OneIn(3));
}

void Simulation::Lose(size_t link) {
  Link& end = links_[link];
  end.is_closed = true;
  // A socket that is closed may lose what it had in flight.
  if (end.other->owner != nullptr && dice_.OneIn(2)) end.other->incoming.clear();
  end.owner->node->Lost(end, "its connection was closed");
  end.memory.reset();
  AfterCall(*end.owner);
}

Simulation::Link& Simulation::Connect(Process* from, int line, int pserver) {
  Process& to = *pserver_process(pserver);
  open_links_.insert(open_links_.end(), {links_.size(), links_.size() + 1});
  Link& caller = links_.emplace_back();
  Link& callee = links_.emplace_back();
  caller.owner = from;
  caller.other = &callee;
  callee.owner = &to;
  callee.other = &caller;
  if (from != nullptr && from->memory >= 0 && to.memory >= 0) {
    caller.is_local = callee.is_local = true;
    caller.memory.emplace(dup(to.memory));
    callee.memory.emplace(dup(from->memory));
  }
  to.node->Opened(callee, std::nullopt);
  AfterCall(to);
  if (from != nullptr) {
    from->node->Opened(caller, line);
    AfterCall(*from);
  }
  return caller;
}

Simulation::Link& Simulation::Intrude(int pserver) { return Connect(nullptr, 0, pserver); }

void Simulation::AfterCall(Process& process) {
  process.node->Settle();
  while (connection::Task* const task = process.node->TakeTask())
    tasks_.push_back({&process, task});
  if (process.node->is_over()) Kill(process);
}

void Simulation::Tick() {
  const connection::Duration period = processes_.front().node->tick_period();
  now_ += period;
  for (Pserver& pserver : pservers_) {
    if (!pserver.jobs.empty()) pserver.busy += period;
  }
  for (Process& process : processes_) {
    if (!Runs(&process)) continue;
    process.node->SetTime(now_ - process.born);
    AfterCall(process);
  }
}

bool Simulation::IsOver() const {
  return std::ranges::all_of(processes_, [](const Process& process) {
    return process.health > Process::Health::kRunning;
  });
}

void Simulation::Kill(Process& process) {
  process.health = Process::Health::kGone;
  for (Link& link : links_) link.is_closed |= link.owner == &process;
  // Its lock on the folder ends with it.
  for (const Pserver& pserver : pservers_) {
    if (pserver.process != &process) continue;
    for (const std::weak_ptr<coordinator::CheckpointFolder>& folder : pserver.folders) {
      if (const auto held = folder.lock()) held->Release();
    }
  }
}

}  // namespace blockmap::test
