#include "runtime/metrics/report.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <nlohmann/json.hpp>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "base/log.h"
#include "base/status.h"
#include "base/text.h"
#include "runtime/metrics/figures.h"

namespace blockmap {
namespace {

Figure Memory(const char* name, int64_t bytes) {
  return {.key = absl::StrCat(name, "_mb"),
          .value = Megabytes(bytes),
          .text = absl::StrCat(name, ": ", Megabytes(bytes), " MB")};
}

}  // namespace

Figure Decimal(const std::string& name, double value, int decimals, const char* unit) {
  return {.key = name,
          .value = value,
          .text = absl::StrFormat("%s: %.*f%s", QuoteIfOdd(name), decimals, value, unit)};
}

Figure LearningRate(double rate) { return Decimal("lr", rate, DecimalsOfRate(rate, 6)); }

Figure SamplesPerSecond(double speed) {
  return Decimal("ips", speed, DecimalsOfRate(speed, 2), " samples/s");
}

void AddPeakMemory(std::vector<Figure>& figures, int64_t reserved_bytes, int64_t allocated_bytes) {
  figures.push_back(Memory("max_mem_reserved", reserved_bytes));
  figures.push_back(Memory("max_mem_allocated", allocated_bytes));
}

absl::StatusOr<MetricsWriter> MetricsWriter::Open(std::string role, int64_t log_every,
                                                  const std::filesystem::path& metrics) {
  if (log_every < 1) return BadInput("log every 1 or more steps, not every ", log_every);
  MetricsWriter writer(std::move(role), log_every);
  if (!metrics.empty()) {
    writer.path_ = metrics;
    writer.file_.emplace(open(metrics.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
    if (writer.file_->get() < 0) return FileError("write", metrics, errno);
  }
  return writer;
}

void MetricsWriter::Write(const char* event, const std::string& lead,
                          const std::vector<Figure>& figures) {
  std::vector<absl::string_view> texts;
  for (const Figure& figure : figures) {
    if (!figure.text.empty()) texts.emplace_back(figure.text);
  }
  Log(Event::Kind::kProgress, role_, lead + absl::StrJoin(texts, ", "));
  if (!file_) return;

  nlohmann::ordered_json object = {
      {"event", event},
      {"role", role_},
      {"time", static_cast<double>(absl::ToUnixMillis(absl::Now())) / 1000}};
  for (const Figure& figure : figures) {
    std::visit([&](const auto& value) { object.emplace(figure.key, value); }, figure.value);
  }
  const std::string line =
      object.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
  // One write, so that processes may share a file. A short one means that the disk is full.
  const ssize_t written = write(file_->get(), line.data(), line.size());
  if (written != std::ssize(line)) {
    const absl::Status failure = FileError("write", path_, written < 0 ? errno : ENOSPC);
    Log(role_, absl::StrCat(failure.message(), "; going on without it"));
    file_.reset();
  }
}

}  // namespace blockmap
