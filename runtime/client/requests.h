// What a trainer has asked for, and has yet to get.
#pragma once

#include <vector>

#include "runtime/client/pserver_links.h"

namespace blockmap::client {

class Requests {
 public:
  // kFinished and kLeaveToWrite are Replies that carry nothing, and kRelease is a Bye.
  enum class Answer {
    kReply,
    kRows,
    kAllReduceResult,
    kSaveResult,
    kPreviewed,
    kFinished,
    kLeaveToWrite,
    kRelease
  };
  struct Request {
    int pserver = 0;
    Answer answer = Answer::kReply;
    int64_t max_attachment_bytes = 0;
    std::span<std::byte> rows;  // Where they go, unless they come through shared memory.
    bool is_open = true;
  };

  // At first every pserver owes a Done. `node` must outlive it.
  Requests(const connection::Node& node, int pservers);

  // Forgets all, for a new epoch.
  void Reset(int pservers);
  // Before that, the caller may ask for something from a pserver that is new in the epoch.
  void MakeRoomFor(int pservers) {
    if (pservers > std::ssize(owes_done_)) owes_done_.resize(pservers);
  }

  // Returns the id that its frame must have.
  wire::RequestId Add(const Request& request);
  // Null unless that pserver owes such an answer under that id.
  Request* Find(int pserver, wire::RequestId id, Answer answer);
  // Returns false if Find would return null.
  bool Complete(int pserver, wire::RequestId id, Answer answer);

  bool Awaits(Answer answer) const;

  // A Done has no id, since a trainer awaits one at a time from each pserver.
  void AwaitDone(int pserver);
  bool AwaitsDone(int pserver) const { return owes_done_[pserver]; }
  void CompleteDone(int pserver);
  bool awaits_any_done() const { return owed_dones_ > 0; }
  bool AwaitsDoneOfOtherThan(int pserver) const {
    return owed_dones_ > (owes_done_[pserver] ? 1 : 0);
  }

  bool is_waiting() const { return owed_dones_ + open_requests_ > 0; }
  // By pserver: whether it owes anything.
  std::vector<bool> Debtors() const;
  Duration waited() const { return node_.now() - waiting_since_; }
  void RestartWait() { waiting_since_ = node_.now(); }

 private:
  const connection::Node& node_;
  std::vector<Request> requests_;  // Since there was last none open. They have successive ids.
  wire::RequestId first_id_ = 1;
  int open_requests_ = 0;
  std::vector<bool> owes_done_;
  int owed_dones_;
  Duration waiting_since_{};
};

}  // namespace blockmap::client
