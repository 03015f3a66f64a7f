// What every process does on every link: cut the stream into records, tell slow peers from dead
// ones, and pass on the end of the job. rejoin.cc carries a stream over to a new link. It has no
// sockets, threads or clocks. The caller serialises calls.
#pragma once

#include <chrono>
#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/status/statusor.h"
#include "blockmap/client.h"
#include "runtime/protocol/link.h"

namespace blockmap::protocol {

using Duration = std::chrono::nanoseconds;
using Logger = std::function<void(const std::string& message)>;

// Above zero, and not to be guessed.
int64_t RandomToken();
// "30 s", "0.25 s".
std::string SecondsText(Duration duration);
// A peer's text, made fit for one line of a log.
std::string TextOf(Bytes payload);
// "pserver 1 at 10.0.0.2:6170".
std::string PserverName(const BlockMap& map, int index);

// What the plan does not say, and processes must yet agree on, in words that a refusal can show. An
// empty text agrees with any.
struct Terms {
  std::string start;    // "--seed 0 and no --init"
  std::string batches;  // "--batch-size 64 on 1437 samples"
};

struct Peer {
  enum class Standing {
    kStranger,  // It has not said who it is. Nothing that it does harms the job.
    kGuest,     // It has, and may still go away.
    kMember,    // The job ends if it does.
    kParting,   // It has been sent a last record, and should now close the link.
    kCut,
  };

  Link* link = nullptr;
  std::string name;  // "trainer 1"
  Standing standing = Standing::kStranger;
  bool is_pserver = false;
  int index = -1;
  Duration ping_every{};  // Zero until it is known.
  int64_t received_bytes = 0;
  // The caller's, from its Hello. It tells a process from an earlier or later one of the same rank.
  int64_t incarnation = 0;

  bool is_heard() const { return standing < Standing::kParting; }

  // The rest is the base machine's own.
  bool is_dialed = false;
  Header header;
  size_t header_bytes = 0;
  std::span<std::byte> payload;
  int64_t payload_bytes = 0;
  std::vector<int64_t> scratch;
  Duration silence{};
  Duration since_ping{};
  Duration patience{};  // What is left for a stranger to speak, or a parting peer to close.
  bool unflushed = false;
  int64_t acknowledged_bytes = 0;  // Of those received.
  std::unique_ptr<Link> stand_in;  // Keeps the outbox while there is no link.
  bool wants_dial = false;
  bool is_doubted = false;  // Its link was closed for being silent, to try another.
  bool has_started_over = false;
  bool is_rejoining = false;  // A new link, which has asked to go on with an old one's stream.
};

class Machine {
 public:
  Machine(const JobOptions& options, Terms terms, Logger log);
  virtual ~Machine() = default;

  // Call it before each event, and at least every tick_period(). The clock starts at zero.
  void Advance(Duration now);
  Duration tick_period() const;

  // `dialed` is the index of the pserver that we called, and absent if the peer called us.
  void Opened(Link& link, std::optional<int> dialed);
  virtual void DialFailed(int pserver, const std::string& reason) = 0;
  // The dial goes on, but something other than a late start seems to be wrong.
  void DialStalled(const std::string& hint);
  // Called to dial a pserver again, within an event.
  void set_redial(std::function<void(int pserver)> redial) { redial_ = std::move(redial); }
  // Where the rest of a payload goes. A link may read straight into it, and then pass that on.
  std::span<std::byte> AwaitedPayload(const Link& link) const;
  void Received(Link& link, Bytes bytes);
  void Lost(Link& link, const std::string& reason);

  // Long work comes in slices, so that links are served in between.
  virtual bool HasWork() const { return false; }
  virtual void Work() {}
  // Call it after each event.
  void Flush();

  // Ends the job, and tells every peer why.
  void Fail(const absl::Status& failure);
  // Present once this process's part in the job is over.
  const std::optional<absl::Status>& outcome() const { return outcome_; }
  // It has an outcome, and its peers have had their chance to hear of it.
  bool is_over() const { return outcome_.has_value() && peers_.empty(); }

 protected:
  virtual void OnOpened(Peer& peer) = 0;
  // Says where a record's payload goes. It is called for every record, before OnRecord.
  virtual absl::StatusOr<std::span<std::byte>> Place(Peer& peer, const Header& header) = 0;
  // A failure of either is the peer's fault. It ends the job only if that is a member.
  virtual absl::Status OnRecord(Peer& peer, const Header& header, Bytes payload) = 0;
  // The peer may no longer be used. It has left, or was never a member.
  virtual void OnGone(Peer& peer) = 0;
  virtual void OnTick() = 0;
  // What to tell a peer with a ping.
  virtual std::string News(const Peer& /*peer*/) const { return ""; }
  virtual bool IsSaving() const { return false; }
  // Whether the job goes on if this member dies or is cut off.
  virtual bool CanLose(const Peer& /*peer*/) const { return false; }

  // For payloads that need no place of their own.
  static absl::StatusOr<std::span<std::byte>> PlaceInScratch(Peer& peer, const Header& header,
                                                             int64_t most_bytes);
  static absl::Status Unexpected(const Header& header);

  // The peer's outbox, which the next Flush sends.
  Outbox& To(Peer& peer);
  // Opens the talk with a pserver. `index` is our own rank, or place among the pservers.
  void SayHello(Peer& pserver, const BlockMap& map, bool from_pserver, int index);
  // Sends a last record.
  void Part(Peer& peer, Kind kind, absl::string_view text = "");
  // Closes the link without a word.
  void Cut(Peer& peer);
  // Its link is lost, or it has missed two pings.
  bool IsFaltering(const Peer& peer) const;
  // Says goodbye to every peer.
  void Succeed();
  // Takes a peer's wish as to how often it is pinged.
  void PingEvery(Peer& peer, int64_t wished_milliseconds) const;
  int64_t wanted_ping_milliseconds() const;
  // How often a process that waits says so.
  Duration report_period() const;
  Duration now() const { return now_; }

  const JobOptions options_;
  const Terms terms_;
  const Logger log_;
  // A peer for which more than this waits to be sent or acknowledged is at fault.
  int64_t most_held_bytes_ = std::numeric_limits<int64_t>::max();
  std::string dial_hint_;  // Empty, or "; " and the last of DialStalled.

 private:
  void Tick(Peer& peer, Duration elapsed);
  absl::Status StartRecord(Peer& peer);
  absl::Status EndRecord(Peer& peer);
  void OnAbort(Peer& peer, const std::string& why, bool was_cut_off);
  void Reject(Peer& peer, const absl::Status& fault);
  void Retire(Peer& peer, Peer::Standing standing);
  void GiveUpOn(Peer& peer, const std::string& why);

  // rejoin.cc
  static bool CanRejoin(const Peer& peer);
  static void Acknowledge(Peer& peer);
  void Suspend(Peer& peer);
  void TryToReach(Peer& peer);
  Peer* FindSuspended(int pserver) const;
  void AskToRejoin(Peer& fresh);
  absl::Status OnRejoin(Peer& fresh, const Header& header);
  absl::Status OnAnswerToRejoin(Peer& fresh, const Header& header);
  absl::Status TakeOver(Peer& known, Peer& fresh, int64_t position);

  const int64_t incarnation_;
  std::function<void(int pserver)> redial_;
  absl::flat_hash_set<int> greeted_;  // The pservers that have had our Hello.

  Duration now_{};
  Duration last_tick_{};
  std::vector<std::unique_ptr<Peer>> peers_;  // In a fixed order, so that a simulation replays.
  absl::flat_hash_map<const Link*, Peer*> peer_of_;
  std::vector<Peer*> unflushed_;
  std::optional<absl::Status> outcome_;
};

}  // namespace blockmap::protocol
