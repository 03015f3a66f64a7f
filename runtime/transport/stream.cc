#include "runtime/transport/stream.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <climits>
#include <cstring>

#include "base/log.h"

namespace blockmap::transport {
namespace {

constexpr size_t kTlsRecordBytes = SSL3_RT_MAX_PLAIN_LENGTH;
// Enough for few system calls, and little enough to stay in the processor's cache.
constexpr size_t kMaxEncryptedBytes = size_t{256} << 10;

bool WouldBlock() { return errno == EAGAIN || errno == EINTR; }

// OpenSSL writes its records to a string, so that it never has to be called again for the same
// bytes, and so that a closed socket raises no SIGPIPE.
const BIO_METHOD* AppendingMethod() {
  static const BIO_METHOD* const kMethod = [] {
    BIO_METHOD* const method = BIO_meth_new(BIO_TYPE_SOURCE_SINK, "blockmap");
    BIO_meth_set_write(method, [](BIO* bio, const char* bytes, int size) {
      static_cast<std::string*>(BIO_get_data(bio))->append(bytes, size);
      return size;
    });
    BIO_meth_set_ctrl(
        method, [](BIO*, int command, long, void*) { return command == BIO_CTRL_FLUSH ? 1L : 0L; });
    return method;
  }();
  return kMethod;
}

}  // namespace

Stream::~Stream() {
  SSL_free(ssl_);
  HangUp();
}

void Stream::HangUp() const { shutdown(socket(), SHUT_RDWR); }

bool Stream::is_peer_of_another_role() const {
  return ssl_ != nullptr &&
         X509_cmp(SSL_get0_peer_certificate(ssl_), SSL_get_certificate(ssl_)) != 0;
}

void Stream::StartTls(SSL_CTX& context, bool is_caller) {
  ssl_ = SSL_new(&context);
  BIO* const in = BIO_new_socket(socket(), BIO_NOCLOSE);
  BIO* const out = BIO_new(AppendingMethod());
  CHECK(ssl_ != nullptr && in != nullptr && out != nullptr) << "OpenSSL is out of memory";
  BIO_set_data(out, &encrypted_);
  BIO_set_init(out, 1);
  SSL_set_bio(ssl_, in, out);
  is_caller ? SSL_set_connect_state(ssl_) : SSL_set_accept_state(ssl_);
}

Stream::TlsProgress Stream::ContinueTls() {
  ERR_clear_error();
  const int error = SSL_get_error(ssl_, SSL_do_handshake(ssl_));
  // A handshake is far shorter than an empty socket's buffer.
  const bool is_sent = SendBuffered() && !has_buffered();
  if (error == SSL_ERROR_SSL) return TlsProgress::kRejected;
  if (is_sent && error == SSL_ERROR_WANT_READ) return TlsProgress::kPending;
  return is_sent && error == SSL_ERROR_NONE ? TlsProgress::kDone : TlsProgress::kHungUp;
}

Stream::Result Stream::Read(std::span<std::byte> room) {
  if (ssl_ == nullptr) {
    const ssize_t bytes = recv(socket(), room.data(), room.size(), 0);
    if (bytes > 0) return {static_cast<size_t>(bytes)};
    return {0, bytes == 0 || !WouldBlock()};
  }
  ERR_clear_error();
  Result result;
  for (size_t bytes = 0; result.bytes < room.size(); result.bytes += bytes) {
    if (SSL_read_ex(ssl_, &room[result.bytes], room.size() - result.bytes, &bytes) == 1) continue;
    result.has_ended = SSL_get_error(ssl_, 0) != SSL_ERROR_WANT_READ;
    break;
  }
  return result;
}

Stream::Result Stream::WritePlain(std::span<const wire::Bytes> pieces) const {
  std::array<iovec, IOV_MAX> vectors;
  msghdr message = {.msg_iov = vectors.data()};
  for (const wire::Bytes piece : pieces.first(std::min(pieces.size(), vectors.size()))) {
    vectors[message.msg_iovlen++] = {const_cast<std::byte*>(piece.data()), piece.size()};
  }
  const ssize_t bytes = sendmsg(socket(), &message, MSG_NOSIGNAL);
  return bytes >= 0 ? Result{static_cast<size_t>(bytes)} : Result{0, !WouldBlock()};
}

// Each record has a fixed cost, so short pieces are gathered into full ones.
Stream::Result Stream::Encrypt(std::span<const wire::Bytes> pieces) {
  std::array<std::byte, kTlsRecordBytes> record;
  size_t gathered = 0;
  Result result;
  const auto encrypt = [&](const std::byte* bytes, size_t size) {
    result.has_ended |= size > 0 && SSL_write(ssl_, bytes, static_cast<int>(size)) <= 0;
  };
  for (wire::Bytes piece : pieces) {
    piece = piece.first(std::min(piece.size(), kMaxEncryptedBytes - result.bytes));
    result.bytes += piece.size();
    for (size_t size = 0; !piece.empty(); piece = piece.subspan(size)) {
      size = gathered == 0 ? piece.size() / record.size() * record.size() : 0;
      encrypt(piece.data(), size);
      if (size > 0) continue;
      size = std::min(piece.size(), record.size() - gathered);
      std::memcpy(&record[gathered], piece.data(), size);
      if ((gathered += size) == record.size()) encrypt(record.data(), std::exchange(gathered, 0));
    }
    if (result.bytes == kMaxEncryptedBytes) break;
  }
  encrypt(record.data(), gathered);
  return result;
}

bool Stream::SendBuffered() {
  if (!has_buffered()) return true;
  const ssize_t bytes = send(socket(), &encrypted_[sent_], encrypted_.size() - sent_, MSG_NOSIGNAL);
  if (bytes < 0) return WouldBlock();
  if ((sent_ += bytes) == encrypted_.size()) {
    encrypted_.clear();
    sent_ = 0;
  }
  return true;
}

Stream::Result Stream::Write(std::span<const wire::Bytes> pieces) {
  if (ssl_ == nullptr) return WritePlain(pieces);
  if (!SendBuffered()) return {0, true};
  if (has_buffered()) return {};
  Result result = Encrypt(pieces);
  result.has_ended |= !SendBuffered();
  return result;
}

}  // namespace blockmap::transport
