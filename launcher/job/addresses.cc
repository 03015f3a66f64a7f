#include "launcher/job/addresses.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <sys/utsname.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>

#include "absl/strings/match.h"
#include "base/status.h"

namespace blockmap::launcher {
namespace {

HostAndPort TextOf(const sockaddr& address) {
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  if (address.sa_family != AF_INET && address.sa_family != AF_INET6) return {};
  getnameinfo(&address, address.sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6),
              host.data(), host.size(), port.data(), port.size(), NI_NUMERICHOST | NI_NUMERICSERV);
  return {host.data(), port.data()};
}

HostAndPort EndOf(int socket, decltype(getsockname) ask) {
  sockaddr_storage address{};
  socklen_t size = sizeof address;
  ask(socket, reinterpret_cast<sockaddr*>(&address), &size);
  return TextOf(reinterpret_cast<const sockaddr&>(address));
}

}  // namespace

std::string JoinEndpoint(const HostAndPort& parts) {
  return absl::StrCat(absl::StrContains(parts.host, ':') ? "[" + parts.host + "]" : parts.host, ":",
                      parts.port);
}

absl::StatusOr<Addresses> LookUp(const std::string& endpoint) {
  const HostAndPort parts = SplitEndpoint(endpoint);
  const addrinfo hints = {.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(parts.host.c_str(), parts.port.c_str(), &hints, &found)) {
    return BadInput("cannot look up the host of ", endpoint, ": ", gai_strerror(error));
  }
  return Addresses(found, freeaddrinfo);
}

HostAndPort OwnEndOf(int socket) { return EndOf(socket, getsockname); }

HostAndPort FarEndOf(int socket) { return EndOf(socket, getpeername); }

bool IsNumeric(const std::string& host) {
  in6_addr address{};
  return inet_pton(absl::StrContains(host, ':') ? AF_INET6 : AF_INET, host.c_str(), &address) == 1;
}

bool NamesLoopback(const std::string& host) {
  return absl::EqualsIgnoreCase(host, "localhost") || host == "::1" ||
         (IsNumeric(host) && absl::StartsWith(host, "127."));
}

std::string HostName() {
  utsname system{};
  uname(&system);
  return system.nodename;
}

std::string MachineIdentity() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code unknown;
  return absl::StrCat(HostName(), "/", boot, "/",
                      std::filesystem::read_symlink("/proc/self/ns/net", unknown).string());
}

std::vector<std::string> AddressesOfInterface(const std::string& name) {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return {};
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> list(first, freeifaddrs);
  std::vector<std::string> addresses;
  for (const ifaddrs* each = first; each != nullptr; each = each->ifa_next) {
    if (each->ifa_addr == nullptr || (each->ifa_flags & IFF_UP) == 0) continue;
    if (name.empty() ? (each->ifa_flags & IFF_LOOPBACK) != 0 : name != each->ifa_name) continue;
    // A link-local address has a suffix, and means nothing on another machine.
    if (const std::string host = TextOf(*each->ifa_addr).host; IsNumeric(host)) {
      addresses.push_back(host);
    }
  }
  std::stable_partition(addresses.begin(), addresses.end(),
                        [](const std::string& host) { return !absl::StrContains(host, ':'); });
  return addresses;
}

}  // namespace blockmap::launcher
