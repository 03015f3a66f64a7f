// The floor for a step over TCP: two workers each send some bytes to a server on loopback, which
// returns as many once it has all. Nothing is computed. With credentials, the bytes go under TLS.
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <openssl/ssl.h>
#include <sys/socket.h>

#include <barrier>
#include <cstdio>
#include <span>
#include <thread>
#include <vector>

#include "absl/strings/numbers.h"
#include "base/log.h"
#include "benchmarks/timing.h"
#include "runtime/transport/access.h"

namespace {

constexpr int kWorkers = 2;

// The socket, or OpenSSL above it with room for many records in each system call.
class End {
 public:
  End(int socket, SSL_CTX* tls, bool is_caller) : top_(BIO_new_socket(socket, BIO_CLOSE)) {
    if (tls == nullptr) return;
    BIO* const out = BIO_push(BIO_new(BIO_f_buffer()), BIO_new_socket(socket, BIO_NOCLOSE));
    BIO_set_write_buffer_size(out, 256 << 10);
    SSL* const ssl = SSL_new(tls);
    SSL_set_bio(ssl, top_, out);
    CHECK_EQ(is_caller ? SSL_connect(ssl) : SSL_accept(ssl), 1);
    top_ = BIO_new(BIO_f_ssl());
    BIO_set_ssl(top_, ssl, BIO_CLOSE);
    out_ = out;
  }

  void Send(std::span<const char> bytes) const {
    for (size_t done = 0; !bytes.empty(); bytes = bytes.subspan(done)) {
      CHECK_EQ(BIO_write_ex(top_, bytes.data(), bytes.size(), &done), 1);
    }
    if (out_ != nullptr) CHECK_EQ(BIO_flush(out_), 1);
  }

  void Receive(std::span<char> room) const {
    for (size_t done = 0; !room.empty(); room = room.subspan(done)) {
      CHECK_EQ(BIO_read_ex(top_, room.data(), room.size(), &done), 1);
    }
  }

 private:
  BIO* top_;
  BIO* out_ = nullptr;
};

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
  int steps = 0;
  if (argc < 3 || argc > 4 || !absl::SimpleAtoi(argv[1], &size) ||
      !absl::SimpleAtoi(argv[2], &steps) || size == 0 || steps < 1) {
    std::fputs("usage: raw_tcp BYTES STEPS [CREDENTIALS]\n", stderr);
    return 2;
  }
  const std::shared_ptr<SSL_CTX> tls =
      argc == 4 ? blockmap::transport::Access::Of({.credentials = argv[3]}).value().tls : nullptr;
  std::barrier all_received(kWorkers);
  std::vector<std::vector<double>> times(kWorkers);
  std::vector<std::jthread> threads;
  for (std::vector<double>& own_times : times) {
    const std::pair<int, int> sockets = Connection();
    threads.emplace_back([&, sockets] {
      const End server(sockets.second, tls.get(), false);
      std::vector<char> gradient(size), values(size);
      for (int step = 0; step < steps; ++step) {
        server.Receive(gradient);
        all_received.arrive_and_wait();
        server.Send(values);
      }
    });
    threads.emplace_back([&, sockets] {
      const End worker(sockets.first, tls.get(), true);
      std::vector<char> gradient(size), values(size);
      for (int step = 0; step < steps; ++step) {
        own_times.push_back(blockmap::benchmark::Milliseconds([&] {
          worker.Send(gradient);
          worker.Receive(values);
        }));
      }
    });
  }
  threads.clear();
  std::printf("{\"median_step_ms\": %.3f}\n", blockmap::benchmark::Median(times[0]));
}
