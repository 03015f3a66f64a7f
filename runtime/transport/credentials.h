// A job's credentials: one key and its self-signed certificate, in one PEM file. Each side of a
// connection proves that it has the key. docs/security.md has the threat model.
#pragma once

#include <filesystem>
#include <string>

#include "absl/status/statusor.h"
#include "blockmap/client.h"

namespace blockmap::transport {

// What the certificate is made out to, since a job's hosts are not known beforehand.
inline constexpr const char* kCertifiedName = "blockmap-job.invalid";

struct Credentials {
  std::string key;
  std::string certificate;
  std::string job_certificate;  // The same, unless they are a reader's.
};

// Only its owner can read the new file. One that is there already is refused. With
// `reader_of`, the file of a job's credentials, the new ones are its reader's.
absl::Status CreateCredentials(const std::filesystem::path& path,
                               const std::filesystem::path& reader_of = {});

// A reader's key is a hash of the job's. So a read-only pserver knows whom to trust from the job's
// file alone, no pserver that trains trusts it, and it tells nothing of the job's key.
absl::StatusOr<Credentials> ReaderCredentialsOf(const Credentials& job);

// Refuses a file that every user can read. No message quotes its contents.
absl::StatusOr<Credentials> ReadCredentials(const std::filesystem::path& path,
                                            bool may_be_readers = false);

// Empty if the job has none.
std::filesystem::path CredentialsPath(const JobOptions& job);

}  // namespace blockmap::transport
