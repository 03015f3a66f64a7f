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
};

// Only its owner can read the new file. One that is there already is refused.
absl::Status CreateCredentials(const std::filesystem::path& path);

// Refuses a file that every user can read. No message quotes its contents.
absl::StatusOr<Credentials> ReadCredentials(const std::filesystem::path& path);

// Empty if the job has none.
std::filesystem::path CredentialsPath(const JobOptions& job);

}  // namespace blockmap::transport
