// Who may be at the other end of a TCP connection. docs/security.md has the threat model.
#pragma once

#include <openssl/types.h>

#include <memory>

#include "absl/status/statusor.h"
#include "blockmap/client.h"

namespace blockmap::transport {

struct Access {
  enum class Role {
    kMember,           // Of a job. It trusts only those who have the same credentials.
    kReadOnlyPserver,  // It also lets in the readers of those credentials.
    kReader,           // It may have either kind, and trusts only those who can train.
  };

  // From the job's credentials, or else from --insecure.
  static absl::StatusOr<Access> Of(const JobOptions& job, Role role = Role::kMember);

  // With neither of the two below, the peer must be this process's own user. A caller cannot check
  // that of a pserver beyond loopback, but no pserver listens there without one of them.
  bool checks_user() const { return tls == nullptr && !is_insecure; }

  std::shared_ptr<SSL_CTX> tls;  // Each side must prove that it has the credentials' key.
  bool is_insecure = false;
};

// Refuses to let anyone in from other machines, unless the job says so.
absl::Status CheckIsGuarded(const JobOptions& job, const std::string& endpoint);

}  // namespace blockmap::transport
