#include "launcher/manifests/kubernetes.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "base/status.h"
#include "base/text.h"
#include "launcher/launch/default_checkpoints.h"
#include "launcher/launch/role_command.h"
#include "launcher/local/local_job.h"
#include "launcher/manifests/own_file.h"
#include "launcher/supervise/job_end.h"
#include "runtime/transport/credentials.h"

namespace blockmap::launcher {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;

constexpr int kPort = 6170;
constexpr const char* kSecretFolder = "/run/secrets/blockmap";
constexpr const char* kSharedMemoryFolder = "/dev/shm";
constexpr const char* kCredentialsKey = "credentials.pem";
// The kubelet writes a Secret's files as root, so with this group any user of the image can read
// the credentials. An fsGroup would do that too, but the kubelet then also changes the group and
// the mode of every file on the user's volumes.
constexpr int kSecretGroup = 0;
// Stands for the pod's index. No argument or variable can have it.
constexpr absl::string_view kIndexMark("\0", 1);

// Kubernetes would expand a user's $(NAME), and reads $$ as $.
absl::StatusOr<std::string> PodText(const std::string& text) {
  if (!IsUtf8(text)) return BadInput("Kubernetes takes only UTF-8, which ", Quote(text), " is not");
  return absl::StrReplaceAll(text, {{"$", "$$"}, {kIndexMark, "$(JOB_COMPLETION_INDEX)"}});
}

class Manifests {
 public:
  Manifests(const LaunchJob& job, const ClusterRequest& request, const KubernetesOptions& options)
      : job_(job), request_(request), options_(options) {
    for (int j = 0; j < job.pservers; ++j) {
      start_.endpoints.push_back(absl::StrCat(HostOf(Role::kPserver, absl::StrCat(j)), ":", kPort));
    }
    // A pod counts as a machine.
    start_.torchrun = {.trainers = job.trainers,
                       .machines = job.trainers,
                       .master = {HostOf(Role::kTrainer, "0"), kDefaultMasterPort},
                       .run_id = request.name,
                       .max_restarts = job.options.max_restarts};
  }

  absl::Status Check() const {
    if (options_.image.empty()) return BadInput("--kubernetes needs an --image");
    if (!std::ranges::all_of(options_.image, absl::ascii_isgraph)) {
      return BadInput("--image: ", Quote(options_.image), " is not an image's name");
    }
    if (!job_.endpoints.empty()) {
      return BadInput("Kubernetes names the pservers itself; give --pservers a count");
    }
    for (const Resources* resources : {&request_.pserver, &request_.trainer}) {
      if (resources->slurm.empty()) continue;
      return BadInput(resources->slurm[0].flag.substr(2), " is for Slurm; leave it out");
    }
    if (const fs::path& folder = job_.options.pserver.checkpoints.folder;
        job_.saves() && !IsOnVolume(folder)) {
      return BadInput("checkpoints in ", Quote(folder.string()), " would go with their pod; give ",
                      "a --volume CLAIM:/PATH, and a folder that starts with that /PATH");
    }
    if (const std::string at_risk = ResultAtRisk(job_); !at_risk.empty()) {
      return BadInput("the job would lose ", at_risk, " when its pods end; give a --volume ",
                      "CLAIM:/PATH and --checkpoints /PATH/FOLDER, or --no-checkpoints to save ",
                      "nothing");
    }
    if (const fs::path file = job_.weights_file();
        !file.empty() && !IsOnVolume(file) && !job_.saves() && !job_.options.no_checkpoints) {
      return BadInput("the weights in ", Quote(file.string()), " would go with their pod; give a ",
                      "--volume CLAIM:/PATH, and a file that starts with that /PATH");
    }
    if (const fs::path& file = job_.options.pserver.job.profile;
        !file.empty() && !IsOnVolume(file)) {
      return BadInput("the profile ", Quote(file.string()), " would go with its pod; give a ",
                      "--volume CLAIM:/PATH, and a file that starts with that /PATH");
    }
    if (job_.plan && job_.options.replicas) {
      return BadInput("pods read the plan as it is; leave out --replicas, and transpile with it");
    }
    if (!job_.plan || job_.plan->map.target == Target::kNative ||
        job_.plan->map.pservers == start_.endpoints) {
      return absl::OkStatus();
    }
    return BadInput("pods read the plan as it is, and its programs name their pservers; transpile ",
                    "it with --pservers ", absl::StrJoin(start_.endpoints, ","));
  }

  absl::StatusOr<Json> Secret() const {
    Json secret = Object("v1", "Secret", request_.name);
    Json& data = secret["data"] = Json::object();
    for (const UserVariable& variable : job_.variables) {
      if (variable.is_from_shell) data[variable.name] = absl::Base64Escape(variable.value);
    }
    if (!HasCredentials()) return secret;
    ASSIGN_OR_RETURN(const TemporaryFolder scratch, TemporaryFolder::Create());
    fs::path file = transport::CredentialsPath(job_.options.pserver.job);
    if (file.empty()) {
      file = scratch.path() / kCredentialsKey;
      RETURN_IF_ERROR(transport::CreateCredentials(file));
    }
    ASSIGN_OR_RETURN(const std::string credentials, ReadFile(file));
    data[kCredentialsKey] = absl::Base64Escape(credentials);
    return secret;
  }

  absl::StatusOr<Json> List() const {
    Json service = Object("v1", "Service", request_.name);
    service["spec"] = {{"clusterIP", "None"},
                       {"publishNotReadyAddresses", true},
                       {"selector", Labels()},
                       {"ports", Json::array({{{"name", "pserver"}, {"port", kPort}}})}};
    ASSIGN_OR_RETURN(const Json pservers, IndexedJob(Role::kPserver));
    ASSIGN_OR_RETURN(const Json trainers, IndexedJob(Role::kTrainer));
    return Json{{"apiVersion", "v1"},
                {"kind", "List"},
                {"items", Json::array({service, pservers, trainers})}};
  }

 private:
  // A relative path is not, since only the image knows where it starts.
  bool IsOnVolume(const fs::path& path) const {
    return std::ranges::any_of(options_.volumes, [&](const std::string& volume) {
      const fs::path mount = volume.substr(volume.find(':') + 1);
      const fs::path inner = path.lexically_normal().lexically_relative(mount.lexically_normal());
      return !inner.empty() && *inner.begin() != "..";
    });
  }
  int64_t Replicas() const {
    return job_.plan ? job_.plan->map.replicas : job_.options.replicas.value_or(1);
  }
  bool HasCredentials() const {
    const JobOptions& given = job_.options.pserver.job;
    return !given.insecure || !given.credentials.empty();
  }
  std::string NameOf(Role role) const {
    return request_.name + (role == Role::kPserver ? "-pserver" : "-trainer");
  }
  std::string HostOf(Role role, absl::string_view index) const {
    return absl::StrCat(NameOf(role), "-", index, ".", request_.name);
  }
  Json Labels() const {
    return {{"app.kubernetes.io/name", "blockmap"}, {"app.kubernetes.io/instance", request_.name}};
  }
  Json Object(const char* version, const char* kind, const std::string& name) const {
    const Json notes = {{"kubernetes.io/description", kOwnFileMark}};
    return {{"apiVersion", version},
            {"kind", kind},
            {"metadata", {{"name", name}, {"labels", Labels()}, {"annotations", notes}}}};
  }

  Command CommandOf(Role role, const Resources& resources) const {
    ProcessSlot slot = {
        .role = role,
        .index = std::string(kIndexMark),
        .local_rank = "0",
        .address = HostOf(role, kIndexMark),
        .threads = resources.cpus.value_or(0),
        .files = {.executable = "blockmap", .plan = job_.options.plan},
        .torchrun = {.machine = std::string(kIndexMark), .threads = resources.cpus.value_or(0)}};
    if (HasCredentials()) slot.files.credentials = fs::path(kSecretFolder) / kCredentialsKey;
    if (role == Role::kPserver) {
      slot.port = absl::StrCat(kPort);
      slot.listen = JoinEndpoint({kEveryInterface, slot.port});
    }
    return RoleCommand(job_, start_, slot);
  }

  absl::StatusOr<Json> Variables(const Command& command) const {
    // A variable can refer only to those before it, and the Job controller would add this one last.
    const Json index = {
        {"fieldPath", "metadata.annotations['batch.kubernetes.io/job-completion-index']"}};
    Json variables =
        Json::array({{{"name", "JOB_COMPLETION_INDEX"}, {"valueFrom", {{"fieldRef", index}}}}});
    for (const std::string& variable : command.variables) {
      const size_t equals = variable.find('=');
      if (equals == std::string::npos) continue;
      const std::string name = variable.substr(0, equals);
      Json& entry = variables.emplace_back(Json{{"name", name}});
      const auto given = std::ranges::find(job_.variables, name, &UserVariable::name);
      if (given != job_.variables.end() && given->is_from_shell) {
        entry["valueFrom"]["secretKeyRef"] = {{"name", request_.name}, {"key", name}};
      } else {
        ASSIGN_OR_RETURN(entry["value"], PodText(variable.substr(equals + 1)));
      }
    }
    return variables;
  }

  absl::StatusOr<Json> Container(Role role) const {
    const Resources& resources = role == Role::kPserver ? request_.pserver : request_.trainer;
    const Command command = CommandOf(role, resources);
    Json container = {{"name", role == Role::kPserver ? "pserver" : "trainer"},
                      {"image", options_.image}};
    for (const std::string& word : command.arguments) {
      ASSIGN_OR_RETURN(container["command"].emplace_back(), PodText(word));
    }
    ASSIGN_OR_RETURN(container["env"], Variables(command));
    if (role == Role::kPserver && job_.saves() && job_.options.max_restarts > 0) {
      // Only its Job's uid tells a pod that replaces another from one of a new job.
      const Json uid = {{"fieldPath", "metadata.labels['controller-uid']"}};
      container["env"].push_back({{"name", "JOB_UID"}, {"valueFrom", {{"fieldRef", uid}}}});
      container["command"].push_back("--resume-job=$(JOB_UID)");
    }
    if (role == Role::kPserver && Replicas() > 1 && job_.options.max_restarts > 0) {
      container["command"].push_back("--join-if-running");
    }
    if (resources.cpus) container["resources"]["requests"]["cpu"] = absl::StrCat(*resources.cpus);
    if (resources.memory_mib) {
      container["resources"]["requests"]["memory"] = absl::StrCat(*resources.memory_mib, "Mi");
    }
    if (resources.gpus > 0) {
      container["resources"]["limits"]["nvidia.com/gpu"] = absl::StrCat(resources.gpus);
    }
    if (!options_.allows_root) {
      container["securityContext"] = {{"allowPrivilegeEscalation", false},
                                      {"capabilities", {{"drop", Json::array({"ALL"})}}},
                                      {"runAsNonRoot", true},
                                      {"seccompProfile", {{"type", "RuntimeDefault"}}}};
    }
    container["terminationMessagePolicy"] = "FallbackToLogsOnError";
    return container;
  }

  absl::Status Mount(Role role, Json& pod) const {
    const auto add = [&](const std::string& name, const std::string& path, const char* kind,
                         const Json& source) {
      pod["volumes"].push_back({{"name", name}, {kind, source}});
      pod["containers"][0]["volumeMounts"].push_back({{"name", name}, {"mountPath", path}});
    };
    if (HasCredentials()) {
      const Json item = {{"key", kCredentialsKey}, {"path", kCredentialsKey}};
      add("credentials", kSecretFolder, "secret",
          {{"secretName", request_.name}, {"defaultMode", 0440}, {"items", Json::array({item})}});
      pod["securityContext"]["supplementalGroups"] = Json::array({kSecretGroup});
    }
    const auto is_in_claim = [](char c) {
      return absl::ascii_islower(c) || absl::ascii_isdigit(c) || c == '-' || c == '.';
    };
    for (size_t n = 0; n < options_.volumes.size(); ++n) {
      const std::string& volume = options_.volumes[n];
      const size_t colon = volume.find(":/");
      const std::string claim = volume.substr(0, colon);
      if (colon == std::string::npos || claim.empty() || !std::ranges::all_of(claim, is_in_claim) ||
          !IsUtf8(volume)) {
        return BadInput("--volume: ", Quote(volume),
                        " is not CLAIM:/PATH, with a claim's name in lower case");
      }
      add(absl::StrCat("volume-", n), volume.substr(colon + 1), "persistentVolumeClaim",
          {{"claimName", claim}});
    }
    // A DataLoader's workers pass their batches through it, and a container's own has 64 MB.
    if (role == Role::kTrainer && !IsOnVolume(kSharedMemoryFolder)) {
      add("shared-memory", kSharedMemoryFolder, "emptyDir", {{"medium", "Memory"}});
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Json> IndexedJob(Role role) const {
    ASSIGN_OR_RETURN(const Json container, Container(role));
    Json pod = {{"restartPolicy", "Never"},
                {"subdomain", request_.name},
                {"enableServiceLinks", false},
                {"automountServiceAccountToken", false},
                // As process 1, a command without a handler would not die of SIGTERM.
                {"shareProcessNamespace", true},
                {"containers", Json::array({container})}};
    if (job_.saves()) pod["terminationGracePeriodSeconds"] = 300;
    RETURN_IF_ERROR(Mount(role, pod));
    const int pods = role == Role::kPserver ? job_.pservers : job_.trainers;
    // A restart of the job fails each of its pods once.
    const int64_t failures = std::min<int64_t>(job_.options.max_restarts, 10'000) * pods;
    // With replicas the job outlives a pserver whose restarts are used up.
    const int64_t spared = role == Role::kPserver ? Replicas() - 1 : 0;
    Json job = Object("batch/v1", "Job", NameOf(role));
    job["spec"] = {{"completionMode", "Indexed"},
                   {"completions", pods},
                   {"parallelism", pods},
                   {"backoffLimit", failures + spared},
                   // Only with this does a pod's delay depend on its own failures. Else it doubles
                   // with each failed pod of the Job, and the other role times out meanwhile.
                   {"backoffLimitPerIndex", failures},
                   {"maxFailedIndexes", spared},
                   // Or two pods could hold one index.
                   {"podReplacementPolicy", "Failed"},
                   {"template", {{"metadata", {{"labels", Labels()}}}, {"spec", pod}}}};
    // Our trainer is also refused if it is back before the pservers have given up on the last one.
    if (role == Role::kPserver || !job_.has_our_trainers()) {
      const Json refused = {{"operator", "In"}, {"values", Json::array({kBadInputStatus})}};
      job["spec"]["podFailurePolicy"]["rules"] =
          Json::array({{{"action", "FailJob"}, {"onExitCodes", refused}}});
    }
    return job;
  }

  const LaunchJob& job_;
  const ClusterRequest& request_;
  const KubernetesOptions& options_;
  JobStart start_;
};

}  // namespace

absl::Status WriteManifests(const LaunchJob& job, const ClusterRequest& request,
                            const KubernetesOptions& options, const fs::path& folder) {
  const Manifests manifests(job, request, options);
  RETURN_IF_ERROR(manifests.Check());
  ASSIGN_OR_RETURN(const Json list, manifests.List());
  ASSIGN_OR_RETURN(const Json secret, manifests.Secret());
  const fs::path list_file = folder / "manifests.json";
  RETURN_IF_ERROR(CheckIsOursToWrite(list_file));
  RETURN_IF_ERROR(WriteOwnFile(folder / "secret.json", secret.dump(2) + "\n", fs::perms{0600}));
  return WriteOwnFile(list_file, list.dump(2) + "\n", fs::perms{0666});
}

}  // namespace blockmap::launcher
