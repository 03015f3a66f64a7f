#include "launcher/remote/node_resources.h"

#include <sched.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <fstream>

#include "base/status.h"
#include "base/text.h"
#include "launcher/job/preflight.h"
#include "launcher/job/unused_checkpoints.h"
#include "launcher/process/process_list.h"
#include "plan/map_json.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/job/job_folders.h"
#include "runtime/memory/cgroup.h"

namespace blockmap::launcher {
namespace {

namespace fs = std::filesystem;

absl::Status CheckPserver(const proto::Request::Preflight::Pserver& given) {
  const PserverOptions options = {
      .job = {.profile = given.profile()},
      .seed = given.has_seed() ? std::optional(given.seed()) : std::nullopt,
      .init = given.init(),
      .checkpoints = {.folder = given.checkpoints(),
                      .resume = given.resume(),
                      .continue_from = given.continue_from(),
                      .model_changes = {{given.renames().begin(), given.renames().end()},
                                        {given.left_out().begin(), given.left_out().end()}},
                      .only_for_tables = given.only_for_tables()}};
  RETURN_IF_ERROR(CheckPserverOutputs(options));
  if (!given.has_block_map()) return CheckPserverInputs(options, nullptr);
  ASSIGN_OR_RETURN(const BlockMap map, ParseBlockMap(given.block_map()));
  return CheckPserverInputs(options, &map);
}

absl::Status Preflight(const proto::Request::Preflight& given) {
  if (given.has_pserver()) RETURN_IF_ERROR(CheckPserver(given.pserver()));
  if (!given.has_trainer_program()) return absl::OkStatus();
  const std::string own_path(absl::NullSafeStringView(std::getenv("PATH")));
  return CheckProgramExists(given.trainer_program(),
                            given.has_search_path() ? given.search_path() : own_path);
}

absl::Status FindNewestCheckpoint(const fs::path& folder, proto::Report::Done& done) {
  std::error_code absent;
  done.set_folder_exists(fs::exists(folder, absent));
  for (const int job : JobsWithFolders(folder)) {
    ASSIGN_OR_RETURN(const auto labels, checkpoint::List(FolderOfJob(folder, job)));
    if (labels.empty()) continue;
    done.set_job(job);
    done.set_step(labels.front().step);
    done.set_revision(labels.front().revision);
    break;
  }
  return absl::OkStatus();
}

}  // namespace

NodeResources::~NodeResources() { KillStrays(); }

void NodeResources::KillStrays() const {
  if (!job_id_.empty()) KillProcessesWith(absl::StrCat(kJobIdVariable, "=", job_id_));
}

absl::StatusOr<proto::Report::Done> NodeResources::Execute(const proto::Request& request) {
  proto::Report::Done done;
  if (request.has_setup()) {
    RETURN_IF_ERROR(SetUp(request.setup(), *done.mutable_facts()));
  } else if (request.has_reserve()) {
    const proto::Request::Reserve& wanted = request.reserve();
    // Free ports come on top of those that it has, as a resize needs. A list replaces them.
    if (!wanted.has_count()) ports_ = {};
    ASSIGN_OR_RETURN(ReservedPorts more, wanted.has_count()
                                             ? ReserveFreePorts(wanted.count(), wanted.address())
                                             : ReserveEndpoints({wanted.endpoints().begin(),
                                                                 wanted.endpoints().end()}));
    done.mutable_endpoints()->Add(more.endpoints.begin(), more.endpoints.end());
    ports_.Add(std::move(more));
  } else if (request.has_reserve_master_port()) {
    // PyTorch listens on every interface, so the port must be free on all.
    ASSIGN_OR_RETURN(master_port_, ReserveFreePorts(1, kEveryInterface));
    done.add_endpoints(master_port_.endpoints[0]);
  } else if (request.has_kill_strays()) {
    KillStrays();
  } else if (request.has_preflight()) {
    RETURN_IF_ERROR(Preflight(request.preflight()));
  } else if (request.has_remove_unused_folder()) {
    RemoveUnusedDefaultCheckpoints(request.remove_unused_folder().folder());
  } else if (request.has_find_checkpoint()) {
    RETURN_IF_ERROR(FindNewestCheckpoint(request.find_checkpoint().folder(), done));
  } else {
    RETURN_IF_ERROR(Append(request.append()));
    done.set_folder(folder_->path());
  }
  return done;
}

absl::Status NodeResources::SetUp(const proto::Request::Setup& setup, proto::MachineFacts& facts) {
  job_id_ = setup.job_id();
  if (!setup.folder().empty() && chdir(setup.folder().c_str()) != 0) {
    return BadInput(FileError("work in", setup.folder(), errno).message(),
                    "; make it, or give the host a dir=");
  }
  if (!setup.interface().empty()) {
    const std::vector<std::string> addresses = AddressesOfInterface(setup.interface());
    if (addresses.empty()) {
      return BadInput("no interface ", Quote(setup.interface()), " is up and has an address");
    }
    facts.set_address(addresses.front());
  }
  facts.set_host_name(HostName());
  facts.set_identity(MachineIdentity());
  facts.set_executable(fs::read_symlink("/proc/self/exe"));
  cpu_set_t cores{};
  sched_getaffinity(0, sizeof cores, &cores);
  facts.set_core_set(&cores, sizeof cores);
  facts.set_cores(UsableCores());
  facts.set_sets_omp_threads(std::getenv("OMP_NUM_THREADS") != nullptr);
  return absl::OkStatus();
}

absl::Status NodeResources::Append(const proto::Request::Append& append) {
  if (!folder_) {
    ASSIGN_OR_RETURN(TemporaryFolder folder, TemporaryFolder::Create());
    folder_.emplace(std::move(folder));
  }
  const fs::path path = folder_->path() / append.name();
  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  std::ofstream file(path, std::ios::app);
  file << append.contents() << std::flush;
  if (!file) return FileError("write", path, errno);
  fs::permissions(path, fs::perms::owner_read | fs::perms::owner_write, error);
  return absl::OkStatus();
}

}  // namespace blockmap::launcher
