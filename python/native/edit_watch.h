// Lets a script write to parameters that are views of the pservers' memory, and notices that it
// has.
//
// Their pages are read-only. The first write faults, and the handler then makes them all private
// and writable. Frameworks' version counters would miss a write through `.data` or NumPy.
#pragma once

#include <atomic>
#include <csignal>
#include <vector>

#include "runtime/client/buffers.h"

namespace blockmap::python {

// One at a time. The pages are left private and writable when it goes.
class EditWatch {
 public:
  explicit EditWatch(std::vector<client::ParameterPages> pages);
  EditWatch(const EditWatch&) = delete;
  EditWatch& operator=(const EditWatch&) = delete;
  ~EditWatch();

  static bool IsInUse();
  bool has_seen_a_write() const { return state_ != State::kWatching; }

  // Between these two the client may write its own pages, and the views show the pservers' values.
  void Suspend();
  void Resume();

 private:
  enum class State { kWatching, kOpening, kOpen };

  static void OnFault(int signal, siginfo_t* fault, void* context);
  bool Holds(const void* address) const;
  void Open();
  void ProtectOwnPages(int protection) const;
  void MapViews(int protection, int sharing) const;

  const std::vector<client::ParameterPages> pages_;
  std::atomic<State> state_ = State::kWatching;
};

}  // namespace blockmap::python
