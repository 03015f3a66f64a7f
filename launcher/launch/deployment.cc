#include "launcher/launch/deployment.h"

#include <algorithm>
#include <map>
#include <set>

#include "absl/strings/match.h"
#include "base/status.h"
#include "base/text.h"
#include "launcher/local/run_folder.h"
#include "plan/map_json.h"
#include "runtime/job/job_folders.h"

namespace blockmap::launcher {
namespace {

namespace fs = std::filesystem;
using Answers = std::vector<proto::Report::Done>;

constexpr int kFirstImaginedPort = 6170;
constexpr size_t kPieceBytes = 4 << 20;
// Well within what a channel carries. With a larger map, the pservers compare the files to it.
constexpr size_t kMaxPreflightMapBytes = 32 << 20;

bool IsForOthers(const std::string& address) { return !address.empty() && !NamesLoopback(address); }

proto::Request::Preflight::Pserver PserverPreflight(const LaunchJob& job, bool resumes) {
  const PserverOptions& options = job.options.pserver;
  proto::Request::Preflight::Pserver pserver;
  pserver.set_init(options.init);
  if (options.seed) pserver.set_seed(*options.seed);
  pserver.set_checkpoints(options.checkpoints.folder);
  pserver.set_only_for_tables(options.checkpoints.only_for_tables);
  pserver.set_resume(options.checkpoints.resume || (resumes && job.saves()));
  pserver.set_continue_from(options.checkpoints.continue_from);
  const ModelChanges& changes = options.checkpoints.model_changes;
  pserver.mutable_renames()->Add(changes.renames.begin(), changes.renames.end());
  pserver.mutable_left_out()->Add(changes.left_out.begin(), changes.left_out.end());
  pserver.set_profile(options.job.profile);
  if (job.plan) pserver.set_block_map(BlockMapJson(job.plan->map));
  if (pserver.block_map().size() > kMaxPreflightMapBytes) pserver.clear_block_map();
  return pserver;
}

}  // namespace

std::string SavedPoint::Text() const { return FolderOfJob({}, job) / label.Text(); }

Deployment::Deployment(const LaunchJob& job, Cluster& cluster)
    : job_(job), cluster_(cluster), node_states_(cluster.size()) {
  start_.endpoints = job.endpoints;
  start_.endpoints.resize(job.pservers);
  // Pservers that get their plan from a script ignore this if that turns out to be async.
  start_.replaces_trainers =
      job.options.max_restarts > 0 && (!job.plan || job.plan->map.mode == Mode::kSync);
}

// All work on their requests at the same time. A host that has left gives an empty answer.
absl::StatusOr<Answers> Deployment::AskAll(const RequestOfNode& request_of) {
  std::vector<absl::StatusOr<proto::Report::Done>> results(cluster_.size(), proto::Report::Done());
  for (size_t node = 0; node < cluster_.size(); ++node) {
    const std::optional<proto::Request> request = request_of(node);
    if (!request) continue;
    if (cluster_[node].remote != nullptr) {
      cluster_[node].remote->Send(*request);
    } else {
      results[node] = here_.Execute(*request);
    }
  }
  Answers answers;
  for (size_t node = 0; node < cluster_.size(); ++node) {
    if (cluster_[node].remote == nullptr) {
      RETURN_IF_ERROR(results[node].status());
    } else {
      results[node] = cluster_[node].remote->AwaitAnswers();
      if (cluster_[node].has_left()) results[node] = proto::Report::Done();
      RETURN_IF_ERROR(InContext(cluster_[node].name, results[node].status()));
    }
    answers.push_back(*results[node]);
  }
  return answers;
}

absl::Status Deployment::Reserve(const std::string& job_id) {
  start_.id = job_id;
  const auto set_up = [&](size_t node) {
    proto::Request request;
    request.mutable_setup()->set_folder(cluster_[node].folder);
    request.mutable_setup()->set_interface(job_.options.interface);
    request.mutable_setup()->set_job_id(job_id);
    return request;
  };
  ASSIGN_OR_RETURN(const Answers answers, AskAll(set_up));
  for (size_t node = 0; node < cluster_.size(); ++node)
    node_states_[node].facts = answers[node].facts();
  for (size_t node = 0; node < cluster_.size(); ++node)
    node_states_[node].address = AddressOf(node);
  RETURN_IF_ERROR(job_.endpoints.empty() ? ReserveFreePorts() : ReserveGivenPorts());
  RETURN_IF_ERROR(ReserveMasterPort());
  if (job_.has_our_pservers()) return absl::OkStatus();
  // Another server may not know how to bind a port that is reserved.
  proto::Request release;
  release.mutable_reserve();
  return AskAll([&](size_t /*node*/) { return release; }).status();
}

void Deployment::UsePlaceholders() {
  for (size_t node = 0; node < cluster_.size(); ++node) {
    const Node& given = cluster_[node];
    NodeState& node_state = node_states_[node];
    node_state.facts.set_identity(given.name);
    node_state.facts.set_executable("blockmap");
    node_state.address = cluster_.size() == 1     ? kLoopback
                         : !given.address.empty() ? given.address
                                                  : given.name.substr(given.name.rfind('@') + 1);
    if (!job_.endpoints.empty()) continue;
    for (const int j : given.share.pservers) {
      start_.endpoints[j] =
          JoinEndpoint({node_state.address, absl::StrCat(kFirstImaginedPort + j)});
    }
  }
  if (const std::optional<size_t> node = MasterNode()) {
    start_.torchrun.master = {node_states_[*node].address, kDefaultMasterPort};
  }
}

bool Deployment::IsOnOneMachine() const {
  std::set<std::string> machines;
  for (size_t node = 0; node < cluster_.size(); ++node) {
    // A host that had left before this start has told nothing of itself.
    const std::string& identity = node_states_[node].facts.identity();
    if (!identity.empty() || !cluster_[node].has_left()) machines.insert(identity);
  }
  return job_.options.only.empty() && machines.size() == 1;
}

std::string Deployment::AddressOf(size_t node) const {
  const proto::MachineFacts& facts = node_states_[node].facts;
  const bool has_interface = !job_.options.interface.empty();
  if (IsOnOneMachine() && !has_interface) return kLoopback;
  if (!cluster_[node].address.empty()) return cluster_[node].address;
  if (has_interface || IsForOthers(facts.address())) return facts.address();
  // It has no connection of its own that would tell, but the others have theirs to the supervisor.
  if (facts.identity() == MachineIdentity()) {
    for (const NodeState& other : node_states_) {
      if (IsForOthers(other.facts.supervisor_address())) return other.facts.supervisor_address();
    }
  }
  return facts.host_name();
}

// Not the address that others use: that may be a router's, and Debian resolves a machine's own name
// to loopback.
std::string Deployment::ListeningAddress(size_t node) const {
  if (!job_.options.interface.empty()) return node_states_[node].facts.address();
  if (IsOnOneMachine()) return kLoopback;
  return absl::StrContains(node_states_[node].address, ':') ? "::" : kEveryInterface;
}

absl::Status Deployment::ReserveFreePorts() {
  const auto reserve = [&](size_t node) {
    proto::Request request;
    request.mutable_reserve()->set_count(static_cast<int>(cluster_[node].share.pservers.size()));
    request.mutable_reserve()->set_address(ListeningAddress(node));
    return request;
  };
  ASSIGN_OR_RETURN(const Answers answers, AskAll(reserve));
  for (size_t node = 0; node < cluster_.size(); ++node) {
    int taken = 0;
    for (const int j : cluster_[node].share.pservers) {
      const std::string& listen = answers[node].endpoints(taken++);
      start_.endpoints[j] = JoinEndpoint({node_states_[node].address, SplitEndpoint(listen).port});
      ports_[start_.endpoints[j]] = {node, listen};
    }
  }
  return absl::OkStatus();
}

absl::Status Deployment::ReserveGivenPorts() {
  std::vector<proto::Request> requests(cluster_.size());
  for (size_t node = 0; node < cluster_.size(); ++node) {
    proto::Request::Reserve& reserve = *requests[node].mutable_reserve();
    for (const int j : cluster_[node].share.pservers) {
      HostAndPort listen = SplitEndpoint(job_.endpoints[j]);
      const bool is_local = NamesLoopback(listen.host);
      if (is_local && !IsOnOneMachine() && job_.options.only.empty()) {
        return BadInput("the other hosts cannot reach pserver ", j, " at ", job_.endpoints[j],
                        "; give its host's address, or a count of pservers");
      }
      if (!IsOnOneMachine() && !is_local && !IsNumeric(listen.host)) {
        listen.host = ListeningAddress(node);
      }
      reserve.add_endpoints(JoinEndpoint(listen));
      ports_[job_.endpoints[j]] = {node, JoinEndpoint(listen)};
    }
  }
  return AskAll([&](size_t node) { return requests[node]; }).status();
}

absl::Status Deployment::ProvideEndpoint(int index, std::vector<std::string>& endpoints) {
  const auto own = ports_.find(endpoints[index]);
  if (own != ports_.end() && !cluster_[own->second.node].is_lost()) return absl::OkStatus();
  std::vector<int> loads(cluster_.size());
  for (const std::string& endpoint : endpoints) {
    if (const auto port = ports_.find(endpoint); port != ports_.end()) ++loads[port->second.node];
  }
  // Hosts that were given no pserver are for trainers.
  std::optional<size_t> best;
  for (const auto& [endpoint, port] : ports_) {
    if (cluster_[port.node].is_lost()) continue;
    if (!best || std::pair(loads[port.node], port.node) < std::pair(loads[*best], *best)) {
      best = port.node;
    }
  }
  if (!best) return absl::UnavailableError("every host that had pservers is lost");
  if (loads[*best] + std::ssize(cluster_[*best].share.trainers) >= kMaxLocalProcesses) {
    return BadInput("one machine runs at most ", kMaxLocalProcesses, " processes");
  }
  proto::Request request;
  request.mutable_reserve()->set_count(1);
  request.mutable_reserve()->set_address(ListeningAddress(*best));
  ASSIGN_OR_RETURN(const proto::Report::Done answer, Ask(cluster_[*best], request));
  const std::string& listen = answer.endpoints(0);
  endpoints[index] = JoinEndpoint({node_states_[*best].address, SplitEndpoint(listen).port});
  ports_[endpoints[index]] = {*best, listen};
  return absl::OkStatus();
}

absl::StatusOr<Command> Deployment::JoinerCommand(int index, std::vector<std::string> endpoints) {
  RETURN_IF_ERROR(ProvideEndpoint(index, endpoints));
  const size_t node = ports_.at(endpoints[index]).node;
  const auto neighbours =
      std::count_if(endpoints.begin(), endpoints.begin() + index, [&](const std::string& each) {
        return ports_.contains(each) && ports_.at(each).node == node;
      });
  JobStart start = start_;
  start.endpoints = std::move(endpoints);
  return CommandAt(node, start,
                   {.role = Role::kPserver, .local_rank = absl::StrCat(neighbours), .joins = true},
                   index);
}

absl::Status Deployment::Adopt(std::vector<std::string> endpoints) {
  for (int index = 0; index < std::ssize(endpoints); ++index) {
    // A lost host is called again before the job starts.
    if (!ports_.contains(endpoints[index])) RETURN_IF_ERROR(ProvideEndpoint(index, endpoints));
  }
  for (Node& node : cluster_) node.share.pservers.clear();
  for (int index = 0; index < std::ssize(endpoints); ++index) {
    cluster_[ports_.at(endpoints[index]).node].share.pservers.push_back(index);
  }
  start_.endpoints = std::move(endpoints);
  return absl::OkStatus();
}

// Nothing if other launchers have trainers too, since those could not be told its port.
std::optional<size_t> Deployment::MasterNode() const {
  int64_t trainers = 0;
  std::optional<size_t> first;
  for (size_t node = 0; node < cluster_.size(); ++node) {
    trainers += std::ssize(cluster_[node].share.trainers);
    if (!first && trainers > 0) first = node;
  }
  return trainers == job_.trainers ? first : std::nullopt;
}

absl::Status Deployment::ReserveMasterPort() {
  const std::optional<size_t> master = MasterNode();
  if (!master) return absl::OkStatus();
  proto::Request request;
  request.mutable_reserve_master_port();
  const auto reserve = [&](size_t node) {
    return node == *master ? std::optional(request) : std::nullopt;
  };
  ASSIGN_OR_RETURN(const Answers answers, AskAll(reserve));
  // With --only, all trainers are then on this machine.
  start_.torchrun.master = {job_.options.only.empty() ? node_states_[*master].address : kLoopback,
                            SplitEndpoint(answers[*master].endpoints(0)).port};
  return absl::OkStatus();
}

absl::Status Deployment::Preflight(bool resumes) {
  const auto check = [&](size_t node) {
    const Share& share = cluster_[node].share;
    proto::Request request;
    proto::Request::Preflight& preflight = *request.mutable_preflight();
    if (job_.has_our_pservers() && !share.pservers.empty() && share.pservers[0] == 0) {
      *preflight.mutable_pserver() = PserverPreflight(job_, resumes);
    }
    if (!share.trainers.empty()) preflight.set_trainer_program(job_.trainer_words[0]);
    for (const UserVariable& variable : job_.variables) {
      if (variable.name == "PATH") preflight.set_search_path(variable.value);
    }
    return request;
  };
  return AskAll(check).status();
}

absl::Status Deployment::SendFile(const fs::path& file, const fs::path& name,
                                  fs::path JobFiles::*known_as) {
  ASSIGN_OR_RETURN(const std::string bytes, ReadFile(file));
  for (size_t sent = 0; sent < bytes.size(); sent += kPieceBytes) {
    proto::Request request;
    request.mutable_append()->set_name(name);
    request.mutable_append()->set_contents(bytes.substr(sent, kPieceBytes));
    const auto append = [&](size_t node) {
      return cluster_[node].shares_files ? std::nullopt : std::optional(request);
    };
    ASSIGN_OR_RETURN(const Answers answers, AskAll(append));
    for (size_t node = 0; node < cluster_.size(); ++node) {
      if (cluster_[node].shares_files) continue;
      node_states_[node].files.*known_as = answers[node].folder() / *name.begin();
    }
  }
  return absl::OkStatus();
}

absl::Status Deployment::Distribute(const JobFiles& files) {
  bool needs_copies = false;
  for (size_t node = 0; node < cluster_.size(); ++node) {
    NodeState& node_state = node_states_[node];
    const fs::path credentials = node_state.files.credentials;
    node_state.files = files;
    if (!credentials.empty()) node_state.files.credentials = credentials;
    node_state.files.executable = node_state.facts.executable();
    if (cluster_[node].shares_files) continue;
    node_state.files.log_dir.clear();
    needs_copies |= cluster_[node].remote != nullptr;
  }
  if (!needs_copies) return absl::OkStatus();
  // After a resize the job starts again with another plan, and the same credentials.
  const fs::path plan = plans_sent_++ == 0 ? "plan" : absl::StrCat("plan-", plans_sent_);
  if (!files.credentials.empty() && plans_sent_ == 1) {
    RETURN_IF_ERROR(SendFile(files.credentials, "credentials.pem", &JobFiles::credentials));
  }
  if (files.plan.empty()) return absl::OkStatus();
  for (const fs::directory_entry& entry : fs::directory_iterator(files.plan)) {
    if (!entry.is_regular_file()) continue;
    RETURN_IF_ERROR(SendFile(entry.path(), plan / entry.path().filename(), &JobFiles::plan));
  }
  return absl::OkStatus();
}

void Deployment::KillStrays() {
  proto::Request request;
  request.mutable_kill_strays();
  // The start that follows reports a host that is lost.
  AskAll([&](size_t /*node*/) { return request; }).IgnoreError();
}

absl::StatusOr<proto::Report::Done> Deployment::Ask(const Node& node,
                                                    const proto::Request& request) {
  if (node.remote == nullptr) return here_.Execute(request);
  node.remote->Send(request);
  return node.remote->AwaitAnswers();
}

absl::StatusOr<proto::Report::Done> Deployment::AskFirstPserversNode(
    const proto::Request& request) {
  const Node* const node = FirstPserversNode(cluster_);
  if (node == nullptr) return proto::Report::Done();
  return Ask(*node, request);
}

absl::StatusOr<proto::Report::Done> Deployment::FindCheckpoint() {
  if (!job_.saves()) return proto::Report::Done();
  proto::Request request;
  request.mutable_find_checkpoint()->set_folder(job_.options.pserver.checkpoints.folder);
  return AskFirstPserversNode(request);
}

std::optional<SavedPoint> Deployment::NewestCheckpoint() {
  const absl::StatusOr<proto::Report::Done> answer = FindCheckpoint();
  if (!answer.ok() || !answer->has_step()) return std::nullopt;
  return SavedPoint{answer->job(), {answer->step(), answer->revision()}};
}

bool Deployment::Saves() {
  if (!job_.options.pserver.checkpoints.only_for_tables) return job_.saves();
  const absl::StatusOr<proto::Report::Done> answer = FindCheckpoint();
  return answer.ok() && answer->folder_exists();
}

void Deployment::RemoveUnusedFolder() {
  if (job_.saved_by_default.empty()) return;
  proto::Request request;
  request.mutable_remove_unused_folder()->set_folder(job_.options.pserver.checkpoints.folder);
  AskFirstPserversNode(request).IgnoreError();  // An empty folder does no harm.
}

// The processes of a role that may run on the same cores divide them.
int Deployment::ThreadsAt(size_t node, std::vector<int> Share::*role) const {
  const proto::MachineFacts& facts = node_states_[node].facts;
  if (!facts.has_cores()) return 0;
  size_t processes = 0;
  for (size_t other = 0; other < cluster_.size(); ++other) {
    if (node_states_[other].facts.identity() == facts.identity() &&
        node_states_[other].facts.core_set() == facts.core_set()) {
      processes += (cluster_[other].share.*role).size();
    }
  }
  return std::max(1, facts.cores() / std::max(1, static_cast<int>(processes)));
}

// Fills in `job`, and returns what the trainers of each node share.
std::vector<TorchrunWorker> Deployment::LayOutTrainers(TorchrunJob& job) const {
  std::map<std::string, int> machine_of;
  std::vector<int> counts;  // By machine.
  for (size_t node = 0; node < cluster_.size(); ++node) {
    if (cluster_[node].share.trainers.empty()) continue;
    const auto found = machine_of.emplace(node_states_[node].facts.identity(), counts.size());
    if (found.second) counts.push_back(0);
    counts[found.first->second] += static_cast<int>(cluster_[node].share.trainers.size());
  }
  std::vector<TorchrunWorker> workers(cluster_.size());
  if (counts.empty()) return workers;
  // Of other launchers' machines nothing is known, so they are taken to have as many as this one.
  const bool is_part = !MasterNode();
  job.trainers = job_.trainers;
  job.machines =
      is_part ? (job.trainers + counts[0] - 1) / counts[0] : static_cast<int>(counts.size());
  job.is_even = job.machines * counts[0] == job.trainers &&
                std::ranges::count(counts, counts[0]) == std::ssize(counts);
  job.run_id = is_part || start_.id.empty() ? "blockmap" : start_.id;
  job.max_restarts = job_.options.max_restarts;
  for (size_t node = 0; node < cluster_.size(); ++node) {
    const std::vector<int>& trainers = cluster_[node].share.trainers;
    if (trainers.empty()) continue;
    const proto::MachineFacts& facts = node_states_[node].facts;
    const int machine = machine_of.at(facts.identity());
    const bool divides_cores = counts[machine] > 1 && !facts.sets_omp_threads();
    workers[node] = {.machine = absl::StrCat(is_part ? trainers[0] / counts[0] : machine),
                     .trainers_on_machine = counts[machine],
                     .threads = divides_cores ? ThreadsAt(node, &Share::trainers) : 0};
  }
  return workers;
}

// `slot` has the role, and what depends on the machine's other processes.
Command Deployment::CommandAt(size_t node, const JobStart& start, ProcessSlot slot,
                              int index) const {
  const bool is_pserver = slot.role == Role::kPserver;
  slot.index = absl::StrCat(index);
  slot.address = node_states_[node].address;
  slot.files = node_states_[node].files;
  if (is_pserver) {
    const std::string& endpoint = start.endpoints[index];
    slot.address = SplitEndpoint(endpoint).host;
    slot.port = SplitEndpoint(endpoint).port;
    const auto port = ports_.find(endpoint);
    if (port != ports_.end() && port->second.listen != endpoint) slot.listen = port->second.listen;
    slot.threads = ThreadsAt(node, &Share::pservers);
  }
  Command command = RoleCommand(job_, start, slot);
  command.log = job_.options.log_dir / LogName(slot.role, index);
  command.host = cluster_[node].remote.get();
  if (!is_pserver) {
    command.can_return =
        job_.has_our_pservers() && job_.plan && job_.plan->map.mode == Mode::kAsync;
    return command;
  }
  command.is_dismissible =
      job_.options.only.empty() || std::ssize(cluster_[0].share.trainers) == job_.trainers;
  command.pserver = index;
  command.endpoint = start.endpoints[index];
  return command;
}

std::vector<Command> Deployment::Commands(bool resumes, int64_t restarts) const {
  JobStart start = start_;
  start.resumes = resumes;
  start.torchrun.restarts = restarts;
  const std::vector<TorchrunWorker> workers = LayOutTrainers(start.torchrun);
  std::vector<Command> commands;
  for (const Role role : {Role::kPserver, Role::kTrainer}) {
    std::map<std::string, int> count_on_machine;
    for (size_t node = 0; node < cluster_.size(); ++node) {
      const Share& share = cluster_[node].share;
      for (const int index : role == Role::kPserver ? share.pservers : share.trainers) {
        const int local_rank = count_on_machine[node_states_[node].facts.identity()]++;
        commands.push_back(CommandAt(
            node, start,
            {.role = role, .local_rank = absl::StrCat(local_rank), .torchrun = workers[node]},
            index));
      }
    }
    // After a resize the hosts' pservers are no longer in the order of the hosts.
    if (role == Role::kPserver) std::ranges::sort(commands, {}, &Command::pserver);
  }
  return commands;
}

}  // namespace blockmap::launcher
