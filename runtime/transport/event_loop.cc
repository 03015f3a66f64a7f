#include "runtime/transport/event_loop.h"

#include <sys/socket.h>

#include <cerrno>
#include <optional>

namespace blockmap::transport {
namespace {

class HandshakeRunner : public std::enable_shared_from_this<HandshakeRunner> {
 public:
  HandshakeRunner(EventLoop& loop, std::unique_ptr<Handshake> handshake)
      : handshake_(std::move(handshake)), watch_(loop, handshake_->socket()), timer_(loop) {}

  void Start(std::chrono::milliseconds timeout) {
    timer_.expires_after(timeout);
    timer_.async_wait([self = shared_from_this()](const std::error_code&) { self->End(); });
    Continue();
  }

 private:
  void Continue() {
    if (handshake_ == nullptr) return;
    const Handshake::Need need = handshake_->Continue();
    if (need == Handshake::Need::kNothing) return End();
    const auto again = [self = shared_from_this()] { self->Continue(); };
    need == Handshake::Need::kBytes ? watch_.WhenReadable(again) : watch_.WhenWritable(again);
  }

  void End() {
    if (handshake_ == nullptr) return;
    watch_.Stop();
    timer_.cancel();
    std::exchange(handshake_, nullptr)->End();
  }

  std::unique_ptr<Handshake> handshake_;
  SocketWatch watch_;
  asio::steady_timer timer_;
};

class Acceptor : public std::enable_shared_from_this<Acceptor> {
 public:
  Acceptor(EventLoop& loop, FileDescriptor listener, std::function<void(FileDescriptor)> on_caller)
      : loop_(loop),
        listener_(std::move(listener)),
        watch_(loop, listener_.get()),
        on_caller_(std::move(on_caller)) {}

  // A few at a time, since anyone can call, and go on calling.
  void Accept() {
    constexpr int kMaxCallersInATurn = 16;
    const auto again = [self = shared_from_this()] { self->Accept(); };
    for (int count = 0; count < kMaxCallersInATurn; ++count) {
      const int socket = accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
      if (socket >= 0) {
        on_caller_(FileDescriptor(socket));
      } else if (errno == EAGAIN) {
        break;
      } else {
        // A caller for which there is no descriptor stays in line, and would keep the thread busy.
        return RunAfter(loop_, std::chrono::milliseconds(50), again);
      }
    }
    watch_.WhenReadable(again);
  }

 private:
  EventLoop& loop_;
  const FileDescriptor listener_;
  SocketWatch watch_;
  const std::function<void(FileDescriptor)> on_caller_;
};

}  // namespace

void RunAfter(EventLoop& loop, std::chrono::nanoseconds pause, std::function<void()> then) {
  const auto timer = std::make_shared<asio::steady_timer>(loop, pause);
  timer->async_wait([timer, then = std::move(then)](const std::error_code&) { then(); });
}

void RunHandshake(EventLoop& loop, std::unique_ptr<Handshake> handshake,
                  std::chrono::milliseconds timeout) {
  const auto runner = std::make_shared<HandshakeRunner>(loop, std::move(handshake));
  asio::post(loop, [runner, timeout] { runner->Start(timeout); });
}

void AcceptCallers(EventLoop& loop, FileDescriptor listener,
                   std::function<void(FileDescriptor)> on_caller) {
  const auto acceptor = std::make_shared<Acceptor>(loop, std::move(listener), std::move(on_caller));
  asio::post(loop, [acceptor] { acceptor->Accept(); });
}

}  // namespace blockmap::transport
