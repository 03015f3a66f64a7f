#include "runtime/transport/access.h"

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>

#include "base/status.h"
#include "runtime/transport/credentials.h"
#include "runtime/transport/owned.h"

namespace blockmap::transport {
namespace {

// A TLS record has 16 KiB, so without this each would cost two system calls.
constexpr size_t kReadAheadBytes = size_t{256} << 10;

Owned<BIO, BIO_free> ReaderOf(const std::string& text) {
  return Owned<BIO, BIO_free>(BIO_new_mem_buf(text.data(), static_cast<int>(text.size())));
}

absl::StatusOr<std::shared_ptr<SSL_CTX>> MakeTlsContext(const Credentials& credentials) {
  const Owned<EVP_PKEY, EVP_PKEY_free> key(
      PEM_read_bio_PrivateKey(ReaderOf(credentials.key).get(), nullptr, nullptr, nullptr));
  const Owned<X509, X509_free> certificate(
      PEM_read_bio_X509(ReaderOf(credentials.certificate).get(), nullptr, nullptr, nullptr));
  std::shared_ptr<SSL_CTX> context(SSL_CTX_new(TLS_method()), SSL_CTX_free);
  SSL_CTX* const tls = context.get();
  // The job's own certificate is the only one that is trusted. AES-128 is the fastest cipher.
  if (tls == nullptr || SSL_CTX_use_certificate(tls, certificate.get()) != 1 ||
      SSL_CTX_use_PrivateKey(tls, key.get()) != 1 ||
      X509_STORE_add_cert(SSL_CTX_get_cert_store(tls), certificate.get()) != 1 ||
      SSL_CTX_set_min_proto_version(tls, TLS1_3_VERSION) != 1 ||
      SSL_CTX_set_ciphersuites(tls, "TLS_AES_128_GCM_SHA256") != 1) {
    return absl::InternalError(
        absl::StrCat("OpenSSL cannot use the credentials: ",
                     absl::NullSafeStringView(ERR_reason_error_string(ERR_get_error()))));
  }
  SSL_CTX_set_verify(tls, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, nullptr);
  SSL_CTX_set_num_tickets(tls, 0);
  // Our own last messages say when a stream is complete, so one that is cut short misleads no one.
  SSL_CTX_set_options(tls, SSL_OP_IGNORE_UNEXPECTED_EOF);
  SSL_CTX_set_read_ahead(tls, 1);
  SSL_CTX_set_default_read_buffer_len(tls, kReadAheadBytes);
  return context;
}

}  // namespace

absl::StatusOr<Access> Access::Of(const JobOptions& job) {
  Access access = {.is_insecure = job.insecure};
  if (const std::filesystem::path path = CredentialsPath(job); !path.empty()) {
    ASSIGN_OR_RETURN(const Credentials credentials, ReadCredentials(path));
    ASSIGN_OR_RETURN(access.tls, MakeTlsContext(credentials));
  }
  return access;
}

}  // namespace blockmap::transport
