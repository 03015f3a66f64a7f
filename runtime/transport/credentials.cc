#include "runtime/transport/credentials.h"

#include <fcntl.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/x509v3.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>
#include <memory>

#include "absl/functional/function_ref.h"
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
constexpr const char* kReaderName = "blockmap-reader.invalid";

using Key = Owned<EVP_PKEY, EVP_PKEY_free>;
using Certificate = Owned<X509, X509_free>;
using Buffer = Owned<BIO, BIO_free>;

std::string TextOf(absl::FunctionRef<int(BIO*)> write) {
  const Buffer buffer(BIO_new(BIO_s_mem()));
  CHECK_EQ(write(buffer.get()), 1);
  char* start = nullptr;
  const auto size = BIO_get_mem_data(buffer.get(), &start);
  return {start, static_cast<size_t>(size)};
}

std::string ToPem(const Certificate& certificate) {
  return TextOf([&](BIO* to) { return PEM_write_bio_X509(to, certificate.get()); });
}

Credentials ToPem(const Key& key, const Certificate& certificate) {
  const auto write_key = [&](BIO* to) {
    return PEM_write_bio_PrivateKey(to, key.get(), nullptr, nullptr, 0, nullptr, nullptr);
  };
  return {TextOf(write_key), ToPem(certificate), ToPem(certificate)};
}

Buffer BufferOf(const std::string& text) {
  return Buffer(BIO_new_mem_buf(text.data(), static_cast<int>(text.size())));
}

// It never expires: that would end a long job, and a new file revokes it just as well.
absl::StatusOr<Credentials> Certify(const Key& key, const char* owner, const EVP_MD* digest) {
  Certificate made(X509_new());
  X509* const x509 = made.get();
  X509_NAME* const name = X509_get_subject_name(x509);
  const bool is_made =
      key != nullptr && X509_set_version(x509, X509_VERSION_3) == 1 &&
      ASN1_INTEGER_set(X509_get_serialNumber(x509), 1) == 1 &&
      ASN1_TIME_set_string_X509(X509_getm_notBefore(x509), "19700102000000Z") == 1 &&
      ASN1_TIME_set_string_X509(X509_getm_notAfter(x509), "99991231235959Z") == 1 &&
      X509_NAME_add_entry_by_txt(name, "CN", MBSTRING_ASC,
                                 reinterpret_cast<const unsigned char*>(owner), -1, -1, 0) == 1 &&
      X509_set_issuer_name(x509, name) == 1 && X509_set_pubkey(x509, key.get()) == 1 &&
      X509_sign(x509, key.get(), digest) > 0;
  if (is_made) return ToPem(key, made);
  return absl::InternalError(
      absl::StrCat("OpenSSL cannot make a key: ",
                   absl::NullSafeStringView(ERR_reason_error_string(ERR_get_error()))));
}

absl::StatusOr<Credentials> Generate(const std::filesystem::path& reader_of) {
  if (reader_of.empty()) {
    return Certify(Key(EVP_PKEY_Q_keygen(nullptr, nullptr, "EC", "P-256")), kCertifiedName,
                   EVP_sha256());
  }
  ASSIGN_OR_RETURN(const Credentials job, ReadCredentials(reader_of));
  return ReaderCredentialsOf(job);
}

}  // namespace

// Ed25519 signs without random numbers, so the certificate too is always the same.
absl::StatusOr<Credentials> ReaderCredentialsOf(const Credentials& job) {
  const Key job_key(PEM_read_bio_PrivateKey(BufferOf(job.key).get(), nullptr, nullptr, nullptr));
  BIGNUM* secret = nullptr;
  std::array<unsigned char, 32> seed{};
  bool is_derived = EVP_PKEY_get_bn_param(job_key.get(), "priv", &secret) == 1 &&
                    BN_bn2binpad(secret, seed.data(), seed.size()) > 0;
  BN_clear_free(secret);
  const std::string material = absl::StrCat(kReaderName, AsText(std::as_bytes(std::span(seed))));
  is_derived &= EVP_Digest(material.data(), material.size(), seed.data(), nullptr, EVP_sha256(),
                           nullptr) == 1;
  const Key key(
      is_derived ? EVP_PKEY_new_raw_private_key(EVP_PKEY_ED25519, nullptr, seed.data(), seed.size())
                 : nullptr);
  ASSIGN_OR_RETURN(Credentials reader, Certify(key, kReaderName, nullptr));
  reader.job_certificate = job.certificate;
  return reader;
}

absl::Status CreateCredentials(const std::filesystem::path& path,
                               const std::filesystem::path& reader_of) {
  ASSIGN_OR_RETURN(const Credentials credentials, Generate(reader_of));
  const FileDescriptor file(open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  if (file.get() < 0 && errno == EEXIST) {
    return BadInput(Quote(path.string()),
                    " is there already, and a job may be using it; remove it ",
                    "or name another file");
  }
  if (file.get() < 0) return FileError("write", path, errno);
  const std::string text = credentials.certificate + credentials.key +
                           (reader_of.empty() ? "" : credentials.job_certificate);
  errno = ENOSPC;  // A short write sets none.
  if (write(file.get(), text.data(), text.size()) == std::ssize(text)) return absl::OkStatus();
  absl::Status failure = FileError("write", path, errno);
  unlink(path.c_str());
  return failure;
}

absl::StatusOr<Credentials> ReadCredentials(const std::filesystem::path& path,
                                            bool may_be_readers) {
  if (absl::StrContains(path.string(), "-----BEGIN")) {
    return BadInput("give the path of the credentials' file, not what it holds");
  }
  ASSIGN_OR_RETURN(const std::string text, ReadFileStart(path, kMaxCredentialsBytes));
  const std::string name = Quote(path.string());
  pem_password_cb* const no_password = [](char*, int, int, void*) { return -1; };
  const Key key(PEM_read_bio_PrivateKey(BufferOf(text).get(), nullptr, no_password, nullptr));
  const Buffer certificates = BufferOf(text);
  const Certificate certificate(
      PEM_read_bio_X509(certificates.get(), nullptr, no_password, nullptr));
  const Certificate of_job(PEM_read_bio_X509(certificates.get(), nullptr, no_password, nullptr));
  const auto is_for = [](const Certificate& each, const char* owner) {
    return each != nullptr && X509_check_host(each.get(), owner, 0, 0, nullptr) == 1;
  };
  const bool is_readers = is_for(certificate, kReaderName);
  const bool is_whole = key != nullptr &&
                        is_for(is_readers ? of_job : certificate, kCertifiedName) &&
                        X509_check_private_key(certificate.get(), key.get()) == 1 &&
                        X509_verify(certificate.get(), key.get()) == 1;
  ERR_clear_error();
  if (!is_whole) {
    return BadInput(name, " is not a whole file of `blockmap credentials`; copy or make it again");
  }
  if (struct stat facts{}; stat(path.c_str(), &facts) == 0 && (facts.st_mode & S_IROTH) != 0) {
    return BadInput("every user can read the credentials in ", name, "; chmod 600 the file");
  }
  if (is_readers && !may_be_readers) {
    return BadInput(name,
                    " has a reader's credentials, which can only read from `blockmap serve`; give "
                    "the job's own");
  }
  Credentials credentials = ToPem(key, certificate);
  if (is_readers) credentials.job_certificate = ToPem(of_job);
  return credentials;
}

std::filesystem::path CredentialsPath(const JobOptions& job) {
  if (!job.credentials.empty() || job.insecure) return job.credentials;
  return std::string(absl::NullSafeStringView(std::getenv("BLOCKMAP_CREDENTIALS")));
}

}  // namespace blockmap::transport
