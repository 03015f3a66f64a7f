#include "runtime/transport/resolver.h"

#include <algorithm>
#include <future>
#include <thread>

#include "runtime/transport/tcp.h"

namespace blockmap::transport {
namespace {

constexpr std::chrono::milliseconds kResolutionPollPeriod(2);

void AwaitResolution(EventLoop& loop, const std::shared_future<Resolution>& answer,
                     std::chrono::steady_clock::time_point deadline,
                     const std::function<void(const Resolution&)>& then) {
  RunAfter(loop, kResolutionPollPeriod, [&loop, answer, deadline, then] {
    if (answer.wait_for(std::chrono::seconds(0)) == std::future_status::ready) {
      return then(answer.get());
    }
    if (std::chrono::steady_clock::now() < deadline) {
      return AwaitResolution(loop, answer, deadline, then);
    }
    then(absl::UnavailableError("the name server does not answer"));
  });
}

}  // namespace

Resolution Resolve(const std::string& endpoint) {
  const HostAndPort name = SplitEndpoint(endpoint);
  EventLoop loop;
  std::error_code error;
  std::vector<TcpAddress> addresses;
  for (const auto& found : asio::ip::tcp::resolver(loop).resolve(name.host, name.port, error)) {
    if (std::ranges::count(addresses, found.endpoint()) == 0) addresses.push_back(found.endpoint());
  }
  if (error) return absl::UnavailableError(error.message());
  return addresses;
}

void ResolveSoon(EventLoop& loop, const std::string& endpoint, std::chrono::milliseconds timeout,
                 std::function<void(const Resolution&)> then) {
  std::error_code is_name;
  asio::ip::make_address(SplitEndpoint(endpoint).host, is_name);
  if (!is_name) {
    return asio::post(loop, [endpoint, then = std::move(then)] { then(Resolve(endpoint)); });
  }
  std::packaged_task<Resolution()> lookup([endpoint] { return Resolve(endpoint); });
  const std::shared_future<Resolution> answer = lookup.get_future();
  std::thread(std::move(lookup)).detach();
  AwaitResolution(loop, answer, std::chrono::steady_clock::now() + timeout, then);
}

}  // namespace blockmap::transport
