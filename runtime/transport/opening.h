// The first thing that each side of a TCP connection says, inside TLS if there is any. Its layout
// is the same in every version, so that a mismatch can be explained.
#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "runtime/transport/stream.h"

namespace blockmap::transport {

// What a caller wants. Its text may give the number of a job among those that a script runs in
// turn.
enum class Service : uint16_t {
  kJob = 1,
  kPlan,    // To give a plan to a pserver that has none.
  kLaunch,  // To be an agent of `blockmap launch`.
  // These two end with their answer.
  kHold,     // That the pserver stays for the job with that number.
  kRelease,  // That it does not, since the script has ended.
  kServe,    // To read from a pserver of `blockmap serve`.
};

// What it is told. No number is also a service, so an echo is not taken for an answer.
enum class Answer : uint16_t {
  kAccepted = 101,  // The text names the callee's local socket, if it has one.
  kRefused,         // The text says why.
  kTryAgain,        // Likewise.
  kHasNoPlan,
  kIsInEarlierJob,
};

// Returns false if the socket does not take it at once, as any that is new and open does.
bool SendOpening(Stream& stream, uint16_t code, const std::string& text = "");

class OpeningReader {
 public:
  enum class Progress { kPending, kDone, kHungUp, kForeign };

  // Reads no byte beyond the opening.
  Progress Continue(Stream& stream);

  uint32_t version() const { return head_.version; }
  uint16_t code() const { return head_.code; }
  const std::string& text() const { return text_; }

 private:
  friend bool SendOpening(Stream& stream, uint16_t code, const std::string& text);

  struct Head {
    std::array<char, 8> magic = {'b', 'l', 'o', 'c', 'k', 'm', 'a', 'p'};
    uint32_t version = wire::kVersion;
    uint16_t code = 0;
    uint16_t text_bytes = 0;
  };

  Head head_;
  std::string text_;
  size_t read_ = 0;
};

}  // namespace blockmap::transport
