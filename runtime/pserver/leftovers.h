// What a pserver no longer needs, while tasks, links or background jobs may still be using it.
// Things are freed in the order in which they came, on the background thread.
#pragma once

#include <deque>
#include <memory>
#include <utility>

#include "runtime/pserver/share.h"
#include "runtime/server/shard_filler.h"

namespace blockmap::pserver {

class Leftovers {
 public:
  // `context` must outlive it.
  explicit Leftovers(const Context& context) : context_(context) {}

  void Add(std::shared_ptr<void> thing) { Keep({std::move(thing)}); }
  void Add(std::unique_ptr<Share> share) {
    server::Server* const server = share->server.get();
    Keep({std::move(share), server});
  }
  void Add(std::unique_ptr<server::ShardFiller> filler) {
    server::ShardFiller* const kept = filler.get();
    Keep({std::move(filler), nullptr, kept});
  }

  bool empty() const { return kept_.empty() && freeing_ == 0; }
  connection::Task* TakeTask() const;
  void Advance();

 private:
  struct Leftover {
    std::shared_ptr<void> thing;
    server::Server* server = nullptr;
    server::ShardFiller* filler = nullptr;
  };

  void Keep(Leftover leftover);

  const Context& context_;
  std::deque<Leftover> kept_;
  int freeing_ = 0;
  size_t passed_ = 0;  // So many of them have seen the end of all earlier background jobs.
};

}  // namespace blockmap::pserver
