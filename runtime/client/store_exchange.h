// Sends a trainer's requests for the store to the owners of their blocks, and takes the replies.
#pragma once

#include <utility>
#include <vector>

#include "runtime/client/requests.h"
#include "runtime/client/store_requests.h"

namespace blockmap::client {

class StoreExchange {
 public:
  struct Reply {
    wire::SharedBuffer bytes;
    int64_t next_shard = 0;
  };

  // Both must outlive it.
  StoreExchange(PserverLinks& links, Requests& requests) : links_(links), requests_(requests) {}

  // The earlier ones must have their replies.
  void Ask(std::vector<StoreRequest> requests) {
    asked_ = std::move(requests);
    Send();
  }
  // Again, for a new epoch. Repeating a write changes nothing.
  void Send() {
    for (const StoreRequest& request : asked_) {
      const auto send_to = [&](int pserver) {
        links_.Send(pserver, request.message,
                    requests_.Add({pserver, Requests::Answer::kReply, request.max_reply_bytes}),
                    wire::PayloadOf(request.attachment));
      };
      const Roster& roster = links_.roster();
      if (request.block == nullptr) {
        request.writes ? links_.ForEachPresent(send_to)
                       : send_to(roster.PrimaryOf(*request.replicated));
      } else {
        request.writes ? roster.ForEachOwner(*request.block, send_to)
                       : send_to(roster.PrimaryOf(*request.block));
      }
    }
  }
  void OnReply(const Envelope& envelope) {
    reply_ = {envelope.attachment, envelope.message.reply().next_shard()};
    if (!requests_.Awaits(Requests::Answer::kReply)) asked_.clear();
  }
  // Of the last that was answered.
  Reply TakeReply() { return std::exchange(reply_, {}); }

 private:
  PserverLinks& links_;
  Requests& requests_;
  std::vector<StoreRequest> asked_;
  Reply reply_;
};

}  // namespace blockmap::client
