#include "base/reporter.h"

#include "absl/strings/str_cat.h"
#include "base/log.h"

namespace blockmap {
namespace {

class ProcessReporter final : public Reporter {
 public:
  explicit ProcessReporter(std::string role) : role_(std::move(role)) {}

  void Info(absl::string_view message) override { Log(role_, message); }
  void Warning(absl::string_view message) override {
    Log(role_, absl::StrCat("warning: ", message));
  }

 private:
  const std::string role_;
};

}  // namespace

std::unique_ptr<Reporter> MakeProcessReporter(std::string role) {
  return std::make_unique<ProcessReporter>(std::move(role));
}

}  // namespace blockmap
