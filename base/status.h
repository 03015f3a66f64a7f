// Propagation of absl::Status.
#pragma once

#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

#define RETURN_IF_ERROR(expression)                           \
  do {                                                        \
    if (absl::Status failure = (expression); !failure.ok()) { \
      return failure;                                         \
    }                                                         \
  } while (false)

#define BLOCKMAP_PASTE_TOKENS(a, b) a##b
#define BLOCKMAP_PASTE(a, b) BLOCKMAP_PASTE_TOKENS(a, b)
// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define BLOCKMAP_ASSIGN_OR_RETURN(result, target, expression) \
  auto result = (expression);                                 \
  if (!result.ok()) return result.status();                   \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)
#define ASSIGN_OR_RETURN(target, expression) \
  BLOCKMAP_ASSIGN_OR_RETURN(BLOCKMAP_PASTE(result_, __LINE__), target, expression)

namespace blockmap {

// The user's input is at fault: the command exits with 2. Say the cause and the remedy.
template <typename... Pieces>
absl::Status BadInput(const Pieces&... pieces) {
  return absl::InvalidArgumentError(absl::StrCat(pieces...));
}

// The same failure, with the file or variable that it concerns put in front.
inline absl::Status InContext(absl::string_view context, const absl::Status& status) {
  return status.ok() ? status
                     : absl::Status(status.code(), absl::StrCat(context, ": ", status.message()));
}

}  // namespace blockmap
