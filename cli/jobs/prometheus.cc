#include "cli/jobs/prometheus.h"

#include <prometheus/collectable.h>
#include <prometheus/exposer.h>
#include <prometheus/metric_family.h>

#include <map>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "base/blame.h"
#include "base/log.h"
#include "base/status.h"
#include "base/text.h"
#include "plan/endpoints.h"
#include "proto/wire.pb.h"
#include "runtime/transport/tcp.h"

namespace blockmap::cli {
namespace {

using prometheus::MetricType;
using Label = prometheus::ClientMetric::Label;

class Metrics {
 public:
  explicit Metrics(int pserver) : pserver_{"pserver", absl::StrCat(pserver)} {}

  // By Prometheus's convention, a name that ends in _total is a counter's.
  template <typename Number>
  void Add(const std::string& name, const char* help, Number value, const Label* label = nullptr) {
    const MetricType type = name.ends_with("_total") ? MetricType::Counter : MetricType::Gauge;
    prometheus::MetricFamily& family =
        families_.try_emplace(name, prometheus::MetricFamily{"blockmap_" + name, help, type})
            .first->second;
    prometheus::ClientMetric& metric = family.metric.emplace_back();
    metric.label = {pserver_};
    if (label != nullptr) metric.label.push_back(*label);
    metric.counter.value = metric.gauge.value = static_cast<double>(value);
  }

  std::vector<prometheus::MetricFamily> Take() {
    std::vector<prometheus::MetricFamily> families;
    families.reserve(families_.size());
    for (auto& each : families_) families.push_back(std::move(each.second));
    return families;
  }

 private:
  const Label pserver_;
  std::map<std::string, prometheus::MetricFamily> families_;
};

class StatusMetrics final : public prometheus::Collectable {
 public:
  StatusMetrics(int pserver, const StatusBoard& board) : pserver_(pserver), board_(board) {}

  std::vector<prometheus::MetricFamily> Collect() const override {
    wire::Status status;
    if (!board_.Read(status)) return {};
    Metrics metrics(pserver_);
    metrics.Add("step", "The last step that was applied, or the one that is served.",
                status.step());
    metrics.Add("resident_memory_bytes", "The memory of the pserver's process.",
                status.resident_bytes());
    metrics.Add("received_bytes_total", "From all trainers or readers.", status.bytes_in());
    metrics.Add("sent_bytes_total", "To all trainers or readers.", status.bytes_out());
    for (int rank = 0; const wire::Status::Trainer& trainer : status.trainers()) {
      const Label label = {"trainer", absl::StrCat(rank++)};
      metrics.Add("trainer_steps_total", "The trainer's steps that were applied.", trainer.steps(),
                  &label);
      metrics.Add("trainer_wait_seconds_total",
                  "Time that the pserver has waited for the trainer's gradients.",
                  trainer.wait_seconds(), &label);
      metrics.Add("trainer_received_bytes_total", "From the trainer.", trainer.bytes_in(), &label);
      metrics.Add("trainer_sent_bytes_total", "To the trainer.", trainer.bytes_out(), &label);
    }
    for (const wire::Status::Table& table : status.tables()) {
      const Label label = {"table", table.name()};
      metrics.Add("table_keys", "Keys that take memory.", table.keys(), &label);
      metrics.Add("table_memory_bytes", "What those keys count for.", table.bytes(), &label);
      if (table.max_keys() > 0)
        metrics.Add("table_max_keys", "Keys that max_memory allows.", table.max_keys(), &label);
      metrics.Add("table_admissions_total", "Keys that training has given a row.",
                  table.admissions(), &label);
      metrics.Add("table_evictions_total", "Keys dropped as idle, or for room.", table.evictions(),
                  &label);
      metrics.Add("table_lookups_total", "Keys that were looked up.", table.lookups(), &label);
      metrics.Add("table_hits_total", "Those of them that had a row.", table.hits(), &label);
    }
    return metrics.Take();
  }

 private:
  const int pserver_;
  const StatusBoard& board_;
};

struct Offer {
  // The exposer holds the metrics only weakly, and must stop first.
  std::shared_ptr<StatusMetrics> metrics;
  std::unique_ptr<prometheus::Exposer> exposer;
};

}  // namespace

void DeclarePrometheus(Flags& flags, std::string& target) {
  flags.Text("--prometheus", target,
             "[HOST:]PORT for metrics, on loopback without a HOST. Pserver j takes PORT + j",
             Flags::kOptional);
}

absl::StatusOr<std::string> MetricsEndpoint(const std::string& flag, int pserver) {
  const auto endpoints = ParseEndpoints(absl::StrContains(flag, ':') ? flag : "127.0.0.1:" + flag);
  int port = 0;
  if (!endpoints.ok() || endpoints->size() != 1 ||
      !absl::SimpleAtoi(transport::SplitEndpoint(endpoints->front()).port, &port) ||
      port + pserver > 65'535) {
    return BadInput(
        "--prometheus: write PORT or HOST:PORT, with room for a port for each pserver, not ",
        Quote(flag));
  }
  return absl::StrCat(endpoints->front().substr(0, endpoints->front().rfind(':')), ":",
                      port + pserver);
}

absl::StatusOr<std::shared_ptr<void>> OfferMetrics(const std::string& flag, int pserver,
                                                   const StatusBoard& board) {
  if (flag.empty()) return std::shared_ptr<void>();
  ASSIGN_OR_RETURN(const std::string endpoint, MetricsEndpoint(flag, pserver));
  const auto offer =
      std::make_shared<Offer>(Offer{std::make_shared<StatusMetrics>(pserver, board)});
  try {
    offer->exposer = std::make_unique<prometheus::Exposer>(endpoint);
  } catch (const std::exception&) {
    return BadInput("--prometheus: cannot listen on ", QuoteIfOdd(endpoint),
                    "; give a free port, at an address of this machine");
  }
  offer->exposer->RegisterCollectable(offer->metrics);
  Log(ProcessId::Pserver(pserver).Name(),
      absl::StrCat("offering metrics at http://", endpoint, "/metrics"));
  return std::shared_ptr<void>(offer);
}

}  // namespace blockmap::cli
