#include "plan/source.h"

#include <utility>

#include "absl/strings/strip.h"
#include "base/files.h"
#include "base/status.h"
#include "proto/source.pb.h"

namespace blockmap {
namespace {

constexpr uint32_t kSourceFormatVersion = 1;

}  // namespace

std::string SerializeSource(PlanSource source) {
  proto::PlanSource message;
  message.set_format_version(kSourceFormatVersion);
  message.set_main_program(std::move(source.main_program));
  message.set_startup_program(std::move(source.startup_program));
  message.set_table_config(std::move(source.table_config));
  for (std::string& name : source.hashed) message.add_hashed(std::move(name));
  message.set_transit_dtype(std::move(source.transit_dtype));
  message.set_min_block_elements(source.min_block_elements);
  message.set_is_async(source.mode == Mode::kAsync);
  if (source.loss_reduction)
    message.set_is_loss_a_sum(source.loss_reduction == LossReduction::kSum);
  if (std::cmp_greater(kSourceStart.size() + message.ByteSizeLong(), kMaxFileBytes)) return "";
  std::string bytes(kSourceStart);
  message.AppendToString(&bytes);
  return bytes;
}

absl::StatusOr<PlanSource> ParseSource(absl::string_view bytes) {
  if (bytes.empty()) {
    return BadInput("the plan does not keep the programs that it was made from, so it cannot be ",
                    "laid out anew; transpile again with this release");
  }
  proto::PlanSource message;
  if (!absl::ConsumePrefix(&bytes, kSourceStart) || std::ssize(bytes) > kMaxFileBytes ||
      !message.ParseFromArray(bytes.data(), static_cast<int>(bytes.size())) ||
      message.format_version() == 0) {
    return BadInput("the plan's source is damaged; transpile again");
  }
  if (message.format_version() > kSourceFormatVersion) {
    return BadInput("the plan's source has format version ", message.format_version(),
                    ", which is newer than ", kSourceFormatVersion, "; upgrade blockmap");
  }
  PlanSource source = {.main_program = std::move(*message.mutable_main_program()),
                       .startup_program = std::move(*message.mutable_startup_program()),
                       .table_config = message.table_config(),
                       .hashed = {message.hashed().begin(), message.hashed().end()},
                       .transit_dtype = message.transit_dtype(),
                       .min_block_elements = message.min_block_elements(),
                       .mode = message.is_async() ? Mode::kAsync : Mode::kSync};
  if (message.has_is_loss_a_sum()) {
    source.loss_reduction = message.is_loss_a_sum() ? LossReduction::kSum : LossReduction::kMean;
  }
  return source;
}

}  // namespace blockmap
