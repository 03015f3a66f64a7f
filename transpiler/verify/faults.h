// Collects what the verifier finds.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/string_view.h"
#include "transpiler/verify/verify.h"

namespace blockmap::verify {

class Faults {
 public:
  // Adds "<file>: <pieces>", unless there are enough already.
  template <typename... Pieces>
  void Add(absl::string_view file, const Pieces&... pieces) {
    if (!full()) sentences_.push_back(absl::StrCat(file, ": ", pieces...));
  }

  bool empty() const { return sentences_.empty(); }
  // A loop that could outgrow the size of the plan stops on this.
  bool full() const { return sentences_.size() >= kMaxFaults; }
  std::vector<std::string> Take() && { return std::move(sentences_); }

 private:
  std::vector<std::string> sentences_;
};

}  // namespace blockmap::verify
