#include "launcher/job/membership.h"

#include <initializer_list>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/status.h"
#include "base/text.h"
#include "launcher/job/addresses.h"
#include "plan/endpoints.h"

namespace blockmap::launcher {
namespace {

using Endpoints = std::vector<std::string>;

constexpr int kPaddlePort = 6174;
constexpr int kLastPort = 65'535;

struct Setting {
  std::string name;  // Empty if no variable gives it.
  std::string value;

  explicit operator bool() const { return !name.empty(); }
  std::string Text() const { return absl::StrCat(name, "=", Quote(value)); }
};

absl::Status Contradiction(const Setting& first, const Setting& second) {
  return BadInput(first.Text(), " contradicts ", second.Text(), "; unset one of them");
}

// Paddle's releases have different names for one thing. An empty variable counts as unset.
absl::StatusOr<Setting> Read(const Environment& environment,
                             std::initializer_list<const char*> synonyms) {
  Setting found;
  for (const char* name : synonyms) {
    const Setting setting = {
        name, std::string(absl::StripAsciiWhitespace(absl::NullSafeStringView(environment(name))))};
    if (setting.value.empty()) continue;
    if (found && !absl::EqualsIgnoreCase(found.value, setting.value)) {
      return Contradiction(found, setting);
    }
    if (!found) found = setting;
  }
  return found;
}

absl::StatusOr<int> Number(const Setting& setting, int least, int most) {
  int number = 0;
  if (!absl::SimpleAtoi(setting.value, &number) || number < least || number > most) {
    return BadInput(setting.Text(), " is not a whole number from ", least, " to ", most);
  }
  return number;
}

absl::Status CheckRole(Role role, const Environment& environment) {
  ASSIGN_OR_RETURN(const Setting setting,
                   Read(environment, {"TRAINING_ROLE", "PADDLE_TRAINING_ROLE"}));
  if (!setting) return absl::OkStatus();
  const std::string value = absl::AsciiStrToUpper(setting.value);
  const bool pserver = value == "PSERVER";
  if (!pserver && value != "TRAINER" && value != "WORKER") {
    return BadInput(setting.Text(), " is not a role here; write PSERVER or TRAINER");
  }
  if (pserver == (role == Role::kPserver)) return absl::OkStatus();
  return BadInput(setting.Text(), ", but this is a ", pserver ? "trainer" : "pserver",
                  "; run `blockmap ", pserver ? "pserver" : "trainer",
                  "` instead, or correct the variable");
}

absl::StatusOr<Endpoints> ParseList(const std::string& source, const std::string& list) {
  absl::StatusOr<Endpoints> endpoints = ParseEndpoints(list);
  if (!endpoints.ok()) return InContext(source, endpoints.status());
  return endpoints;
}

// The releases before Fleet list hosts, which all use one port.
absl::StatusOr<Endpoints> HostsWithPort(const Setting& hosts, const Environment& environment) {
  ASSIGN_OR_RETURN(const Setting given,
                   Read(environment, {"PADDLE_INIT_PORT", "PADDLE_PSERVER_PORT"}));
  ASSIGN_OR_RETURN(const int port, given ? Number(given, 1, kLastPort) : kPaddlePort);
  Endpoints endpoints;
  for (absl::string_view host : absl::StrSplit(hosts.value, ',', absl::SkipWhitespace())) {
    endpoints.push_back(absl::StrCat(absl::StripAsciiWhitespace(host), ":", port));
  }
  return ParseList(hosts.name + ", which lists hosts without ports", absl::StrJoin(endpoints, ","));
}

absl::StatusOr<Endpoints> FindPservers(const std::string& flag, const Environment& environment,
                                       const BlockMap& map) {
  if (!flag.empty()) return ParseList("--pservers", flag);
  ASSIGN_OR_RETURN(const Setting list, Read(environment, {"PADDLE_PSERVERS_IP_PORT_LIST"}));
  ASSIGN_OR_RETURN(const Setting hosts,
                   Read(environment, {"PADDLE_INIT_PSERVERS", "PADDLE_PSERVER_IPS"}));
  if (!list) return hosts ? HostsWithPort(hosts, environment) : map.pservers;
  if (!absl::StrContains(list.value, ':')) {
    return BadInput(list.Text(), " has no port; write HOST:PORT,HOST:PORT");
  }
  ASSIGN_OR_RETURN(Endpoints endpoints, ParseList(list.name, list.value));
  if (hosts) {
    ASSIGN_OR_RETURN(const Endpoints others, HostsWithPort(hosts, environment));
    if (others != endpoints) return Contradiction(list, hosts);
  }
  return endpoints;
}

absl::StatusOr<int> FindTrainers(std::optional<int64_t> flag, const Environment& environment,
                                 const BlockMap& map) {
  if (flag) return Number({"--trainers", absl::StrCat(*flag)}, 1, kMaxTrainers);
  ASSIGN_OR_RETURN(const Setting count,
                   Read(environment, {"PADDLE_TRAINERS_NUM", "PADDLE_TRAINERS", "TRAINERS"}));
  return count ? Number(count, 1, kMaxTrainers) : map.trainers;
}

absl::StatusOr<int> FindRank(const Environment& environment, int trainers) {
  ASSIGN_OR_RETURN(const Setting rank,
                   Read(environment, {"PADDLE_TRAINER_ID", "PADDLE_INIT_TRAINER_ID"}));
  if (rank) return Number(rank, 0, trainers - 1);
  if (trainers == 1) return 0;
  return BadInput("which of the ", trainers,
                  " trainers is this? Give --rank, or set PADDLE_TRAINER_ID");
}

std::string PlainHost(absl::string_view host) {
  const std::string lower = absl::AsciiStrToLower(host);
  return lower == "localhost" ? "127.0.0.1" : lower;
}

// Paddle gives a pserver no index: its place in the list is its identity.
absl::StatusOr<int> FindOwnEndpoint(const Environment& environment, const Endpoints& pservers) {
  ASSIGN_OR_RETURN(const Setting host, Read(environment, {"POD_IP", "PADDLE_CURRENT_IP"}));
  ASSIGN_OR_RETURN(const Setting port,
                   Read(environment, {"PADDLE_PORT", "PADDLE_INIT_PORT", "PADDLE_PSERVER_PORT"}));
  ASSIGN_OR_RETURN(const int number, port ? Number(port, 1, kLastPort) : 0);
  std::vector<int> matches;
  for (int j = 0; j < std::ssize(pservers); ++j) {
    const HostAndPort listed = SplitEndpoint(pservers[j]);
    if ((!host || PlainHost(listed.host) == PlainHost(host.value)) &&
        (!port || listed.port == absl::StrCat(number))) {
      matches.push_back(j);
    }
  }
  if (matches.size() == 1) return matches[0];
  if (!matches.empty()) {
    return BadInput("which of pservers ", IndexRanges(matches),
                    " is this? Give --index, or set POD_IP and PADDLE_PORT");
  }
  return BadInput("none of the pservers ", absl::StrJoin(pservers, ","), " has ",
                  host ? host.Text() : "", host && port ? " and " : "", port ? port.Text() : "",
                  "; spell this pserver as the list does, or give --index");
}

absl::StatusOr<int> FindIndex(Role role, std::optional<int64_t> flag,
                              const Environment& environment, const Membership& job) {
  if (role == Role::kTrainer) {
    return flag ? Number({"--rank", absl::StrCat(*flag)}, 0, job.trainers - 1)
                : FindRank(environment, job.trainers);
  }
  return flag ? Number({"--index", absl::StrCat(*flag)}, 0,
                       static_cast<int>(job.pservers.size()) - 1)
              : FindOwnEndpoint(environment, job.pservers);
}

}  // namespace

absl::StatusOr<Membership> FindMembership(Role role, const MembershipFlags& flags,
                                          const Environment& environment, const BlockMap& map) {
  if (!flags.index) RETURN_IF_ERROR(CheckRole(role, environment));
  Membership membership;
  ASSIGN_OR_RETURN(membership.pservers, FindPservers(flags.pservers, environment, map));
  if (membership.pservers.empty()) {
    return BadInput("without a plan, give --pservers or set PADDLE_PSERVERS_IP_PORT_LIST");
  }
  ASSIGN_OR_RETURN(membership.trainers, FindTrainers(flags.trainers, environment, map));
  ASSIGN_OR_RETURN(membership.index, FindIndex(role, flags.index, environment, membership));
  return membership;
}

}  // namespace blockmap::launcher
