// Gets a cluster's machines ready for a job: addresses, ports and files.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "launcher/launch/job.h"
#include "launcher/launch/role_command.h"
#include "launcher/remote/node.h"
#include "launcher/remote/node_resources.h"
#include "runtime/checkpoint/folder.h"

namespace blockmap::launcher {

// A script may run several jobs in turn, and each has checkpoints of its own.
struct SavedPoint {
  int job = 1;
  checkpoint::Label label;

  // Its path within the folder of checkpoints.
  std::string Text() const;
};

// The job and the cluster must outlive it. It holds this machine's ports, and kills its strays.
class Deployment {
 public:
  Deployment(const LaunchJob& job, Cluster& cluster);

  // Learns about the machines, and reserves the ports of the pservers and of trainer 0.
  absl::Status Reserve(const std::string& job_id);
  // In place of that, for a dry run: guesses, and touches no machine.
  void UsePlaceholders();
  const std::vector<std::string>& endpoints() const { return start_.endpoints; }

  // Refuses what the job's processes would refuse on their machines, and changes nothing.
  absl::Status Preflight(bool resumes);

  // `files` are on this machine. Those that cannot see them get copies.
  absl::Status Distribute(const JobFiles& files);

  // The pservers in order, and then the trainers.
  std::vector<Command> Commands(bool resumes, int64_t restarts = 0) const;

  // For a pserver that joins the running job. It keeps `endpoints[index]` if that is a port of
  // this job's on a host that is not lost, and else goes to the host with the fewest pservers.
  absl::StatusOr<Command> JoinerCommand(int index, std::vector<std::string> endpoints);
  // Between two starts: takes over the pservers of a job that was resized, placed in the same way.
  // This changes the cluster's shares.
  absl::Status Adopt(std::vector<std::string> endpoints);

  // Between two starts of the job: kills the daemons that its commands have left.
  void KillStrays();
  // As the first pserver's machine sees the folder. Nothing if there is none, or no answer.
  std::optional<SavedPoint> NewestCheckpoint();
  // Whether the job keeps checkpoints. Pservers that get their plan from trainer 0 may only decide
  // then, and pserver 0 shows it by creating the folder.
  bool Saves();
  // Once the job is over: removes a default folder of checkpoints in which nothing was saved.
  void RemoveUnusedFolder();

 private:
  struct NodeState {
    proto::MachineFacts facts;
    std::string address;
    JobFiles files;
  };
  struct Port {
    size_t node = 0;
    std::string listen;
  };
  using RequestOfNode = std::function<std::optional<proto::Request>(size_t node)>;

  absl::StatusOr<std::vector<proto::Report::Done>> AskAll(const RequestOfNode& request_of);
  absl::StatusOr<proto::Report::Done> Ask(const Node& node, const proto::Request& request);
  absl::StatusOr<proto::Report::Done> AskFirstPserversNode(const proto::Request& request);
  absl::StatusOr<proto::Report::Done> FindCheckpoint();
  bool IsOnOneMachine() const;
  std::string AddressOf(size_t node) const;
  std::string ListeningAddress(size_t node) const;
  absl::Status ReserveFreePorts();
  absl::Status ReserveGivenPorts();
  absl::Status ProvideEndpoint(int index, std::vector<std::string>& endpoints);
  absl::Status SendFile(const std::filesystem::path& file, const std::filesystem::path& name,
                        std::filesystem::path JobFiles::*known_as);
  absl::Status ReserveMasterPort();
  std::optional<size_t> MasterNode() const;
  int ThreadsAt(size_t node, std::vector<int> Share::*role) const;
  std::vector<TorchrunWorker> LayOutTrainers(TorchrunJob& job) const;
  Command CommandAt(size_t node, const JobStart& start, ProcessSlot slot, int index) const;

  const LaunchJob& job_;
  Cluster& cluster_;
  NodeResources here_;
  std::vector<NodeState> node_states_;  // By node.
  JobStart start_;
  std::map<std::string, Port> ports_;  // By endpoint, for every pserver that there has been.
  int plans_sent_ = 0;
};

}  // namespace blockmap::launcher
