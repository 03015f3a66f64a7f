// Bytes over a socket, in plain or under TLS. No call waits.
#pragma once

#include <openssl/types.h>

#include <span>
#include <string>
#include <vector>

#include "base/files.h"
#include "runtime/wire/frame.h"

namespace blockmap::transport {

// Without TLS one thread may read while another writes. With it, one thread does both.
class Stream {
 public:
  struct Result {
    size_t bytes = 0;
    bool has_ended = false;  // Nothing will follow these bytes.
  };
  enum class TlsProgress { kPending, kDone, kHungUp, kRejected };

  // `socket` does not block.
  explicit Stream(FileDescriptor socket) : socket_(std::move(socket)) {}
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream();

  int socket() const { return socket_.get(); }
  bool is_encrypted() const { return ssl_ != nullptr; }
  // Whether the peer has other credentials than this side, as a reader does.
  bool is_peer_of_another_role() const;

  void StartTls(SSL_CTX& context, bool is_caller);
  // While it is pending, call again when the socket can be read.
  TlsProgress ContinueTls();

  // Fills less than `room` only if nothing more has arrived.
  Result Read(std::span<std::byte> room);
  // Takes some of the bytes, and none if the socket has no room. Even with no pieces, it sends what
  // is buffered.
  Result Write(std::span<const wire::Bytes> pieces);
  // Whether bytes that Write has taken still wait for room in the socket.
  bool has_buffered() const { return sent_ < encrypted_.size(); }

  // The peer sees the end of the stream, even if a forked child holds the socket too. What has
  // arrived can still be read.
  void HangUp() const;

 private:
  Result WritePlain(std::span<const wire::Bytes> pieces) const;
  Result Encrypt(std::span<const wire::Bytes> pieces);
  bool SendBuffered();

  const FileDescriptor socket_;
  SSL* ssl_ = nullptr;
  std::string encrypted_;
  size_t sent_ = 0;
};

}  // namespace blockmap::transport
