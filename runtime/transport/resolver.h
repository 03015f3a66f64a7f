// From "HOST:PORT" to addresses.
#pragma once

#include <asio/ip/tcp.hpp>
#include <chrono>
#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "runtime/transport/event_loop.h"

namespace blockmap::transport {

using TcpAddress = asio::ip::tcp::endpoint;
// Distinct, and in the order in which to try them.
using Resolution = absl::StatusOr<std::vector<TcpAddress>>;

// It may wait long for a name server.
Resolution Resolve(const std::string& endpoint);

// Any thread may call it, and `then` runs in the loop. A name server that does not answer holds up
// neither other calls nor the end of the loop, as it would with Asio's own resolver.
void ResolveSoon(EventLoop& loop, const std::string& endpoint, std::chrono::milliseconds timeout,
                 std::function<void(const Resolution&)> then);

}  // namespace blockmap::transport
