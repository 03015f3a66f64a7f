#include "launcher/remote/channel.h"

#include <fcntl.h>
#include <openssl/err.h>
#include <openssl/ssl.h>

#include <array>
#include <csignal>
#include <cstring>

#include "base/status.h"
#include "base/text.h"
#include "runtime/transport/credentials.h"

namespace blockmap::launcher {
namespace {

// Each direction has this, and then each message after its size in four bytes.
constexpr absl::string_view kOpening = "\001blockmap launch\001";
constexpr size_t kMaxNoiseBytes = 1 << 20;
constexpr uint32_t kMaxMessageBytes = 64 << 20;

BIO* OwningStream(FileDescriptor descriptor) {
  fcntl(descriptor.get(), F_SETFL, fcntl(descriptor.get(), F_GETFL) | O_NONBLOCK);
  return BIO_new_fd(descriptor.Release(), BIO_CLOSE);
}

int DescriptorOf(BIO* stream) { return static_cast<int>(BIO_get_fd(stream, nullptr)); }

}  // namespace

Channel::Channel(Stream in, Stream out)
    : in_(std::move(in)), out_(std::move(out)), unsent_(kOpening) {
  std::signal(SIGPIPE, SIG_IGN);
}

Channel Channel::OnDescriptors(FileDescriptor in, FileDescriptor out) {
  return {Stream(OwningStream(std::move(in)), BIO_free_all),
          Stream(OwningStream(std::move(out)), BIO_free_all)};
}

absl::StatusOr<Channel> Channel::OverTls(FileDescriptor socket,
                                         const std::filesystem::path& credentials, Side side) {
  RETURN_IF_ERROR(transport::ReadCredentials(credentials).status());
  const std::unique_ptr<SSL_CTX, void (*)(SSL_CTX*)> context(SSL_CTX_new(TLS_method()),
                                                             SSL_CTX_free);
  SSL_CTX* const tls = context.get();
  if (SSL_CTX_use_certificate_file(tls, credentials.c_str(), SSL_FILETYPE_PEM) != 1 ||
      SSL_CTX_use_PrivateKey_file(tls, credentials.c_str(), SSL_FILETYPE_PEM) != 1 ||
      SSL_CTX_load_verify_file(tls, credentials.c_str()) != 1) {
    return absl::UnavailableError("OpenSSL cannot use " + Quote(credentials.string()));
  }
  SSL_CTX_set_min_proto_version(tls, TLS1_3_VERSION);
  SSL_CTX_set_verify(tls, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, nullptr);
  SSL_CTX_set_mode(tls, SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER);
  const Stream stream(
      BIO_push(BIO_new_ssl(tls, side == Side::kCaller ? 1 : 0), OwningStream(std::move(socket))),
      BIO_free_all);
  return Channel(stream, stream);
}

void Channel::Send(const google::protobuf::MessageLite& message) {
  const auto size = static_cast<uint32_t>(message.ByteSizeLong());
  unsent_.append(reinterpret_cast<const char*>(&size), sizeof size);
  message.AppendToString(&unsent_);
  Flush();
}

// A failure is left for the reading side to find, after what the peer said last.
void Channel::Flush() {
  wants_room_ = false;
  for (size_t written = 0; unsent_bytes() > 0; sent_ += written) {
    ERR_clear_error();
    if (BIO_write_ex(out_.get(), &unsent_[sent_], unsent_bytes(), &written) == 1) continue;
    wants_room_ = BIO_should_write(out_.get()) != 0;
    break;
  }
  if (sent_ > unsent_.size() / 2) unsent_.erase(0, std::exchange(sent_, 0));
}

bool Channel::ReadMore() {
  if (!is_open_) return false;
  std::array<char, 64 << 10> bytes;
  size_t count = 0;
  ERR_clear_error();
  if (BIO_read_ex(in_.get(), bytes.data(), bytes.size(), &count) != 1) {
    is_open_ = BIO_should_retry(in_.get()) != 0;
    return false;
  }
  received_.append(bytes.data(), count);
  return true;
}

bool Channel::TakeMessage(google::protobuf::MessageLite& message) {
  if (!has_begun_) {
    const size_t start = absl::string_view(received_).find(kOpening);
    if (start == std::string::npos) {
      is_open_ &= received_.size() < kMaxNoiseBytes;
      return false;
    }
    received_.erase(0, start + kOpening.size());
    has_begun_ = true;
  }
  uint32_t size = 0;
  if (received_.size() < sizeof size) return false;
  std::memcpy(&size, received_.data(), sizeof size);
  if (size <= kMaxMessageBytes && received_.size() < sizeof size + size) return false;
  if (size > kMaxMessageBytes ||
      !message.ParseFromArray(&received_[sizeof size], static_cast<int>(size))) {
    return is_open_ = false;
  }
  received_.erase(0, sizeof size + size);
  return true;
}

bool Channel::Receive(google::protobuf::MessageLite& message) {
  Flush();
  while (!TakeMessage(message)) {
    if (ReadMore()) continue;
    Flush();  // The reading may have completed a handshake.
    return false;
  }
  return true;
}

std::vector<pollfd> Channel::awaited() const {
  return {{.fd = DescriptorOf(in_.get()), .events = POLLIN},
          {.fd = wants_room_ ? DescriptorOf(out_.get()) : -1, .events = POLLOUT}};
}

void Channel::Wait(std::chrono::milliseconds most) const {
  std::vector<pollfd> events = awaited();
  poll(events.data(), events.size(), static_cast<int>(most.count()));
}

}  // namespace blockmap::launcher
