// Network addresses as text.
#pragma once

#include <netdb.h>

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "runtime/transport/tcp.h"

namespace blockmap::launcher {

inline constexpr const char* kLoopback = "127.0.0.1";
inline constexpr const char* kEveryInterface = "0.0.0.0";

using transport::HostAndPort;
using transport::SplitEndpoint;

std::string JoinEndpoint(const HostAndPort& parts);

using Addresses = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;
absl::StatusOr<Addresses> LookUp(const std::string& endpoint);

// Empty for what is no network socket.
HostAndPort OwnEndOf(int socket);
HostAndPort FarEndOf(int socket);

bool IsNumeric(const std::string& host);
// Judges by the spelling alone.
bool NamesLoopback(const std::string& host);

std::string HostName();
// Equal for processes that reach each other on loopback.
std::string MachineIdentity();

// Those of a network interface, or of all but loopback for an empty name. IPv4 comes first.
std::vector<std::string> AddressesOfInterface(const std::string& name);

}  // namespace blockmap::launcher
