#include "plan/endpoints.h"

#include <arpa/inet.h>

#include <algorithm>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/status.h"
#include "base/text.h"

namespace blockmap {
namespace {

constexpr int kFirstPort = 6170;
constexpr int kLastPort = 65'535;

bool AllDigits(absl::string_view text) {
  return !text.empty() && std::ranges::all_of(text, absl::ascii_isdigit);
}

// One spelling for each host, to find duplicates; empty if `host` is not one.
std::string CanonicalHost(absl::string_view host) {
  in6_addr address{};
  if (absl::ConsumePrefix(&host, "[")) {
    const bool valid = absl::ConsumeSuffix(&host, "]") &&
                       inet_pton(AF_INET6, std::string(host).c_str(), &address) == 1;
    return valid ? absl::StrCat("[", absl::string_view(reinterpret_cast<const char*>(&address),
                                                       sizeof address))
                 : "";
  }
  const auto in_name = [](char c) { return absl::ascii_isalnum(c) || absl::StrContains(".-_", c); };
  constexpr size_t kLongestHostName = 253;
  if (host.size() > kLongestHostName || !std::ranges::all_of(host, in_name) ||
      absl::StartsWith(host, "-") || absl::StartsWith(host, ".") || absl::StrContains(host, "..")) {
    return "";
  }
  const std::string lower = absl::AsciiStrToLower(host);
  const bool numeric = lower.find_first_not_of("0123456789.") == std::string::npos;
  if (numeric && inet_pton(AF_INET, lower.c_str(), &address) != 1) return "";
  return lower == "localhost" ? "127.0.0.1" : lower;
}

absl::Status BadCount(absl::string_view count) {
  return BadInput("the number of pservers must be from 1 to ", kMaxPservers, ", not ", count);
}

}  // namespace

absl::StatusOr<std::vector<std::string>> ParseEndpoints(absl::string_view text) {
  text = absl::StripAsciiWhitespace(text);
  std::vector<std::string> endpoints;
  if (AllDigits(absl::StripPrefix(text, "-"))) {
    int count = 0;
    if (!absl::SimpleAtoi(text, &count) || count < 1 || count > kMaxPservers) return BadCount(text);
    for (int j = 0; j < count; ++j) endpoints.push_back(absl::StrCat("127.0.0.1:", kFirstPort + j));
    return endpoints;
  }
  absl::flat_hash_map<std::pair<std::string, int>, size_t> seen;
  // A shell loop that builds the list leaves a comma at its end.
  for (absl::string_view endpoint : absl::StrSplit(absl::StripSuffix(text, ","), ',')) {
    endpoint = absl::StripAsciiWhitespace(endpoint);
    const size_t colon = std::min(endpoint.rfind(':'), endpoint.size());
    const absl::string_view host = endpoint.substr(0, colon);
    const absl::string_view digits = absl::StripPrefix(endpoint.substr(colon), ":");
    const std::string canonical = CanonicalHost(host);
    int port = 0;
    if (canonical.empty() || !AllDigits(digits) || !absl::SimpleAtoi(digits, &port) || port < 1 ||
        port > kLastPort) {
      return BadInput("pserver endpoint ", Quote(endpoint),
                      " is malformed; write a count, or HOST:PORT,HOST:PORT with ports from 1 to "
                      "65535 and IPv6 addresses in brackets");
    }
    const auto [earlier, is_new] = seen.try_emplace({canonical, port}, endpoints.size());
    if (!is_new) {
      return BadInput("pserver endpoint ", Quote(endpoint), " is a duplicate of pserver ",
                      earlier->second, ", ", Quote(endpoints[earlier->second]),
                      "; give each pserver its own host or port");
    }
    endpoints.push_back(absl::StrCat(host, ":", port));
  }
  if (endpoints.size() > kMaxPservers) return BadCount(absl::StrCat(endpoints.size()));
  return endpoints;
}

std::vector<int> NumberHosts(const std::vector<std::string>& endpoints) {
  absl::flat_hash_map<std::string, int> numbers;
  std::vector<int> hosts;
  hosts.reserve(endpoints.size());
  for (const absl::string_view endpoint : endpoints) {
    const std::string host = CanonicalHost(endpoint.substr(0, endpoint.rfind(':')));
    hosts.push_back(numbers.try_emplace(host, static_cast<int>(numbers.size())).first->second);
  }
  return hosts;
}

}  // namespace blockmap
