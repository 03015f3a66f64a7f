#include "runtime/checkpoint/table_export.h"

#include <algorithm>

#include "base/hash.h"
#include "base/status.h"
#include "base/text.h"
#include "plan/keys.h"
#include "runtime/tensors/row_coding.h"

namespace blockmap::checkpoint {
namespace {

template <typename T>
std::vector<std::byte> BytesOf(const std::vector<T>& items) {
  const std::span<const std::byte> bytes = std::as_bytes(std::span(items));
  return {bytes.begin(), bytes.end()};
}

std::vector<std::byte> KeysOf(std::vector<int64_t> codes) {
  std::ranges::transform(codes, codes.begin(), KeyOfCode);
  return BytesOf(codes);
}

}  // namespace

TableExport::TableExport(const Source& source, const std::string& name, const Options& options)
    : source_(source), name_(name), options_(options), reader_(source, name, options.with_state) {
  if (options.since != nullptr) earlier_reader_.emplace(*options.since, name, options.with_state);
}

// In the order of Select, and each with one row.
std::vector<TensorHeading> TableExport::HeadingsOfARow() const {
  const bool is_delta = options_.since != nullptr;
  std::vector<TensorHeading> headings;
  for (const SavedColumn& column : reader_.columns()) {
    headings.push_back({column.name, reader_.dtype(), {1, column.width}});
  }
  if (!reader_.is_hashed()) {
    headings.front().shape = source_.manifest.tensors.at(name_).shape;
    headings.front().shape.front() = 1;
    if (is_delta) headings.front().name += kRowsSuffix;
  }
  headings.front().dtype = options_.stored.value_or(reader_.dtype());
  if (options_.stored == proto::VarType::UINT8) {
    headings.push_back({headings.front().name + kScalesSuffix, proto::VarType::FP32, {1, 2}});
  }
  if (reader_.is_hashed() || is_delta) {
    headings.push_back(
        {name_ + (reader_.is_hashed() ? kKeysSuffix : kIdsSuffix), proto::VarType::INT64, {1}});
  }
  if (reader_.is_hashed() && is_delta)
    headings.push_back({name_ + kEvictedSuffix, proto::VarType::INT64, {1}});
  return headings;
}

absl::StatusOr<RowSet> TableExport::ReadRange(int64_t first, int64_t end) {
  if (options_.since == nullptr) return reader_.Read(first, end);
  ASSIGN_OR_RETURN(std::optional<RowSet> changes,
                   reader_.ReadChanges(first, end, options_.since->manifest.stated_checksum));
  if (changes) return *std::move(changes);
  ASSIGN_OR_RETURN(const RowSet now, reader_.Read(first, end));
  ASSIGN_OR_RETURN(const RowSet earlier, earlier_reader_->Read(first, end));
  return Difference(now, earlier);
}

absl::Status TableExport::Select(int64_t stride) {
  if (std::exchange(selected_stride_, stride) == stride) return absl::OkStatus();
  const int64_t first = stride * reader_.stride();
  ASSIGN_OR_RETURN(RowSet rows,
                   ReadRange(first, std::min(first + reader_.stride(), reader_.size())));
  selected_ = std::move(rows.columns);
  if (options_.stored) {
    absl::StatusOr<CodedRows> coded =
        EncodeRows(selected_.front(), reader_.columns().front().width, *options_.stored);
    RETURN_IF_ERROR(InContext("--rows: the table " + Quote(name_), coded.status()));
    selected_.front() = std::move(coded->rows);
    if (options_.stored == proto::VarType::UINT8) selected_.push_back(BytesOf(coded->scales));
  }
  if (reader_.is_hashed()) {
    selected_.push_back(KeysOf(std::move(rows.ids)));
    selected_.push_back(KeysOf(std::move(rows.removed)));
  } else {
    selected_.push_back(BytesOf(rows.ids));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<TableExport::Tensor>> TableExport::Measure() {
  std::vector<Tensor> tensors;
  std::vector<StreamHash> hashes;
  for (TensorHeading& heading : HeadingsOfARow()) {
    tensors.push_back({std::move(heading)});
    hashes.emplace_back(0);
  }
  bytes_before_.assign(tensors.size(), {0});
  for (int64_t stride = 0; stride * reader_.stride() < reader_.size(); ++stride) {
    RETURN_IF_ERROR(Select(stride));
    for (size_t i = 0; i < tensors.size(); ++i) {
      hashes[i].Add(AsText(selected_[i]));
      bytes_before_[i].push_back(bytes_before_[i].back() + std::ssize(selected_[i]));
    }
  }
  for (size_t i = 0; i < tensors.size(); ++i) {
    TensorHeading& heading = tensors[i].heading;
    heading.shape.front() =
        bytes_before_[i].back() / *ElementCount(heading.shape) / DataTypeBytes(heading.dtype);
    tensors[i].hash = hashes[i].value();
  }
  return tensors;
}

absl::Status TableExport::Fill(size_t tensor, int64_t offset_bytes, std::span<std::byte> out) {
  const std::vector<int64_t>& before = bytes_before_[tensor];
  while (!out.empty()) {
    const int64_t stride = std::ranges::upper_bound(before, offset_bytes) - before.begin() - 1;
    RETURN_IF_ERROR(Select(stride));
    const auto rest = std::span(selected_[tensor]).subspan(offset_bytes - before[stride]);
    const int64_t bytes = std::min(std::ssize(rest), std::ssize(out));
    std::copy_n(rest.data(), bytes, out.data());
    offset_bytes += bytes;
    out = out.subspan(bytes);
  }
  return absl::OkStatus();
}

}  // namespace blockmap::checkpoint
