#include "python/native/edit_watch.h"

#include <sched.h>
#include <sys/mman.h>

#include <algorithm>
#include <utility>

#include "transpiler/base/status.h"

namespace blockmap::python {
namespace {

std::atomic<EditWatch*> current = nullptr;
struct sigaction earlier_handler;

}  // namespace

EditWatch::EditWatch(std::vector<client::ParameterPages> pages) : pages_(std::move(pages)) {
  current = this;
  Resume();
}

EditWatch::~EditWatch() {
  Open();
  current = nullptr;
  struct sigaction handler {};
  sigaction(SIGSEGV, nullptr, &handler);
  if (handler.sa_sigaction == OnFault) sigaction(SIGSEGV, &earlier_handler, nullptr);
}

bool EditWatch::IsInUse() { return current != nullptr; }

// On return the instruction runs again. A fault that is not ours then meets the earlier handler.
void EditWatch::OnFault(int signal, siginfo_t* fault, void* /*context*/) {
  const bool was_sent = fault->si_code <= 0;
  if (EditWatch* watch = current; watch != nullptr && !was_sent && watch->Holds(fault->si_addr)) {
    return watch->Open();
  }
  // Only once, since that handler may hand the signal back.
  const struct sigaction next = std::exchange(earlier_handler, {});
  sigaction(signal, &next, nullptr);
  if (was_sent) raise(signal);
}

bool EditWatch::Holds(const void* address) const {
  return std::ranges::any_of(pages_, [&](const client::ParameterPages& each) {
    return address >= each.pages.data() && address < each.pages.data() + each.pages.size();
  });
}

// The threads of one operation all fault at about the same time.
void EditWatch::Open() {
  if (State expected = State::kWatching;
      state_.compare_exchange_strong(expected, State::kOpening)) {
    MapViews(PROT_READ | PROT_WRITE, MAP_PRIVATE);
    ProtectOwnPages(PROT_READ | PROT_WRITE);
    state_ = State::kOpen;
  }
  while (state_ == State::kOpening) sched_yield();
}

void EditWatch::Suspend() {
  if (state_.exchange(State::kWatching) == State::kOpen) MapViews(PROT_READ, MAP_SHARED);
  ProtectOwnPages(PROT_READ | PROT_WRITE);
}

// Something else, such as faulthandler, may have taken the signal since the last time.
void EditWatch::Resume() {
  struct sigaction handler {};
  handler.sa_sigaction = OnFault;
  handler.sa_flags = SA_SIGINFO | SA_ONSTACK;
  struct sigaction replaced {};
  sigaction(SIGSEGV, &handler, &replaced);
  if (replaced.sa_sigaction != OnFault) earlier_handler = replaced;
  ProtectOwnPages(PROT_READ);
}

void EditWatch::ProtectOwnPages(int protection) const {
  for (const client::ParameterPages& each : pages_) {
    if (each.descriptor >= 0) continue;
    BLOCKMAP_CHECK(mprotect(each.pages.data(), each.pages.size(), protection) == 0);
  }
}

void EditWatch::MapViews(int protection, int sharing) const {
  for (const client::ParameterPages& each : pages_) {
    if (each.descriptor < 0) continue;
    BLOCKMAP_CHECK(mmap(each.pages.data(), each.pages.size(), protection, sharing | MAP_FIXED,
                        each.descriptor, each.offset) != MAP_FAILED);
  }
}

}  // namespace blockmap::python
