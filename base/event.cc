#include "base/event.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"

namespace blockmap {
namespace {

// In the order of Event::Kind.
constexpr std::array<absl::string_view, 17> kEventKindNames = {
    "debug",   "info",   "notice", "waiting",     "progress",     "block_map",
    "warning", "error",  "exit",   "started",     "listening",    "joined",
    "saved",   "failed", "epoch",  "replaceable", "needs_restart"};
static_assert(kEventKindNames.size() == static_cast<size_t>(Event::Kind::kNeedsRestart) + 1);

// A user's script holds the descriptor too, and could write to it without ever ending a line.
constexpr size_t kMaxEventBytes = 16 << 20;

}  // namespace

Event MakeEvent(Event::Kind kind, absl::string_view role, absl::string_view message) {
  return {.kind = kind,
          .role = std::string(role),
          .message = std::string(message),
          .unix_microseconds = absl::ToUnixMicros(absl::Now())};
}

std::string LogLineOf(const Event& event) {
  if (event.kind == Event::Kind::kExit) return absl::StrCat("blockmap: ", event.message, "\n");
  const char* severity = "";
  if (event.kind == Event::Kind::kWarning) severity = "warning: ";
  if (event.kind == Event::Kind::kError) severity = "error: ";
  return absl::StrCat(
      absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ ", absl::FromUnixMicros(event.unix_microseconds),
                       absl::UTCTimeZone()),
      event.role, ": ", severity, event.message, "\n");
}

std::string EncodeEvent(const Event& event) {
  nlohmann::json object = {{"kind", std::string(kEventKindNames[static_cast<size_t>(event.kind)])},
                           {"role", event.role},
                           {"message", event.message},
                           {"unix_microseconds", event.unix_microseconds}};
  if (!event.culprit.empty()) object["culprit"] = event.culprit;
  if (event.step != 0) object["step"] = event.step;
  if (!event.absent.empty()) object["absent"] = event.absent;
  return object.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
}

std::optional<Event> DecodeEvent(absl::string_view line) {
  try {
    const auto object = nlohmann::json::parse(line.begin(), line.end());
    const auto kind = object.at("kind").get<std::string>();
    const auto* const name = std::ranges::find(kEventKindNames, absl::string_view(kind));
    if (name == kEventKindNames.end()) return std::nullopt;
    return Event{.kind = static_cast<Event::Kind>(name - kEventKindNames.begin()),
                 .role = object.at("role").get<std::string>(),
                 .message = object.at("message").get<std::string>(),
                 .culprit = object.value("culprit", ""),
                 .step = object.value("step", int64_t{0}),
                 .unix_microseconds = object.at("unix_microseconds").get<int64_t>(),
                 .absent = object.value("absent", std::vector<int>())};
  } catch (const nlohmann::json::exception&) {
    return std::nullopt;
  }
}

std::vector<Event> EventDecoder::Feed(absl::string_view bytes) {
  std::vector<Event> events;
  for (size_t end = bytes.find('\n'); end != absl::string_view::npos; end = bytes.find('\n')) {
    partial_line_.append(bytes.data(), end);
    if (std::optional<Event> event = DecodeEvent(partial_line_))
      events.push_back(*std::move(event));
    partial_line_.clear();
    bytes.remove_prefix(end + 1);
  }
  if (partial_line_.size() < kMaxEventBytes) partial_line_.append(bytes.data(), bytes.size());
  return events;
}

}  // namespace blockmap
