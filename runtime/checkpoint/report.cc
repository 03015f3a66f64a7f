#include "runtime/checkpoint/report.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "base/status.h"
#include "base/text.h"
#include "plan/plan.h"
#include "runtime/checkpoint/chain.h"
#include "runtime/checkpoint/folder.h"
#include "runtime/checkpoint/table_reader.h"

namespace blockmap::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxNameColumns = 48;

absl::StatusOr<std::vector<fs::path>> AllAt(const fs::path& path) {
  ASSIGN_OR_RETURN(const fs::path newest, Locate(path));
  std::vector<fs::path> all;
  for (const Label& label : List(path).value_or(std::vector<Label>())) {
    all.push_back(path / label.Text());
  }
  return all.empty() ? std::vector{newest} : all;
}

std::string Summary(const Manifest& manifest) {
  int64_t bytes = 0;
  for (const SavedFile& file : manifest.files) bytes += file.bytes;
  return absl::StrCat(
      "step ", manifest.step, " of model ", QuoteIfOdd(manifest.model_fingerprint), ", ",
      Counted(std::ssize(manifest.tensors) + std::ssize(manifest.tables), "variable"), " in ",
      Counted(std::ssize(manifest.files), "file"), ", ", BytesText(bytes));
}

absl::Status InspectOne(const fs::path& path, std::ostream& out) {
  ASSIGN_OR_RETURN(const Manifest manifest, ReadManifest(path));
  out << "Checkpoint " << QuoteIfOdd(path.string()) << ": " << Summary(manifest) << "\n\n";
  int width = 8;
  for (const auto& each : manifest.tensors) {
    width = std::max<int>(width, std::min(QuoteIfOdd(each.first).size(), kMaxNameColumns));
  }
  const auto row = [&](const auto&... cells) {
    out << absl::StrFormat("%-*s  %-10s  %-8s  %-18s  %10s  %6s\n", width, cells...);
  };
  row("variable", "class", "type", "shape", "bytes", "pieces");
  for (const auto& [name, tensor] : manifest.tensors) {
    row(QuoteIfOdd(name), Name(tensor.kind), DataTypeName(tensor.dtype), ShapeText(tensor.shape),
        BytesText(tensor.bytes()), absl::StrCat(tensor.pieces.size()));
  }
  for (const auto& [name, table] : manifest.tables) {
    ASSIGN_OR_RETURN(const KeyCounts counts, TableReader(path, manifest, table).CountAll());
    for (const SavedColumn& column : table.columns) {
      row(QuoteIfOdd(column.name), column.name == name ? "hashed" : "state",
          DataTypeName(table.dtype), ShapeText(Shape{counts.rows, column.width}),
          BytesText(counts.rows * column.width * DataTypeBytes(table.dtype)),
          absl::StrCat(table.pieces.size()));
    }
    if (counts.waiting > 0)
      out << "  and " << Counted(counts.waiting, "key") << " not yet admitted\n";
  }
  const auto is_change = [](const SavedFile& file) { return IsFileOfChanges(file.name); };
  if (const int64_t changes = std::ranges::count_if(manifest.files, is_change); changes > 0) {
    out << "\nIts large tables are chains, with " << Counted(changes, "file") << " of changes.\n";
  }
  out << '\n';
  Reader reader(path, manifest);
  for (int rank = 0; const SavedTrainer& trainer : manifest.trainers) {
    TensorFile state;
    if (trainer.file != kNoFile) {
      ASSIGN_OR_RETURN(state, reader.ReadTensors(trainer.file));
    }
    out << "trainer " << rank++ << ": " << Counted(trainer.steps, "step")
        << (state.notes().empty() ? "" : ", " + Quote(state.notes())) << '\n';
  }
  return absl::OkStatus();
}

// Returns whether it is sound.
absl::StatusOr<bool> VerifyOne(const fs::path& path, std::ostream& out) {
  const absl::StatusOr<Manifest> manifest = ReadManifest(path);
  std::vector<absl::Status> results = {manifest.status()};
  for (int file = 0; manifest.ok() && file < std::ssize(manifest->files); ++file) {
    results.push_back(Reader(path, *manifest).CheckFile(file));
  }
  std::erase(results, absl::OkStatus());
  for (const absl::Status& fault : results) {
    if (!absl::IsDataLoss(fault)) return NamingCheckpoint(path, fault);
    out << NamingCheckpoint(path, fault).message() << '\n';
  }
  if (!results.empty()) return false;
  out << "Checkpoint " << QuoteIfOdd(path.string()) << " is sound: " << Summary(*manifest) << ".\n";
  return true;
}

}  // namespace

absl::Status Inspect(const fs::path& path, std::ostream& out) {
  ASSIGN_OR_RETURN(const std::vector<fs::path> all, AllAt(path));
  RETURN_IF_ERROR(NamingCheckpoint(all.front(), InspectOne(all.front(), out)));
  if (all.size() == 1) return absl::OkStatus();
  out << "\nEarlier:";
  for (const fs::path& earlier : std::span(all).subspan(1))
    out << ' ' << earlier.filename().string();
  out << '\n';
  return absl::OkStatus();
}

absl::Status Verify(const fs::path& path, std::ostream& out) {
  ASSIGN_OR_RETURN(const std::vector<fs::path> all, AllAt(path));
  int damaged = 0;
  for (const fs::path& each : all) {
    ASSIGN_OR_RETURN(const bool is_sound, VerifyOne(each, out));
    if (!is_sound) ++damaged;
  }
  const Survey survey = SurveyFolder(path).value_or(Survey());
  for (const Label& label : survey.unfinished) {
    out << QuoteIfOdd((path / label.Text()).string()) << " is unfinished, and no checkpoint.\n";
  }
  for (const Label& label : survey.set_aside) {
    out << QuoteIfOdd((path / label.Text()).string()) << " was set aside as damaged.\n";
  }
  if (damaged == 0) return absl::OkStatus();
  return absl::DataLossError(absl::StrCat(damaged, " of ", Counted(std::ssize(all), "checkpoint"),
                                          damaged == 1 ? " is" : " are", " damaged"));
}

}  // namespace blockmap::checkpoint
