#include "plan/folder_layout.h"

#include <algorithm>
#include <system_error>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/files.h"
#include "plan/codec/codec.h"
#include "plan/plan.h"
#include "plan/source.h"

namespace blockmap {
namespace {

namespace fs = std::filesystem;

constexpr absl::string_view kProgramExtension = ".pb";
constexpr absl::string_view kPirExtension = ".json";
constexpr absl::string_view kMapStart = R"({"format": "blockmap")";

bool IsIndex(absl::string_view text) {
  return !text.empty() && std::ranges::all_of(text, absl::ascii_isdigit) &&
         (text == "0" || text.front() != '0');
}

bool IsPlanName(absl::string_view name) {
  if (name == kMapFile || name == kTableFile || name == kSourceFile) return true;
  const bool is_pir = absl::ConsumeSuffix(&name, kPirExtension);
  if (!is_pir && !absl::ConsumeSuffix(&name, kProgramExtension)) return false;
  absl::ConsumeSuffix(&name, kStartupSuffix);
  if (is_pir || name == "trainer") return name == "trainer";
  return (absl::ConsumePrefix(&name, "trainer_") || absl::ConsumePrefix(&name, "pserver_")) &&
         IsIndex(name);
}

}  // namespace

std::string ProgramFileName(absl::string_view stem, bool is_pir) {
  return absl::StrCat(stem, is_pir ? kPirExtension : kProgramExtension);
}

absl::StatusOr<std::vector<std::string>> ListPlanNames(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error); !error && entry != fs::directory_iterator();
       entry.increment(error)) {
    std::string name = entry->path().filename().string();
    if (IsPlanName(name)) names.push_back(std::move(name));
  }
  if (error) return FileError("list", folder, error.value());
  std::ranges::sort(names);
  return names;
}

bool IsOurs(const fs::path& path) {
  std::error_code absent;
  if (!fs::is_regular_file(fs::symlink_status(path, absent))) return false;
  const absl::StatusOr<std::string> start = ReadFileStart(path, kMapStart.size());
  if (!start.ok()) return false;
  if (start->empty()) return true;
  if (path.filename() == kMapFile) return absl::StartsWith(*start, kMapStart);
  if (path.filename() == kTableFile) return absl::StartsWith(*start, kTableStart);
  if (path.filename() == kSourceFile) return absl::StartsWith(*start, kSourceStart);
  return StartsWithPlanStamp(*start);
}

}  // namespace blockmap
