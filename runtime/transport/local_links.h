// Links between processes of one host and user: a Unix socket, which opens with each side's memory.
#pragma once

#include <sys/epoll.h>

#include <array>
#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "base/files.h"
#include "runtime/transport/hub.h"

namespace blockmap::transport {

// Poll and Wake need no lock. The other methods are called within the hub's events.
class LocalLinks {
 public:
  // `memory` is the descriptor to share with each peer, and must outlive this.
  static absl::StatusOr<std::unique_ptr<LocalLinks>> Create(Hub& hub, int memory);

  // Returns the name to connect to. It is in no file system, and only this network namespace has
  // it.
  absl::StatusOr<std::string> Listen();
  // False if the pserver that gave `name` is on another host, or another user's.
  bool Connect(const std::string& name, int pserver);
  // Links with that process end as if it had closed them.
  void HangUpOn(pid_t process);
  void CloseAll();

  // Waits for sockets, and Serve then handles them.
  void Poll(protocol::Duration timeout);
  void Serve();
  // Makes Poll return.
  void Wake() const;

 private:
  class Link;

  LocalLinks(Hub& hub, int memory);
  void Watch(int operation, int descriptor, uint32_t events) const;
  void Accept();
  void CheckFiles();
  void Adopt(FileDescriptor socket, std::optional<int> dialed);

  Hub& hub_;
  const int memory_;
  const FileDescriptor poller_;
  const FileDescriptor waker_;
  std::optional<FileDescriptor> listener_;
  absl::flat_hash_map<int, std::shared_ptr<Link>> links_;  // By socket.
  std::array<epoll_event, 64> ready_{};
  int ready_count_ = 0;
  std::vector<std::byte> received_;
};

}  // namespace blockmap::transport
