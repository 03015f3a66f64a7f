#include "launcher/launch/deployment.h"

#include <algorithm>
#include <map>

#include "absl/strings/match.h"
#include "base/status.h"
#include "base/text.h"
#include "launcher/local/run_folder.h"
#include "plan/map_json.h"

namespace blockmap::launcher {
namespace {

namespace fs = std::filesystem;
using Answers = std::vector<proto::Report::Done>;

constexpr int kFirstImaginedPort = 6170;
constexpr size_t kPieceBytes = 4 << 20;
// Well within what a channel carries. With a larger map, the pservers compare the files to it.
constexpr size_t kMaxPreflightMapBytes = 32 << 20;

bool IsForOthers(const std::string& address) { return !address.empty() && !NamesLoopback(address); }

proto::Order::Preflight::Pserver PserverPreflight(const LaunchJob& job, bool resumes) {
  const PserverOptions& options = job.options.pserver;
  proto::Order::Preflight::Pserver pserver;
  pserver.set_init(options.init);
  pserver.set_seed(options.seed);
  pserver.set_checkpoints(options.checkpoints.folder);
  pserver.set_only_for_tables(options.checkpoints.only_for_tables);
  pserver.set_resume(options.checkpoints.resume || (resumes && job.saves()));
  pserver.set_continue_from(options.checkpoints.continue_from);
  pserver.set_profile(options.job.profile);
  if (job.plan) pserver.set_block_map(BlockMapJson(job.plan->map));
  if (pserver.block_map().size() > kMaxPreflightMapBytes) pserver.clear_block_map();
  return pserver;
}

}  // namespace

Deployment::Deployment(const LaunchJob& job, const Team& team)
    : job_(job), team_(team), stations_(team.size()), listens_(job.pservers) {
  start_.endpoints = job.endpoints;
  start_.endpoints.resize(job.pservers);
}

// All work on their orders at the same time.
absl::StatusOr<Answers> Deployment::AskAll(const OrderOfSite& order_of) {
  std::vector<absl::StatusOr<proto::Report::Done>> results(team_.size(), proto::Report::Done());
  for (size_t site = 0; site < team_.size(); ++site) {
    const std::optional<proto::Order> order = order_of(site);
    if (!order) continue;
    if (team_[site].remote != nullptr) {
      team_[site].remote->Tell(*order);
    } else {
      results[site] = here_.Obey(*order);
    }
  }
  Answers answers;
  for (size_t site = 0; site < team_.size(); ++site) {
    if (team_[site].remote == nullptr) {
      RETURN_IF_ERROR(results[site].status());
    } else {
      results[site] = team_[site].remote->Settle();
      RETURN_IF_ERROR(InContext(team_[site].name, results[site].status()));
    }
    answers.push_back(*results[site]);
  }
  return answers;
}

absl::Status Deployment::Reserve(const std::string& job_id) {
  start_.id = job_id;
  const auto set_up = [&](size_t site) {
    proto::Order order;
    order.mutable_setup()->set_folder(team_[site].folder);
    order.mutable_setup()->set_interface(job_.options.interface);
    order.mutable_setup()->set_job_id(job_id);
    return order;
  };
  ASSIGN_OR_RETURN(const Answers answers, AskAll(set_up));
  for (size_t site = 0; site < team_.size(); ++site) stations_[site].facts = answers[site].facts();
  for (size_t site = 0; site < team_.size(); ++site) stations_[site].address = AddressOf(site);
  RETURN_IF_ERROR(job_.endpoints.empty() ? ReserveFreePorts() : ReserveGivenPorts());
  if (job_.has_our_pservers()) return absl::OkStatus();
  // Another server may not know how to bind a port that is reserved.
  proto::Order release;
  release.mutable_reserve();
  return AskAll([&](size_t /*site*/) { return release; }).status();
}

void Deployment::Imagine() {
  for (size_t site = 0; site < team_.size(); ++site) {
    const Site& given = team_[site];
    Station& station = stations_[site];
    station.facts.set_identity(given.name);
    station.facts.set_executable("blockmap");
    station.address = team_.size() == 1        ? kLoopback
                      : !given.address.empty() ? given.address
                                               : given.name.substr(given.name.rfind('@') + 1);
    if (!job_.endpoints.empty()) continue;
    for (const int j : given.share.pservers) {
      start_.endpoints[j] = JoinEndpoint({station.address, absl::StrCat(kFirstImaginedPort + j)});
    }
  }
}

bool Deployment::IsOnOneMachine() const {
  return job_.options.only.empty() && std::ranges::all_of(stations_, [&](const Station& each) {
           return each.facts.identity() == stations_[0].facts.identity();
         });
}

std::string Deployment::AddressOf(size_t site) const {
  const proto::MachineFacts& facts = stations_[site].facts;
  const bool has_interface = !job_.options.interface.empty();
  if (IsOnOneMachine() && !has_interface) return kLoopback;
  if (!team_[site].address.empty()) return team_[site].address;
  if (has_interface || IsForOthers(facts.address())) return facts.address();
  // It has no connection of its own that would tell, but the others have theirs to the supervisor.
  if (facts.identity() == MachineIdentity()) {
    for (const Station& other : stations_) {
      if (IsForOthers(other.facts.supervisor_address())) return other.facts.supervisor_address();
    }
  }
  return facts.host_name();
}

// Not the address that others use: that may be a router's, and Debian resolves a machine's own name
// to loopback.
std::string Deployment::ListeningAddress(size_t site) const {
  if (!job_.options.interface.empty()) return stations_[site].facts.address();
  if (IsOnOneMachine()) return kLoopback;
  return absl::StrContains(stations_[site].address, ':') ? "::" : kEveryInterface;
}

absl::Status Deployment::ReserveFreePorts() {
  const auto reserve = [&](size_t site) {
    proto::Order order;
    order.mutable_reserve()->set_count(static_cast<int>(team_[site].share.pservers.size()));
    order.mutable_reserve()->set_address(ListeningAddress(site));
    return order;
  };
  ASSIGN_OR_RETURN(const Answers answers, AskAll(reserve));
  for (size_t site = 0; site < team_.size(); ++site) {
    int taken = 0;
    for (const int j : team_[site].share.pservers) {
      listens_[j] = answers[site].endpoints(taken++);
      start_.endpoints[j] =
          JoinEndpoint({stations_[site].address, SplitEndpoint(listens_[j]).port});
    }
  }
  return absl::OkStatus();
}

absl::Status Deployment::ReserveGivenPorts() {
  std::vector<proto::Order> orders(team_.size());
  for (size_t site = 0; site < team_.size(); ++site) {
    proto::Order::Reserve& reserve = *orders[site].mutable_reserve();
    for (const int j : team_[site].share.pservers) {
      HostAndPort listen = SplitEndpoint(job_.endpoints[j]);
      const bool is_local = NamesLoopback(listen.host);
      if (is_local && !IsOnOneMachine() && job_.options.only.empty()) {
        return BadInput("the other hosts cannot reach pserver ", j, " at ", job_.endpoints[j],
                        "; give its host's address, or a count of pservers");
      }
      if (!IsOnOneMachine() && !is_local && !IsNumeric(listen.host)) {
        listen.host = ListeningAddress(site);
      }
      reserve.add_endpoints(listens_[j] = JoinEndpoint(listen));
    }
  }
  return AskAll([&](size_t site) { return orders[site]; }).status();
}

absl::Status Deployment::Preflight(bool resumes) {
  const auto check = [&](size_t site) {
    const Share& share = team_[site].share;
    proto::Order order;
    proto::Order::Preflight& preflight = *order.mutable_preflight();
    if (job_.has_our_pservers() && !share.pservers.empty() && share.pservers[0] == 0) {
      *preflight.mutable_pserver() = PserverPreflight(job_, resumes);
    }
    if (!share.trainers.empty()) preflight.set_trainer_program(job_.trainer_words[0]);
    for (const UserVariable& variable : job_.variables) {
      if (variable.name == "PATH") preflight.set_search_path(variable.value);
    }
    return order;
  };
  return AskAll(check).status();
}

absl::Status Deployment::SendFile(const fs::path& file, const fs::path& name,
                                  fs::path JobFiles::*known_as) {
  ASSIGN_OR_RETURN(const std::string bytes, ReadFile(file));
  for (size_t sent = 0; sent < bytes.size(); sent += kPieceBytes) {
    proto::Order order;
    order.mutable_append()->set_name(name);
    order.mutable_append()->set_contents(bytes.substr(sent, kPieceBytes));
    const auto append = [&](size_t site) {
      return team_[site].shares_files ? std::nullopt : std::optional(order);
    };
    ASSIGN_OR_RETURN(const Answers answers, AskAll(append));
    for (size_t site = 0; site < team_.size(); ++site) {
      if (team_[site].shares_files) continue;
      stations_[site].files.*known_as = answers[site].folder() / *name.begin();
    }
  }
  return absl::OkStatus();
}

absl::Status Deployment::Distribute(const JobFiles& files) {
  bool needs_copies = false;
  for (size_t site = 0; site < team_.size(); ++site) {
    Station& station = stations_[site];
    station.files = files;
    station.files.executable = station.facts.executable();
    if (team_[site].shares_files) continue;
    station.files.log_dir.clear();
    needs_copies |= team_[site].remote != nullptr;
  }
  if (!needs_copies) return absl::OkStatus();
  if (!files.credentials.empty()) {
    RETURN_IF_ERROR(SendFile(files.credentials, "credentials.pem", &JobFiles::credentials));
  }
  if (files.plan.empty()) return absl::OkStatus();
  for (const fs::directory_entry& entry : fs::directory_iterator(files.plan)) {
    if (!entry.is_regular_file()) continue;
    RETURN_IF_ERROR(SendFile(entry.path(), "plan" / entry.path().filename(), &JobFiles::plan));
  }
  return absl::OkStatus();
}

void Deployment::Sweep() {
  proto::Order order;
  order.mutable_sweep();
  // The start that follows reports a host that is lost.
  AskAll([&](size_t /*site*/) { return order; }).IgnoreError();
}

absl::StatusOr<proto::Report::Done> Deployment::AskFirstPserversSite(const proto::Order& order) {
  const Site* const site = FirstPserversSite(team_);
  if (site == nullptr) return proto::Report::Done();
  if (site->remote == nullptr) return here_.Obey(order);
  site->remote->Tell(order);
  return site->remote->Settle();
}

absl::StatusOr<proto::Report::Done> Deployment::SurveyCheckpoints() {
  if (!job_.saves()) return proto::Report::Done();
  proto::Order order;
  order.mutable_survey()->set_folder(job_.options.pserver.checkpoints.folder);
  return AskFirstPserversSite(order);
}

std::optional<checkpoint::Label> Deployment::NewestCheckpoint() {
  const absl::StatusOr<proto::Report::Done> answer = SurveyCheckpoints();
  if (!answer.ok() || !answer->has_step()) return std::nullopt;
  return checkpoint::Label{answer->step(), answer->revision()};
}

bool Deployment::Saves() {
  if (!job_.options.pserver.checkpoints.only_for_tables) return job_.saves();
  const absl::StatusOr<proto::Report::Done> answer = SurveyCheckpoints();
  return answer.ok() && answer->folder_exists();
}

void Deployment::Tidy() {
  if (job_.saved_by_default.empty()) return;
  proto::Order order;
  order.mutable_tidy()->set_folder(job_.options.pserver.checkpoints.folder);
  AskFirstPserversSite(order).IgnoreError();  // An empty folder does no harm.
}

// Pservers that may run on the same cores divide them.
int Deployment::ThreadsAt(size_t site) const {
  const proto::MachineFacts& facts = stations_[site].facts;
  if (!facts.has_cores()) return 0;
  size_t pservers = 0;
  for (size_t other = 0; other < team_.size(); ++other) {
    if (stations_[other].facts.identity() == facts.identity() &&
        stations_[other].facts.core_set() == facts.core_set()) {
      pservers += team_[other].share.pservers.size();
    }
  }
  return std::max(1, facts.cores() / static_cast<int>(pservers));
}

std::vector<Command> Deployment::Commands(bool resumes) const {
  JobStart start = start_;
  start.resumes = resumes;
  const bool has_all_trainers =
      job_.options.only.empty() || std::ssize(team_[0].share.trainers) == job_.trainers;
  const bool is_async = job_.has_our_pservers() && job_.plan && job_.plan->map.mode == Mode::kAsync;
  std::vector<Command> commands;
  for (const Role role : {Role::kPserver, Role::kTrainer}) {
    const bool is_pserver = role == Role::kPserver;
    std::map<std::string, int> count_on_machine;
    for (size_t site = 0; site < team_.size(); ++site) {
      const Station& station = stations_[site];
      for (const int index : is_pserver ? team_[site].share.pservers : team_[site].share.trainers) {
        Post post = {.role = role,
                     .index = absl::StrCat(index),
                     .local_rank = absl::StrCat(count_on_machine[station.facts.identity()]++),
                     .address = station.address,
                     .files = station.files};
        if (is_pserver) {
          const HostAndPort endpoint = SplitEndpoint(start.endpoints[index]);
          post.address = endpoint.host;
          post.port = endpoint.port;
          if (listens_[index] != start.endpoints[index]) post.listen = listens_[index];
          post.threads = ThreadsAt(site);
        }
        Command& command = commands.emplace_back(RoleCommand(job_, start, post));
        command.log = job_.options.log_dir / LogName(role, index);
        command.can_return = !is_pserver && is_async;
        command.is_dismissible = is_pserver && has_all_trainers;
        command.host = team_[site].remote.get();
      }
    }
  }
  return commands;
}

}  // namespace blockmap::launcher
