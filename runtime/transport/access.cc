#include "runtime/transport/access.h"

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>

#include <algorithm>

#include "base/status.h"
#include "base/text.h"
#include "runtime/transport/credentials.h"
#include "runtime/transport/owned.h"
#include "runtime/transport/tcp.h"

namespace blockmap::transport {
namespace {

// A TLS record has 16 KiB, so without this each would cost two system calls.
constexpr size_t kReadAheadBytes = size_t{256} << 10;

Owned<BIO, BIO_free> ReaderOf(const std::string& text) {
  return Owned<BIO, BIO_free>(BIO_new_mem_buf(text.data(), static_cast<int>(text.size())));
}

Owned<X509, X509_free> CertificateIn(const std::string& text) {
  return Owned<X509, X509_free>(PEM_read_bio_X509(ReaderOf(text).get(), nullptr, nullptr, nullptr));
}

absl::StatusOr<std::shared_ptr<SSL_CTX>> MakeTlsContext(const Credentials& credentials,
                                                        const std::vector<std::string>& trusted) {
  const Owned<EVP_PKEY, EVP_PKEY_free> key(
      PEM_read_bio_PrivateKey(ReaderOf(credentials.key).get(), nullptr, nullptr, nullptr));
  std::shared_ptr<SSL_CTX> context(SSL_CTX_new(TLS_method()), SSL_CTX_free);
  SSL_CTX* const tls = context.get();
  const auto trust = [&](const std::string& certificate) {
    return X509_STORE_add_cert(SSL_CTX_get_cert_store(tls), CertificateIn(certificate).get()) == 1;
  };
  // AES-128 is the fastest cipher.
  if (tls == nullptr ||
      SSL_CTX_use_certificate(tls, CertificateIn(credentials.certificate).get()) != 1 ||
      SSL_CTX_use_PrivateKey(tls, key.get()) != 1 || !std::ranges::all_of(trusted, trust) ||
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

absl::StatusOr<Access> Access::Of(const JobOptions& job, Role role) {
  Access access = {.is_insecure = job.insecure};
  if (const std::filesystem::path path = CredentialsPath(job); !path.empty()) {
    ASSIGN_OR_RETURN(const Credentials credentials, ReadCredentials(path, role == Role::kReader));
    std::vector<std::string> trusted = {credentials.job_certificate};
    if (role == Role::kReadOnlyPserver) {
      ASSIGN_OR_RETURN(const Credentials reader, ReaderCredentialsOf(credentials));
      trusted.push_back(reader.certificate);
    }
    ASSIGN_OR_RETURN(access.tls, MakeTlsContext(credentials, trusted));
  }
  return access;
}

absl::Status CheckIsGuarded(const JobOptions& job, const std::string& endpoint) {
  if (job.insecure || !CredentialsPath(job).empty() || IsLoopback(endpoint)) {
    return absl::OkStatus();
  }
  return BadInput("other machines could reach ", QuoteIfOdd(endpoint), "; make a file with ",
                  "`blockmap credentials` and give it to every process as --credentials, or add ",
                  "--insecure to let anyone in");
}

}  // namespace blockmap::transport
