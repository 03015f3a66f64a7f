// What this folder uses of Asio. It waits for sockets and timers, and we make the system calls, so
// that sockets are closed on exec, carry descriptors and are written by whichever thread has bytes.
#pragma once

#include <asio/io_context.hpp>
#include <asio/posix/stream_descriptor.hpp>
#include <asio/post.hpp>
#include <asio/steady_timer.hpp>
#include <chrono>
#include <functional>
#include <memory>

#include "runtime/transport/stream.h"

namespace blockmap::transport {

// One thread runs it.
using EventLoop = asio::io_context;

// Waits for a socket that it does not own, and must be destroyed or stopped before that is closed.
class SocketWatch {
 public:
  SocketWatch(EventLoop& loop, int socket) : descriptor_(loop, socket) {}
  SocketWatch(const SocketWatch&) = delete;
  SocketWatch& operator=(const SocketWatch&) = delete;
  ~SocketWatch() { Stop(); }

  template <typename Then>
  void WhenReadable(Then then) {
    Await(asio::posix::descriptor_base::wait_read, std::move(then));
  }
  template <typename Then>
  void WhenWritable(Then then) {
    Await(asio::posix::descriptor_base::wait_write, std::move(then));
  }
  // What was due already may still be called.
  void Stop() {
    if (descriptor_.is_open()) descriptor_.release();
  }

 private:
  template <typename Then>
  void Await(asio::posix::descriptor_base::wait_type event, Then then) {
    descriptor_.async_wait(event, [then = std::move(then)](const std::error_code& error) {
      if (error != asio::error::operation_aborted) then();
    });
  }

  asio::posix::stream_descriptor descriptor_;
};

void RunAfter(EventLoop& loop, std::chrono::nanoseconds pause, std::function<void()> then);

// What the two ends of a new socket say before it becomes a link.
class Handshake {
 public:
  enum class Need { kNothing, kBytes, kRoom };

  explicit Handshake(FileDescriptor socket)
      : stream_(std::make_unique<Stream>(std::move(socket))) {}
  virtual ~Handshake() = default;

  int socket() const { return stream_->socket(); }
  // Does what it can without waiting.
  virtual Need Continue() = 0;
  // Called once, when it needs nothing more or its time is up.
  virtual void End() = 0;

 protected:
  std::unique_ptr<Stream> stream_;
};

// Any thread may call it.
void RunHandshake(EventLoop& loop, std::unique_ptr<Handshake> handshake,
                  std::chrono::milliseconds timeout);

// A caller that is idle or slow is closed after so long.
inline constexpr std::chrono::seconds kHandshakeTimeout(20);

// Calls `on_caller` with each new socket, for as long as the loop runs.
void AcceptCallers(EventLoop& loop, FileDescriptor listener,
                   std::function<void(FileDescriptor socket)> on_caller);

}  // namespace blockmap::transport
