// Gets a team's machines ready for a job: addresses, ports and files.
#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "launcher/launch/job.h"
#include "launcher/launch/role_command.h"
#include "launcher/remote/team.h"
#include "launcher/remote/workplace.h"
#include "runtime/checkpoint/folder.h"

namespace blockmap::launcher {

// The job and the team must outlive it. It holds this machine's ports, and kills its strays.
class Deployment {
 public:
  Deployment(const LaunchJob& job, const Team& team);

  // Learns about the machines, and reserves the pservers' ports.
  absl::Status Reserve(const std::string& job_id);
  // In place of that, for a dry run: guesses, and touches no machine.
  void Imagine();
  const std::vector<std::string>& endpoints() const { return start_.endpoints; }

  // Refuses what the job's processes would refuse on their machines, and changes nothing.
  absl::Status Preflight(bool resumes);

  // `files` are on this machine. Those that cannot see them get copies.
  absl::Status Distribute(const JobFiles& files);

  // The pservers in order, and then the trainers.
  std::vector<Command> Commands(bool resumes) const;

  // Between two starts of the job: kills the daemons that its commands have left.
  void Sweep();
  // As the first pserver's machine sees the folder. Nothing if there is none, or no answer.
  std::optional<checkpoint::Label> NewestCheckpoint();
  // Whether the job keeps checkpoints. Pservers that get their plan from trainer 0 may only decide
  // then, and pserver 0 shows it by creating the folder.
  bool Saves();
  // Once the job is over: removes a default folder of checkpoints in which nothing was saved.
  void Tidy();

 private:
  struct Station {
    proto::MachineFacts facts;
    std::string address;
    JobFiles files;
  };
  using OrderOfSite = std::function<std::optional<proto::Order>(size_t site)>;

  absl::StatusOr<std::vector<proto::Report::Done>> AskAll(const OrderOfSite& order_of);
  absl::StatusOr<proto::Report::Done> AskFirstPserversSite(const proto::Order& order);
  absl::StatusOr<proto::Report::Done> SurveyCheckpoints();
  bool IsOnOneMachine() const;
  std::string AddressOf(size_t site) const;
  std::string ListeningAddress(size_t site) const;
  absl::Status ReserveFreePorts();
  absl::Status ReserveGivenPorts();
  absl::Status SendFile(const std::filesystem::path& file, const std::filesystem::path& name,
                        std::filesystem::path JobFiles::*known_as);
  int ThreadsAt(size_t site) const;

  const LaunchJob& job_;
  const Team& team_;
  Workplace here_;
  std::vector<Station> stations_;  // By site.
  JobStart start_;
  std::vector<std::string> listens_;  // By pserver.
};

}  // namespace blockmap::launcher
