#include "runtime/checkpoint/export.h"

#include <algorithm>
#include <deque>

#include "base/hash.h"
#include "base/status.h"
#include "base/text.h"
#include "runtime/checkpoint/step_id.h"
#include "runtime/checkpoint/table_export.h"
#include "runtime/tensors/paddle_files.h"

namespace blockmap::checkpoint {
namespace {

namespace fs = std::filesystem;

absl::Status CheckOptions(const ExportOptions& options, const Manifest& manifest) {
  std::error_code absent;
  if (fs::exists(options.out.parent_path() / kManifestFile, absent) &&
      ReadManifest(options.out.parent_path()).ok()) {
    return BadInput("--out ", Quote(options.out.string()), " is inside a checkpoint; name a place ",
                    "outside it");
  }
  if (!options.for_paddle && fs::is_directory(options.out, absent)) {
    return BadInput("--out ", Quote(options.out.string()),
                    " is a folder; name a file, or add --format paddle");
  }
  if (options.for_paddle && !manifest.tables.empty()) {
    return BadInput("Paddle's files have no form for the hashed table ",
                    Quote(manifest.tables.begin()->first), "; leave out --format");
  }
  if (options.for_paddle && !(options.since.empty() && options.rows.empty())) {
    return BadInput("Paddle's files have no form for --since and --rows; leave out --format");
  }
  const auto is_table = [](const auto& each) { return each.second.is_table; };
  if (!options.rows.empty() && manifest.tables.empty() &&
      std::ranges::none_of(manifest.tensors, is_table)) {
    return BadInput("--rows is for tables that travel by rows, and the checkpoint names none");
  }
  return absl::OkStatus();
}

absl::Status OtherModel(const std::string& table) {
  return BadInput("the checkpoint of --since is of another model: it has no such table as ",
                  Quote(table));
}

// The tensors of a file, and where their values come from.
class Contents {
 public:
  // The references must outlive it.
  Contents(const ExportOptions& options, const Source& source, const Source* since)
      : options_(options), source_(source), since_(since), reader_(source.path, source.manifest) {}

  absl::Status Collect() {
    for (const auto& [name, table] : source_.manifest.tables)
      RETURN_IF_ERROR(AddHashed(name, table));
    for (const auto& [name, tensor] : source_.manifest.tensors) {
      if (tensor.is_state() && !options_.with_state && !options_.for_paddle) continue;
      RETURN_IF_ERROR(AddBounded(name, tensor));
    }
    // Rows that fill cache lines lie on them, if no other tensor comes between.
    std::stable_partition(parts_.begin(), parts_.end(), [&](const Part& part) {
      const Shape& shape = part.heading.shape;
      return notes_.tables.contains(part.heading.name) && !shape.empty() &&
             shape.back() * DataTypeBytes(part.heading.dtype) % 64 == 0;
    });
    return absl::OkStatus();
  }

  ExportNotes& notes() { return notes_; }

  std::vector<TensorHeading> Headings() const {
    std::vector<TensorHeading> headings;
    headings.reserve(parts_.size());
    for (const Part& part : parts_) headings.push_back(part.heading);
    return headings;
  }

  absl::Status Fill(size_t index, int64_t offset_elements, std::span<std::byte> values) {
    const Part& part = parts_[index];
    if (part.table != nullptr) {
      return part.table->Fill(part.index, offset_elements * DataTypeBytes(part.heading.dtype),
                              values);
    }
    const SavedTensor& tensor = source_.manifest.tensors.at(part.heading.name);
    return NamingCheckpoint(source_.path, reader_.Read(tensor, offset_elements, values));
  }

 private:
  struct Part {
    TensorHeading heading;
    TableExport* table = nullptr;  // Null for a tensor that is written as it is.
    size_t index = 0;
  };

  absl::Status AddTable(const std::string& name, DataType dtype, const Source* since,
                        bool is_state) {
    TableExport::Options options = {options_.with_state, since};
    if (!options_.rows.empty() && !is_state) {
      if (dtype != proto::VarType::FP32) {
        return BadInput("--rows is for tables of float32, and ", Quote(name), " is ",
                        DataTypeName(dtype));
      }
      options.stored =
          options_.rows == "int8" ? proto::VarType::UINT8 : DataTypeNamed(options_.rows);
    }
    TableExport& table = tables_.emplace_back(source_, name, options);
    ASSIGN_OR_RETURN(const std::vector<TableExport::Tensor> tensors, table.Measure());
    for (size_t index = 0; index < tensors.size(); ++index) {
      const TensorHeading& heading =
          parts_.emplace_back(Part{tensors[index].heading, &table, index}).heading;
      notes_.checksums[heading.name] = TensorChecksum(heading, tensors[index].hash);
    }
    return absl::OkStatus();
  }

  absl::Status AddHashed(const std::string& name, const SavedTable& table) {
    if (since_ != nullptr) {
      const auto same = since_->manifest.tables.find(name);
      if (same == since_->manifest.tables.end() || same->second.dtype != table.dtype ||
          (options_.with_state ? same->second.columns != table.columns
                               : same->second.columns[0] != table.columns[0])) {
        return OtherModel(name);
      }
    }
    notes_.tables[name] = {
        table.dtype, {table.columns.front().width}, true, table.transit_dtype, table.unseen_keys};
    return AddTable(name, table.dtype, since_, /*is_state=*/false);
  }

  absl::Status AddBounded(const std::string& name, const SavedTensor& tensor) {
    const bool is_table = tensor.is_table && !tensor.shape.empty() && tensor.bytes() > 0;
    if (is_table && !tensor.is_state())
      notes_.tables[name] = {tensor.dtype, tensor.shape, false, tensor.transit_dtype};
    if (is_table && since_ != nullptr && tensor.bytes() >= kMinChainedBytes) {
      const auto same = since_->manifest.tensors.find(name);
      if (same == since_->manifest.tensors.end() || same->second.dtype != tensor.dtype ||
          same->second.shape != tensor.shape) {
        return OtherModel(name);
      }
      return AddTable(name, tensor.dtype, since_, tensor.is_state());
    }
    if (is_table && !tensor.is_state() && !options_.rows.empty())
      return AddTable(name, tensor.dtype, nullptr, false);
    parts_.push_back({{name, tensor.dtype, tensor.shape}});
    return options_.for_paddle ? absl::OkStatus() : NoteChecksum(tensor);
  }

  // The checksums go before the values, since a file is written only once and in order.
  absl::Status NoteChecksum(const SavedTensor& tensor) {
    StreamHash hash(0);
    std::vector<std::byte> piece;
    for (int64_t done = 0; done < tensor.bytes(); done += kChunkBytes) {
      piece.resize(std::min(kChunkBytes, tensor.bytes() - done));
      RETURN_IF_ERROR(Fill(parts_.size() - 1, done / DataTypeBytes(tensor.dtype), piece));
      hash.Add(AsText(piece));
    }
    const TensorHeading& heading = parts_.back().heading;
    notes_.checksums[heading.name] = TensorChecksum(heading, hash.value());
    return absl::OkStatus();
  }

  const ExportOptions& options_;
  const Source& source_;
  const Source* const since_;
  Reader reader_;
  std::deque<TableExport> tables_;
  std::vector<Part> parts_;
  ExportNotes notes_;
};

}  // namespace

absl::StatusOr<std::string> Export(const ExportOptions& options) {
  if (options.out.empty()) return BadInput("--out is empty");
  ASSIGN_OR_RETURN(Source source, Source::Open(options.checkpoint));
  RETURN_IF_ERROR(CheckOptions(options, source.manifest));
  HoldFiles(source.path, source.manifest);
  std::optional<Source> since;
  if (!options.since.empty()) {
    ASSIGN_OR_RETURN(since, Source::Open(options.since));
    HoldFiles(since->path, since->manifest);
  }
  Contents contents(options, source, since ? &*since : nullptr);
  RETURN_IF_ERROR(contents.Collect());
  const std::vector<TensorHeading> headings = contents.Headings();
  const auto fill = [&](size_t index, int64_t offset_elements, std::span<std::byte> values) {
    return contents.Fill(index, offset_elements, values);
  };
  if (options.for_paddle) {
    RETURN_IF_ERROR(WritePaddleFolder(options.out, headings, fill));
  } else {
    ExportNotes& notes = contents.notes();
    notes.model_fingerprint = source.manifest.model_fingerprint;
    ASSIGN_OR_RETURN(notes.step, StepIdOf(source));
    if (since) {
      ASSIGN_OR_RETURN(notes.since, StepIdOf(*since));
    }
    const std::optional<size_t> aligned =
        headings.empty() ? std::nullopt : std::optional<size_t>(0);
    RETURN_IF_ERROR(WriteTensorFile(options.out, headings, fill, NotesText(notes), aligned));
  }
  int64_t bytes = 0;
  for (const TensorHeading& each : headings)
    bytes += *ElementCount(each.shape) * DataTypeBytes(each.dtype);
  return absl::StrCat("Wrote ", Counted(std::ssize(headings), "variable"), " (", BytesText(bytes),
                      ") of step ", source.manifest.step, " to ", QuoteIfOdd(options.out.string()),
                      "\n");
}

}  // namespace blockmap::checkpoint
