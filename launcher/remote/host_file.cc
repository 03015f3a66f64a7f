#include "launcher/remote/host_file.h"

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "base/status.h"
#include "base/text.h"
#include "launcher/job/addresses.h"
#include "plan/endpoints.h"

namespace blockmap::launcher {
namespace {

constexpr int64_t kMaxHostFileBytes = 4 << 20;
constexpr size_t kMaxHosts = 4096;
constexpr int kMostLikelySlots = 1024;
constexpr int kSshPort = 22;
constexpr int kLastPort = 65'535;

// Double or single quotes keep spaces in a word, and a word that starts with # ends the line.
absl::StatusOr<std::vector<std::string>> WordsOf(absl::string_view line) {
  std::vector<std::string> words;
  char quote = 0;
  bool is_in_word = false;
  for (const char c : line) {
    if (quote == 0 && absl::ascii_isspace(c)) {
      is_in_word = false;
      continue;
    }
    if (!is_in_word && c == '#') break;
    if (!std::exchange(is_in_word, true)) words.emplace_back();
    if (quote == 0 ? c == '"' || c == '\'' : c == quote) {
      quote = quote == 0 ? c : '\0';
    } else {
      words.back() += c;
    }
  }
  if (quote != 0) return BadInput("a quote is not closed");
  return words;
}

bool IsHost(const std::string& host) {
  return !absl::StrContains(host, ',') && ParseEndpoints(JoinEndpoint({host, "1"})).ok();
}

absl::Status CheckDestination(const std::string& destination) {
  const size_t host_start = destination.rfind('@') + 1;
  const absl::string_view user = absl::string_view(destination).substr(0, host_start);
  const auto is_plain = [](char c) {
    return absl::ascii_isalnum(c) || absl::StrContains("._-@\\", c);
  };
  if (IsHost(destination.substr(host_start)) && std::ranges::all_of(user, is_plain) &&
      user != "@" && !absl::StartsWith(user, "-")) {
    return absl::OkStatus();
  }
  return BadInput(
      Quote(destination), " is no host; write one [USER@]HOST a line",
      absl::StrContains(destination, ':') ? ", and numbers as in port=2222 or trainers=4" : "");
}

absl::Status ReadNumber(const std::string& word, absl::string_view value, int least, int most,
                        std::optional<int>& target) {
  if (absl::SimpleAtoi(value, &target.emplace()) && target >= least && target <= most) {
    return absl::OkStatus();
  }
  return BadInput(Quote(word), " needs a whole number from ", least, " to ", most);
}

absl::Status ReadSetting(const std::string& word, absl::flat_hash_set<std::string>& seen,
                         HostEntry& host) {
  auto [key, value] =
      std::pair<std::string, std::string>(absl::StrSplit(word, absl::MaxSplits('=', 1)));
  absl::AsciiStrToLower(&key);
  // The other spellings are Paddle's, Open MPI's and MPICH's.
  if (key == "workers") key = "trainers";
  if (key == "count" || key == "cpu") key = "slots";
  if (key == "username" || key == "user-name" || key == "user_name") key = "user";
  if (key == "ifhn") key = "address";
  if (value.empty()) {
    return BadInput(Quote(word), " is no setting; write NAME=VALUE");
  }
  if (!seen.insert(key == "slots" ? "trainers" : key).second) {
    return BadInput(QuoteIfOdd(key), " is given twice");
  }
  if (key == "slots") return ReadNumber(word, value, 0, kMaxTrainers, host.request.slots);
  if (key == "user") {
    if (absl::StrContains(host.destination, '@')) return BadInput("the user is given twice");
    host.destination = absl::StrCat(value, "@", host.destination);
    return CheckDestination(host.destination);
  }
  if (key == "pservers") return ReadNumber(word, value, 0, kMaxPservers, host.request.pservers);
  if (key == "trainers") return ReadNumber(word, value, 0, kMaxTrainers, host.request.trainers);
  if (key == "port") return ReadNumber(word, value, 1, kLastPort, host.port);
  const std::string path =
      absl::StartsWith(value, "~/") || value == "~" ? "." + value.substr(1) : value;
  if (key == "address") {
    if (!IsHost(value)) return BadInput(Quote(word), " needs a host name or an address alone");
    host.address = value;
  } else if (key == "dir") {
    host.folder = path;
  } else if (key == "blockmap") {
    host.executable = path;
  } else if (key != "max_slots" && key != "max-slots" && key != "binding") {  // For MPI alone.
    return BadInput("there is no setting ", Quote(key),
                    "; there are pservers, trainers, slots, user, port, address, dir and blockmap");
  }
  return absl::OkStatus();
}

// Open MPI also takes "slots = 4".
std::vector<std::string> WithSettingsJoined(const std::vector<std::string>& words) {
  std::vector<std::string> joined;
  bool awaits_value = false;
  for (const std::string& word : words) {
    if (joined.size() > 1 && (awaits_value || word.starts_with('='))) {
      joined.back() += word;
    } else {
      joined.push_back(word);
    }
    awaits_value = word == "=";
  }
  return joined;
}

// MPICH's "host:4".
absl::Status SplitOffSlots(std::vector<std::string>& words) {
  const size_t colon = words[0].find(':');
  int slots = 0;
  if (colon == std::string::npos || !absl::SimpleAtoi(words[0].substr(colon + 1), &slots)) {
    return absl::OkStatus();
  }
  if (slots == kSshPort || slots > kMostLikelySlots) {
    return BadInput(Quote(words[0]), " could give a port or slots; write port=", slots,
                    " or slots=", slots);
  }
  words[0].resize(colon);
  words.push_back(absl::StrCat("slots=", slots));
  return absl::OkStatus();
}

class HostList {
 public:
  absl::Status AddLine(absl::string_view line) {
    ASSIGN_OR_RETURN(std::vector<std::string> words, WordsOf(line));
    if (words.empty()) return absl::OkStatus();
    words = WithSettingsJoined(words);
    RETURN_IF_ERROR(SplitOffSlots(words));
    RETURN_IF_ERROR(CheckDestination(words[0]));
    HostEntry host = {.destination = words[0]};
    absl::flat_hash_set<std::string> seen;
    for (const std::string& word : std::span(words).subspan(1)) {
      RETURN_IF_ERROR(ReadSetting(word, seen, host));
    }
    const auto [place, is_new] = places_.try_emplace(
        std::pair(absl::AsciiStrToLower(host.destination), host.port.value_or(0)), hosts_.size());
    if (!is_new) return AddSlots(std::move(host), hosts_[place->second]);
    if (hosts_.size() == kMaxHosts) return BadInput("a job has at most ", kMaxHosts, " hosts");
    hosts_.push_back(std::move(host));
    return absl::OkStatus();
  }

  std::vector<HostEntry> Hosts() && {
    for (HostEntry& host : hosts_) {
      if (has_line_per_slot_ && host.request == ShareRequest()) host.request.slots = 1;
    }
    return std::move(hosts_);
  }

 private:
  absl::Status AddSlots(HostEntry again, HostEntry& first) {
    const int more = again.request.slots.value_or(1);
    has_line_per_slot_ |= !again.request.slots;
    again.destination = first.destination;
    again.request.slots = first.request.slots;
    if (again != first || first.request.pservers || first.request.trainers) {
      return BadInput(first.destination, " is listed already; give its settings on one line");
    }
    first.request.slots = std::min<int>(first.request.slots.value_or(1) + more, kMaxTrainers);
    return absl::OkStatus();
  }

  std::vector<HostEntry> hosts_;
  // By the destination in lower case, and its port or 0.
  absl::flat_hash_map<std::pair<std::string, int>, size_t> places_;
  bool has_line_per_slot_ = false;  // As batch systems write them.
};

}  // namespace

absl::StatusOr<std::vector<HostEntry>> ParseHostFile(absl::string_view text) {
  if (absl::StrContains(text, '\0')) return BadInput("it is UTF-16 or no text; save it as UTF-8");
  // The last two come with lines that were copied from a web page.
  const std::string clean = absl::StrReplaceAll(
      text, {{"\r\n", "\n"}, {"\r", "\n"}, {"\uFEFF", ""}, {"\u00A0", " "}, {"\u200B", ""}});
  HostList list;
  int number = 0;
  for (const absl::string_view line : absl::StrSplit(clean, '\n')) {
    ++number;
    RETURN_IF_ERROR(InContext(absl::StrCat("line ", number), list.AddLine(line)));
  }
  std::vector<HostEntry> hosts = std::move(list).Hosts();
  if (hosts.empty()) return BadInput("it lists no host");
  return hosts;
}

absl::StatusOr<std::vector<HostEntry>> ReadHostFile(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const std::string text, ReadFileStart(path, kMaxHostFileBytes + 1));
  absl::StatusOr<std::vector<HostEntry>> hosts =
      std::ssize(text) > kMaxHostFileBytes
          ? BadInput("a host file has at most ", BytesText(kMaxHostFileBytes))
          : ParseHostFile(text);
  if (!hosts.ok()) return InContext(Quote(path.string()), hosts.status());
  return hosts;
}

}  // namespace blockmap::launcher
