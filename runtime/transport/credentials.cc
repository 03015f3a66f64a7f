#include "runtime/transport/credentials.h"

#include <fcntl.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/x509v3.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <memory>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "base/files.h"
#include "base/log.h"
#include "base/status.h"
#include "base/text.h"
#include "runtime/transport/owned.h"

namespace blockmap::transport {
namespace {

constexpr int64_t kMaxCredentialsBytes = 64 << 10;

using Key = Owned<EVP_PKEY, EVP_PKEY_free>;
using Certificate = Owned<X509, X509_free>;
using Buffer = Owned<BIO, BIO_free>;

Credentials ToPem(const Key& key, const Certificate& certificate) {
  const auto text = [](const auto& write) {
    const Buffer buffer(BIO_new(BIO_s_mem()));
    CHECK_EQ(write(buffer.get()), 1);
    char* start = nullptr;
    const auto size = BIO_get_mem_data(buffer.get(), &start);
    return std::string(start, size);
  };
  return {text([&](BIO* to) {
            return PEM_write_bio_PrivateKey(to, key.get(), nullptr, nullptr, 0, nullptr, nullptr);
          }),
          text([&](BIO* to) { return PEM_write_bio_X509(to, certificate.get()); })};
}

// It never expires: that would end a long job, and a new file revokes it just as well.
absl::StatusOr<Credentials> Generate() {
  const Key key(EVP_PKEY_Q_keygen(nullptr, nullptr, "EC", "P-256"));
  Certificate made(X509_new());
  X509* const x509 = made.get();
  X509_NAME* const name = X509_get_subject_name(x509);
  const bool is_made =
      key != nullptr && X509_set_version(x509, X509_VERSION_3) == 1 &&
      ASN1_INTEGER_set(X509_get_serialNumber(x509), 1) == 1 &&
      ASN1_TIME_set_string_X509(X509_getm_notBefore(x509), "19700102000000Z") == 1 &&
      ASN1_TIME_set_string_X509(X509_getm_notAfter(x509), "99991231235959Z") == 1 &&
      X509_NAME_add_entry_by_txt(name, "CN", MBSTRING_ASC,
                                 reinterpret_cast<const unsigned char*>(kCertifiedName), -1, -1,
                                 0) == 1 &&
      X509_set_issuer_name(x509, name) == 1 && X509_set_pubkey(x509, key.get()) == 1 &&
      X509_sign(x509, key.get(), EVP_sha256()) > 0;
  if (is_made) return ToPem(key, made);
  return absl::InternalError(
      absl::StrCat("OpenSSL cannot make a key: ",
                   absl::NullSafeStringView(ERR_reason_error_string(ERR_get_error()))));
}

}  // namespace

absl::Status CreateCredentials(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const Credentials credentials, Generate());
  const FileDescriptor file(open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  if (file.get() < 0 && errno == EEXIST) {
    return BadInput(Quote(path.string()),
                    " is there already, and a job may be using it; remove it ",
                    "or name another file");
  }
  if (file.get() < 0) return FileError("write", path, errno);
  const std::string text = credentials.certificate + credentials.key;
  errno = ENOSPC;  // A short write sets none.
  if (write(file.get(), text.data(), text.size()) == std::ssize(text)) return absl::OkStatus();
  absl::Status failure = FileError("write", path, errno);
  unlink(path.c_str());
  return failure;
}

absl::StatusOr<Credentials> ReadCredentials(const std::filesystem::path& path) {
  if (absl::StrContains(path.string(), "-----BEGIN")) {
    return BadInput("give the path of the credentials' file, not what it holds");
  }
  ASSIGN_OR_RETURN(const std::string text, ReadFileStart(path, kMaxCredentialsBytes));
  const std::string name = Quote(path.string());
  const auto open = [&] {
    return Buffer(BIO_new_mem_buf(text.data(), static_cast<int>(text.size())));
  };
  pem_password_cb* const no_password = [](char*, int, int, void*) { return -1; };
  const Key key(PEM_read_bio_PrivateKey(open().get(), nullptr, no_password, nullptr));
  const Certificate certificate(PEM_read_bio_X509(open().get(), nullptr, no_password, nullptr));
  const bool is_whole = key != nullptr && certificate != nullptr &&
                        X509_check_private_key(certificate.get(), key.get()) == 1 &&
                        X509_verify(certificate.get(), key.get()) == 1 &&
                        X509_check_host(certificate.get(), kCertifiedName, 0, 0, nullptr) == 1;
  ERR_clear_error();
  if (!is_whole) {
    return BadInput(name, " is not a whole file of `blockmap credentials`; copy or make it again");
  }
  if (struct stat facts{}; stat(path.c_str(), &facts) == 0 && (facts.st_mode & S_IROTH) != 0) {
    return BadInput("every user can read the credentials in ", name, "; chmod 600 the file");
  }
  return ToPem(key, certificate);
}

std::filesystem::path CredentialsPath(const JobOptions& job) {
  if (!job.credentials.empty() || job.insecure) return job.credentials;
  return std::string(absl::NullSafeStringView(std::getenv("BLOCKMAP_CREDENTIALS")));
}

}  // namespace blockmap::transport
