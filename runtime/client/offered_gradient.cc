#include "runtime/client/offered_gradient.h"

#include <cstring>

#include "base/status.h"

namespace blockmap::client {

bool OfferedGradient::Equals(wire::Bytes gradient) const {
  return is_standing_ && std::memcmp(copy_.data(), gradient.data(), size_) == 0;
}

absl::Status OfferedGradient::Make(wire::Bytes gradient) {
  if (copy_.data() == nullptr) {
    ASSIGN_OR_RETURN(copy_, Mapping::Private(std::ssize(gradient)));
    size_ = gradient.size();
  }
  std::memcpy(copy_.data(), gradient.data(), size_);
  is_standing_ = true;
  return absl::OkStatus();
}

}  // namespace blockmap::client
