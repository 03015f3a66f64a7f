#include "runtime/serving/serving_client.h"

#include <algorithm>
#include <thread>

#include "base/status.h"
#include "base/text.h"
#include "plan/keys.h"
#include "plan/log_line.h"
#include "plan/map_json.h"
#include "runtime/memory/arenas.h"

namespace blockmap::serving {
namespace {

using Role = transport::Access::Role;

// A request is sent once it has so much. Its last row may take it well past that.
constexpr int64_t kRoundBytes = kMaxPayloadBytes / 4;

absl::Status Retrying(std::chrono::milliseconds timeout,
                      absl::FunctionRef<absl::Status()> attempt) {
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  for (std::chrono::milliseconds pause(1);;
       pause = std::min(2 * pause, std::chrono::milliseconds(200))) {
    absl::Status status = attempt();
    if (!absl::IsUnavailable(status) || std::chrono::steady_clock::now() >= deadline) return status;
    std::this_thread::sleep_for(pause);
  }
}

absl::StatusOr<wire::ServingReply> Describe(PserverLink link, std::chrono::milliseconds timeout) {
  wire::ServingRequest request;
  request.mutable_describe();
  absl::StatusOr<wire::ServingReply> reply;
  RETURN_IF_ERROR(Retrying(timeout, [&] { return (reply = link.Ask(request)).status(); }));
  return reply;
}

int64_t RowBytes(const Variable& variable) {
  return variable.row_elements() * variable.element_bytes();
}

}  // namespace

ServingClient::ServingClient(std::shared_ptr<const BlockMap> map, transport::Access access,
                             std::chrono::milliseconds timeout)
    : map_(std::move(map)), access_(std::move(access)), timeout_(timeout) {
  for (const std::string& endpoint : map_->pservers)
    links_.emplace_back(endpoint, access_, timeout);
}

absl::StatusOr<std::unique_ptr<ServingClient>> ServingClient::Connect(const JobOptions& options) {
  ASSIGN_OR_RETURN(const transport::Access access, transport::Access::Of(options, Role::kReader));
  const std::chrono::milliseconds timeout = options.failure_timeout;
  const std::vector<std::string>& given = options.pservers;
  BlockMap map;
  for (int index = 0; index < std::ssize(given); ++index) {
    ASSIGN_OR_RETURN(const wire::ServingReply reply,
                     Describe({given[index], access, timeout}, timeout));
    ASSIGN_OR_RETURN(const BlockMap own, ParseBlockMap(reply.map()));
    if (index == 0) map = own;
    if (reply.pserver() != index || own.fingerprint != map.fingerprint ||
        (given.size() != 1 && given.size() != map.pservers.size())) {
      return BadInput(QuoteIfOdd(given[index]), " is pserver ", reply.pserver(), " of ",
                      own.pservers.size(),
                      "; give the address of pserver 0, or those of all in order");
    }
    map.pservers[index] = given[index];
  }
  LogBlockMap("reader", map);
  return std::unique_ptr<ServingClient>(
      new ServingClient(std::make_shared<const BlockMap>(std::move(map)), access, timeout));
}

std::unique_ptr<ServingClient> ServingClient::Clone() const {
  return std::unique_ptr<ServingClient>(new ServingClient(map_, access_, timeout_));
}

absl::Status ServingClient::HoldOnce(const std::string& id) {
  wire::ServingRequest request;
  request.mutable_hold()->set_text(id);
  ASSIGN_OR_RETURN(const wire::ServingReply reply, links_.front().Ask(request));
  if (reply.fingerprint() != map_->fingerprint)
    return BadInput("the pservers serve another model or layout now; connect again");
  held_ = {reply.step(), reply.step_number()};
  return absl::OkStatus();
}

absl::StatusOr<ServingClient::HeldStep> ServingClient::Hold(const std::string& id) {
  RETURN_IF_ERROR(Retrying(timeout_, [&] { return HoldOnce(id); }));
  return held_;
}

void ServingClient::Release() {
  held_ = {};
  wire::ServingRequest request;
  request.mutable_release();
  // A connection that fails releases it too.
  if (links_.front().is_connected()) links_.front().Send(request).IgnoreError();
}

absl::Status ServingClient::CheckRead(int variable, int64_t rows, std::span<std::byte> out) const {
  if (held_.id.empty()) return BadInput("hold a step before you read it");
  if (variable < 0 || variable >= std::ssize(map_->variables))
    return BadInput("there is no variable ", variable);
  const Variable& wanted = map_->variables[variable];
  if (rows < 0) rows = wanted.elements() / wanted.row_elements();
  if (rows * RowBytes(wanted) == std::ssize(out)) return absl::OkStatus();
  return BadInput(Counted(rows, "row"), " of ", Quote(wanted.name), " do not have ", out.size(),
                  " bytes");
}

absl::Status ServingClient::FetchOnce(const std::vector<Request>& requests) {
  // The hold has ended with its connection.
  if (!links_.front().is_connected()) RETURN_IF_ERROR(HoldOnce(held_.id));
  absl::Status status;
  std::vector<size_t> asked;
  for (size_t pserver = 0; pserver < requests.size() && status.ok(); ++pserver) {
    const Request& request = requests[pserver];
    if (request.bytes == 0) continue;
    status = links_[pserver].Send(request.message, std::as_bytes(std::span(request.ids)));
    if (status.ok()) asked.push_back(pserver);
  }
  // Each reply is read even after a failure, or it would pass for that of the next request.
  for (const size_t pserver : asked) {
    received_.resize(requests[pserver].bytes);
    status.Update(links_[pserver].Receive(received_).status());
    const std::byte* next = received_.data();
    for (const std::span<std::byte> target : requests[pserver].targets) {
      std::copy_n(std::exchange(next, next + target.size()), target.size(), target.data());
    }
  }
  return status;
}

absl::Status ServingClient::Fetch(std::vector<Request>& requests) {
  for (Request& request : requests) request.message.mutable_lookup()->set_step(held_.id);
  absl::Status status = Retrying(timeout_, [&] { return FetchOnce(requests); });
  requests.assign(links_.size(), {});
  return status;
}

absl::Status ServingClient::LookUp(std::span<const Lookup> lookups) {
  std::vector<Request> requests(links_.size());
  for (const Lookup& lookup : lookups) {
    RETURN_IF_ERROR(CheckRead(lookup.variable, std::ssize(lookup.ids), lookup.rows));
    const Variable& table = map_->variables[lookup.variable];
    const int64_t width = table.row_elements();
    const int64_t rows = table.elements() / width;
    const int64_t bytes = RowBytes(table);
    std::vector<wire::ServingRequest::Lookup::Part*> parts(links_.size());
    for (size_t i = 0; i < lookup.ids.size(); ++i) {
      const int64_t id = lookup.ids[i];
      const int64_t row = table.hashing ? ShardOfCode(CodeOfKey(id)) : id;
      if (row < 0 || row >= rows) {
        return BadInput("id ", id, " is not one of the ", Counted(rows, "row"), " of ",
                        Quote(table.name));
      }
      const int pserver = table.blocks[BlockIndexAt(table, row * width)].pserver;
      Request& request = requests[pserver];
      if (parts[pserver] == nullptr) {
        (parts[pserver] = request.message.mutable_lookup()->add_parts())->set_variable(table.name);
      }
      parts[pserver]->set_rows(parts[pserver]->rows() + 1);
      request.ids.push_back(id);
      request.targets.push_back(lookup.rows.subspan(i * bytes, bytes));
      if ((request.bytes += bytes) < kRoundBytes && std::ssize(request.ids) < kRoundBytes / 8)
        continue;
      RETURN_IF_ERROR(Fetch(requests));
      std::ranges::fill(parts, nullptr);
    }
  }
  return Fetch(requests);
}

absl::Status ServingClient::Read(int variable, std::span<std::byte> values) {
  RETURN_IF_ERROR(CheckRead(variable, -1, values));
  const Variable& wanted = map_->variables[variable];
  if (wanted.hashing) return BadInput(Quote(wanted.name), " is a hashed table, and no matrix");
  const int64_t bytes = RowBytes(wanted);
  const int64_t stride = std::max<int64_t>(kRoundBytes / std::max<int64_t>(bytes, 8), 1);
  std::vector<Request> requests(links_.size());
  for (const Block& block : wanted.blocks) {
    const int64_t end = (block.offset_elements + block.size_elements) / wanted.row_elements();
    for (int64_t row = block.offset_elements / wanted.row_elements(); row < end; row += stride) {
      Request& request = requests[block.pserver];
      wire::ServingRequest::Lookup::Part& part = *request.message.mutable_lookup()->add_parts();
      part.set_variable(wanted.name);
      part.set_first_row(row);
      part.set_rows(std::min(stride, end - row));
      request.bytes = part.rows() * bytes;
      request.targets = {values.subspan(row * bytes, request.bytes)};
      RETURN_IF_ERROR(Fetch(requests));
    }
  }
  return absl::OkStatus();
}

absl::Status AskReadOnlyStatus(const std::string& endpoint, std::chrono::milliseconds timeout,
                               const JobOptions& job, wire::Status& status) {
  ASSIGN_OR_RETURN(const transport::Access access, transport::Access::Of(job, Role::kReader));
  wire::ServingRequest request;
  request.mutable_ask_status();
  ASSIGN_OR_RETURN(const wire::ServingReply reply,
                   PserverLink(endpoint, access, timeout).Ask(request));
  status = reply.status();
  return absl::OkStatus();
}

}  // namespace blockmap::serving
