#include "cli/jobs/job_status.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>

#include "absl/strings/str_format.h"
#include "base/text.h"
#include "plan/map_layout.h"
#include "runtime/wire/text.h"

namespace blockmap::cli {
namespace {

using StatusJsonValue = nlohmann::ordered_json;
using TableStatus = wire::Status::Table;

double Ratio(int64_t part, int64_t whole) {
  return static_cast<double>(part) / static_cast<double>(whole);
}

// The job as a whole.
struct JobTotals {
  explicit JobTotals(const JobStatus& status) {
    for (const JobStatus::Pserver& pserver : status.pservers) {
      if (!pserver.answer.ok()) continue;
      step = std::max(step, pserver.answer->step());
      trainers.resize(std::max<size_t>(trainers.size(), pserver.answer->trainers_size()));
      for (int rank = 0; rank < pserver.answer->trainers_size(); ++rank)
        Add(pserver.answer->trainers(rank), trainers[rank]);
      for (const TableStatus& part : pserver.answer->tables()) Add(part, tables[part.name()]);
    }
  }

  // A step waits for a trainer until the last pserver has its gradients.
  static void Add(const wire::Status::Trainer& part, wire::Status::Trainer& sum) {
    sum.set_steps(std::max(sum.steps(), part.steps()));
    sum.set_wait_seconds(std::max(sum.wait_seconds(), part.wait_seconds()));
    sum.set_bytes_in(sum.bytes_in() + part.bytes_in());
    sum.set_bytes_out(sum.bytes_out() + part.bytes_out());
  }

  static void Add(const TableStatus& part, TableStatus& sum) {
    sum.set_keys(sum.keys() + part.keys());
    sum.set_max_keys(sum.max_keys() + part.max_keys());
    sum.set_bytes(sum.bytes() + part.bytes());
    sum.set_admissions(sum.admissions() + part.admissions());
    sum.set_evictions(sum.evictions() + part.evictions());
    sum.set_lookups(sum.lookups() + part.lookups());
    sum.set_hits(sum.hits() + part.hits());
  }

  int64_t step = 0;
  std::vector<wire::Status::Trainer> trainers;
  std::map<std::string, TableStatus> tables;
};

std::optional<double> ShareOfCap(const TableStatus& table) {
  return table.max_keys() > 0 ? std::optional(Ratio(table.keys(), table.max_keys())) : std::nullopt;
}

// Where nothing has happened since the earlier status, or the job has begun again, a rate is that
// since its start.
class JobFigures {
 public:
  JobFigures(const JobStatus& now, const JobStatus* earlier)
      : now_(now), earlier_(earlier != nullptr ? *earlier : JobStatus()) {
    if (earlier != nullptr && earlier->CountSilent() == 0 && now_.step >= earlier_.step) {
      steps_per_second_ = static_cast<double>(now_.step - earlier_.step) /
                          std::chrono::duration<double>(now.time - earlier->time).count();
    }
  }

  const JobTotals& totals() const { return now_; }
  std::optional<double> steps_per_second() const { return steps_per_second_; }

  double SecondsPerStep(size_t rank) const {
    const wire::Status::Trainer& now = now_.trainers[rank];
    wire::Status::Trainer before;
    if (rank < earlier_.trainers.size()) before = earlier_.trainers[rank];
    if (before.steps() >= now.steps() || before.wait_seconds() > now.wait_seconds()) before.Clear();
    return (now.wait_seconds() - before.wait_seconds()) /
           static_cast<double>(std::max<int64_t>(now.steps() - before.steps(), 1));
  }

  std::optional<size_t> SlowestTrainer() const {
    std::optional<size_t> slowest;
    for (size_t rank = 0; rank < now_.trainers.size(); ++rank) {
      if (SecondsPerStep(rank) > (slowest ? SecondsPerStep(*slowest) : 0)) slowest = rank;
    }
    return slowest;
  }

  std::optional<double> HitRate(const std::string& name) const {
    const TableStatus& now = now_.tables.at(name);
    const auto found = earlier_.tables.find(name);
    const bool has_grown =
        found != earlier_.tables.end() && found->second.lookups() < now.lookups();
    const TableStatus before = has_grown ? found->second : TableStatus();
    if (now.lookups() == 0) return std::nullopt;
    return std::clamp(Ratio(now.hits() - before.hits(), now.lookups() - before.lookups()), 0.0,
                      1.0);
  }

  // The one that is nearest its cap, or if none has a cap the largest.
  std::optional<std::string> FullestTable() const {
    const auto fullness = [](const auto& each) {
      return std::pair(ShareOfCap(each.second), each.second.bytes());
    };
    const auto fullest = std::ranges::max_element(now_.tables, {}, fullness);
    return fullest == now_.tables.end() ? std::nullopt : std::optional(fullest->first);
  }

 private:
  const JobTotals now_;
  const JobTotals earlier_;
  std::optional<double> steps_per_second_;
};

std::string PercentText(std::optional<double> share) {
  return share ? absl::StrFormat("%.1f%%", 100 * *share) : "-";
}

std::string TextOf(const JobStatus::Pserver& pserver) {
  return pserver.answer.ok() ? wire::Printable(pserver.answer->text())
                             : std::string(pserver.answer.status().message());
}

template <typename T>
StatusJsonValue OrNull(const std::optional<T>& value) {
  return value ? StatusJsonValue(*value) : StatusJsonValue();
}

}  // namespace

int JobStatus::CountSilent() const {
  return static_cast<int>(
      std::ranges::count_if(pservers, [](const Pserver& each) { return !each.answer.ok(); }));
}

std::string StatusLines(const JobStatus& now) {
  std::string text;
  for (const JobStatus::Pserver& each : now.pservers)
    absl::StrAppend(&text, each.endpoint, ": ", TextOf(each), "\n");
  return text;
}

std::string StatusTable(const JobStatus& now, const JobStatus* earlier) {
  const JobFigures figures(now, earlier);
  std::string text = absl::StrCat("step ", figures.totals().step);
  if (const auto rate = figures.steps_per_second())
    absl::StrAppendFormat(&text, ", %.1f steps/s", *rate);
  if (const auto rank = figures.SlowestTrainer()) {
    absl::StrAppendFormat(&text, "\nslowest: trainer %d, at %.1f ms a step", *rank,
                          1000 * figures.SecondsPerStep(*rank));
  }
  if (const auto name = figures.FullestTable()) {
    const TableStatus& table = figures.totals().tables.at(*name);
    absl::StrAppend(&text, "\nfullest: ", QuoteIfOdd(*name), ", with ",
                    ShareOfCap(table) ? PercentText(ShareOfCap(table)) + " of its max_memory"
                                      : BytesText(table.bytes()));
  }
  Columns pservers("lrrrl");
  pservers.Add({"pserver", "memory", "received", "sent", "state"});
  for (const JobStatus::Pserver& each : now.pservers) {
    const wire::Status answer = each.answer.value_or(wire::Status());
    const auto bytes = [&](int64_t count) { return each.answer.ok() ? BytesText(count) : "-"; };
    pservers.Add({each.endpoint, bytes(answer.resident_bytes()), bytes(answer.bytes_in()),
                  bytes(answer.bytes_out()), TextOf(each)});
  }
  Columns tables("rrrrrrl");
  tables.Add({"keys", "memory", "full", "admitted", "evicted", "hit rate", "table"});
  for (const auto& [name, table] : figures.totals().tables) {
    tables.Add({table.keys(), BytesText(table.bytes()), PercentText(ShareOfCap(table)),
                table.admissions(), table.evictions(), PercentText(figures.HitRate(name)),
                QuoteIfOdd(name)});
  }
  return absl::StrCat(text, "\n\n", pservers.Text(),
                      figures.totals().tables.empty() ? "" : "\n" + tables.Text());
}

std::string StatusJson(const JobStatus& now, const JobStatus* earlier) {
  const JobFigures figures(now, earlier);
  StatusJsonValue json = {{"format", "blockmap-status"},
                          {"format_version", 1},
                          {"step", figures.totals().step},
                          {"steps_per_second", OrNull(figures.steps_per_second())},
                          {"slowest_trainer", OrNull(figures.SlowestTrainer())},
                          {"fullest_table", OrNull(figures.FullestTable())}};
  for (const char* list : {"pservers", "trainers", "tables"}) json[list] = StatusJsonValue::array();
  for (const JobStatus::Pserver& each : now.pservers) {
    StatusJsonValue entry = {{"endpoint", each.endpoint},
                             {each.answer.ok() ? "state" : "error", TextOf(each)}};
    if (each.answer.ok()) {
      entry["step"] = each.answer->step();
      entry["memory_bytes"] = each.answer->resident_bytes();
      entry["received_bytes"] = each.answer->bytes_in();
      entry["sent_bytes"] = each.answer->bytes_out();
    }
    json["pservers"].push_back(entry);
  }
  for (size_t rank = 0; const wire::Status::Trainer& trainer : figures.totals().trainers) {
    json["trainers"].push_back({{"rank", rank},
                                {"steps", trainer.steps()},
                                {"wait_seconds", trainer.wait_seconds()},
                                {"seconds_per_step", figures.SecondsPerStep(rank)}});
    ++rank;
  }
  for (const auto& [name, table] : figures.totals().tables) {
    json["tables"].push_back({{"name", name},
                              {"keys", table.keys()},
                              {"memory_bytes", table.bytes()},
                              {"share_of_cap", OrNull(ShareOfCap(table))},
                              {"admissions", table.admissions()},
                              {"evictions", table.evictions()},
                              {"hit_rate", OrNull(figures.HitRate(name))}});
  }
  return json.dump(-1, ' ', false, StatusJsonValue::error_handler_t::replace) + "\n";
}

}  // namespace blockmap::cli
