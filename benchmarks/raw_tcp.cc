// The floor for a step over TCP: two workers each send some bytes to a server on loopback, which
// returns as many once it has all. Nothing is computed.
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <barrier>
#include <cstdio>
#include <thread>
#include <vector>

#include "absl/strings/numbers.h"
#include "base/log.h"
#include "benchmarks/timing.h"

namespace {

constexpr int kWorkers = 2;
constexpr int kSteps = 35;

void Send(int socket, const std::vector<char>& bytes) {
  CHECK_EQ(send(socket, bytes.data(), bytes.size(), 0), std::ssize(bytes));
}

void Receive(int socket, std::vector<char>& bytes) {
  CHECK_EQ(recv(socket, bytes.data(), bytes.size(), MSG_WAITALL), std::ssize(bytes));
}

std::pair<int, int> Connection() {
  const int listener = socket(AF_INET, SOCK_STREAM, 0);
  const int caller = socket(AF_INET, SOCK_STREAM, 0);
  sockaddr_in loopback = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  auto* const address = reinterpret_cast<sockaddr*>(&loopback);
  socklen_t size = sizeof(loopback);
  CHECK(bind(listener, address, size) == 0 && listen(listener, 1) == 0 &&
        getsockname(listener, address, &size) == 0 && connect(caller, address, size) == 0);
  const int callee = accept(listener, nullptr, nullptr);
  const int on = 1;
  for (const int end : {caller, callee}) setsockopt(end, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
  return {caller, callee};
}

}  // namespace

int main(int argc, char** argv) {
  size_t size = 0;
  if (argc != 2 || !absl::SimpleAtoi(argv[1], &size) || size == 0) {
    std::fputs("usage: raw_tcp BYTES\n", stderr);
    return 2;
  }
  std::barrier all_received(kWorkers);
  std::vector<std::vector<double>> times(kWorkers);
  std::vector<std::jthread> threads;
  for (std::vector<double>& own_times : times) {
    const std::pair<int, int> ends = Connection();
    threads.emplace_back([&, ends] {
      std::vector<char> bytes(size);
      for (int step = 0; step < kSteps; ++step) {
        Receive(ends.second, bytes);
        all_received.arrive_and_wait();
        Send(ends.second, bytes);
      }
    });
    threads.emplace_back([&, ends] {
      std::vector<char> bytes(size);
      for (int step = 0; step < kSteps; ++step) {
        own_times.push_back(blockmap::benchmark::Milliseconds([&] {
          Send(ends.first, bytes);
          Receive(ends.first, bytes);
        }));
      }
    });
  }
  threads.clear();
  std::printf("{\"median_step_ms\": %.3f}\n", blockmap::benchmark::Median(times[0]));
}
