// Readers take no lock, so they need no right to write and never hold a writer up.
#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <system_error>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/match.h"
#include "base/exists.h"
#include "base/files.h"
#include "base/hash.h"
#include "base/input_file.h"
#include "base/json_reader.h"
#include "base/status.h"
#include "base/text.h"
#include "plan/codec/codec.h"
#include "plan/folder.h"
#include "plan/folder_layout.h"
#include "plan/map_json.h"

namespace blockmap {
namespace {

namespace fs = std::filesystem;

// How often a reading starts again because the plan was replaced under it.
constexpr int kMaxReadings = 100;

// Opening a pipe would wait for a writer.
absl::StatusOr<std::string> ReadRegularFile(const fs::path& path) {
  std::error_code unreadable;
  const fs::file_status status = fs::status(path, unreadable);
  if (status.type() == fs::file_type::not_found) return BadInput("the file is missing");
  if (!unreadable && !fs::is_regular_file(status)) return BadInput("it is not a regular file");
  return ReadFile(path);
}

// Files only ever move up from the committed folder, so this order cannot miss one.
absl::StatusOr<std::string> ReadPlanFile(const fs::path& folder, const std::string& name) {
  absl::StatusOr<std::string> committed = ReadRegularFile(folder / kCommittedFolder / name);
  return committed.ok() ? std::move(committed) : ReadRegularFile(folder / name);
}

absl::Status ExpectPlan(const fs::path& folder) {
  if (Exists(folder / kCommittedFolder / kMapFile) || Exists(folder / kMapFile)) {
    return absl::OkStatus();
  }
  constexpr absl::string_view kRemedy = "; give a folder that `blockmap transpile --out` wrote";
  std::error_code absent;
  if (!fs::is_directory(folder, absent)) {
    return BadInput(Quote(folder.string()), Exists(folder) ? " is not a folder" : " does not exist",
                    kRemedy);
  }
  ASSIGN_OR_RETURN(const std::vector<std::string> names, ListPlanNames(folder));
  if (std::ranges::any_of(names, [&](const std::string& name) { return IsOurs(folder / name); })) {
    return absl::OkStatus();
  }
  return BadInput(Quote(folder.string()), " holds no plan", kRemedy);
}

absl::StatusOr<BlockMap> ReadMapOf(const fs::path& folder) {
  ASSIGN_OR_RETURN(const std::string text, ReadPlanFile(folder, kMapFile));
  return ParseBlockMap(text);
}

bool IsNewerFormat(const absl::Status& status) {
  return absl::StartsWith(status.message(), "format_version ") &&
         absl::StrContains(status.message(), " is newer than ");
}

absl::Status CheckChecksum(absl::string_view bytes, const std::string& listed) {
  const std::string checksum = HashText(StableHash(bytes));
  if (checksum == listed) return absl::OkStatus();
  return BadInput("it is damaged or replaced: its checksum is ", checksum, ", but ", kMapFile,
                  " says ", QuoteIfOdd(listed));
}

absl::StatusOr<std::string> ReadListedSource(const fs::path& folder, const BlockMap& map) {
  if (map.source_checksum.empty()) return "";
  ASSIGN_OR_RETURN(std::string bytes, ReadPlanFile(folder, kSourceFile));
  RETURN_IF_ERROR(CheckChecksum(bytes, map.source_checksum));
  return bytes;
}

// `listed` is null if the map does not list the file.
absl::StatusOr<Program> ReadListedProgram(const fs::path& folder, const BlockMap& map,
                                          absl::string_view stem, const ProgramFile* listed) {
  if (listed == nullptr) return BadInput(kMapFile, " does not list it");
  ASSIGN_OR_RETURN(const std::string bytes, ReadPlanFile(folder, listed->name));
  absl::StatusOr<Program> program = BadInput("it is not a program of any plan");
  if (StartsWithPlanStamp(bytes)) program = ParseProgram(bytes);
  if (program.ok()) {
    const proto::PlanStamp& stamp = program->header.blockmap_plan();
    if (stamp.fingerprint() != map.fingerprint || stamp.program() != stem) {
      return BadInput("it is stamped as ", Quote(stamp.program()), " of plan ",
                      Quote(stamp.fingerprint()), ", but this is plan ", Quote(map.fingerprint));
    }
  }
  RETURN_IF_ERROR(CheckChecksum(bytes, listed->checksum));
  return program;
}

class Surveyor {
 public:
  explicit Surveyor(const fs::path& folder) : folder_(folder) {}

  absl::StatusOr<SurveyedPlan> Run(bool with_other_files) && {
    absl::StatusOr<BlockMap> map = ReadMapOf(folder_);
    if (IsNewerFormat(map.status())) {
      return InContext(Quote((folder_ / kMapFile).string()), map.status());
    }
    if (absl::IsUnavailable(map.status())) return map.status();
    if (!map.ok()) {
      Damage(kMapFile, map.status().message());
      return std::move(survey_);
    }
    survey_.plan.map = *std::move(map);
    for (const ProgramFile& file : survey_.plan.map.programs) listed_.emplace(file.name, &file);
    ReadPrograms();
    ReadSource();
    RETURN_IF_ERROR(machine_failure_);
    if (with_other_files) {
      CheckTable();
      CheckForStrays();
    }
    return std::move(survey_);
  }

 private:
  void Damage(absl::string_view file, absl::string_view what) {
    survey_.damage.push_back(absl::StrCat(file, ": ", what));
  }

  void ReadPrograms() {
    Plan& plan = survey_.plan;
    const int64_t trainers = plan.map.target == Target::kNative ? 1 : plan.map.trainers;
    const int64_t needed = 2 * (trainers + std::ssize(plan.map.pservers));
    if (std::ssize(plan.map.programs) != needed) {
      return Damage(kMapFile, absl::StrCat("it lists ", plan.map.programs.size(),
                                           " programs where the plan needs ", needed));
    }
    plan.trainers.resize(trainers);
    plan.pservers.resize(plan.map.pservers.size());
    ForEachProgram(plan, [&](const std::string& stem, Program& program) {
      const std::string name = ProgramFileName(stem, listed_.contains(ProgramFileName(stem, true)));
      const auto found = listed_.find(name);
      absl::StatusOr<Program> read = ReadListedProgram(
          folder_, plan.map, stem, found == listed_.end() ? nullptr : found->second);
      if (absl::IsUnavailable(read.status())) machine_failure_.Update(read.status());
      if (!read.ok()) return Damage(name, read.status().message());
      program = *std::move(read);
    });
  }

  void ReadSource() {
    absl::StatusOr<std::string> source = ReadListedSource(folder_, survey_.plan.map);
    if (absl::IsUnavailable(source.status())) machine_failure_.Update(source.status());
    if (!source.ok()) return Damage(kSourceFile, source.status().message());
    survey_.plan.source = *std::move(source);
  }

  // The table is for people and its layout may change, so only its heading is held to the map.
  void CheckTable() {
    const absl::StatusOr<std::string> table = ReadPlanFile(folder_, kTableFile);
    if (!table.ok()) return Damage(kTableFile, table.status().message());
    const std::string fingerprint = QuoteIfOdd(survey_.plan.map.fingerprint);
    if (!absl::StartsWith(*table, absl::StrCat(kTableStart, fingerprint))) {
      Damage(kTableFile, absl::StrCat("it is not the table of plan ", fingerprint));
    }
  }

  void CheckForStrays() {
    // The old plan's programs may rightly be there while a new one is on its way up.
    if (Exists(folder_ / kCommittedFolder)) return;
    for (const std::string& name : ListPlanNames(folder_).value_or(std::vector<std::string>())) {
      if (name == kMapFile || name == kTableFile || listed_.contains(name)) continue;
      if (name == kSourceFile && !survey_.plan.map.source_checksum.empty()) continue;
      if (IsOurs(folder_ / name)) Damage(name, "it is left from another plan");
    }
  }

  const fs::path& folder_;
  SurveyedPlan survey_;
  absl::Status machine_failure_;  // Such as too many open files, which says nothing of the plan.
  absl::flat_hash_map<absl::string_view, const ProgramFile*> listed_;
};

// Tells whether a plan has been replaced. The map is held open, so its inode cannot be reused.
class MapIdentity {
 public:
  explicit MapIdentity(const fs::path& folder) : file_(Open(folder)) {
    struct stat facts {};
    if (fstat(file_.get(), &facts) == 0) inode_ = facts.st_ino;
  }
  bool operator==(const MapIdentity& other) const { return inode_ == other.inode_; }

 private:
  static int Open(const fs::path& folder) {
    constexpr int kFlags = O_RDONLY | O_NONBLOCK | O_CLOEXEC;
    const int committed = open((folder / kCommittedFolder / kMapFile).c_str(), kFlags);
    return committed >= 0 ? committed : open((folder / kMapFile).c_str(), kFlags);
  }

  FileDescriptor file_;
  ino_t inode_ = 0;
};

absl::StatusOr<SurveyedPlan> SurveyOnePlan(const fs::path& folder, bool with_other_files) {
  RETURN_IF_ERROR(ExpectPlan(folder));
  for (int reading = 1;; ++reading) {
    const MapIdentity before(folder);
    ASSIGN_OR_RETURN(SurveyedPlan survey, Surveyor(folder).Run(with_other_files));
    if (survey.damage.empty() || before == MapIdentity(folder) || reading == kMaxReadings) {
      return survey;
    }
  }
}

absl::Status DamagedPlan(const fs::path& folder, absl::string_view damage) {
  return BadInput("the plan in ", Quote(folder.string()), " cannot be used: ", damage,
                  "; transpile it again");
}

}  // namespace

absl::StatusOr<BlockMap> ReadBlockMap(const fs::path& path) {
  std::error_code absent;
  const bool is_folder = fs::is_directory(path, absent);
  if (is_folder) RETURN_IF_ERROR(ExpectPlan(path));
  absl::StatusOr<BlockMap> map;
  if (is_folder) {
    map = ReadMapOf(path);
  } else {
    ASSIGN_OR_RETURN(const std::string text, ReadFileIf(CheckStartsAsJsonObject, path));
    map = ParseBlockMap(text);
  }
  if (map.ok()) return map;
  return InContext(Quote((is_folder ? path / kMapFile : path).string()), map.status());
}

absl::StatusOr<Plan> ReadPlan(const fs::path& folder) {
  ASSIGN_OR_RETURN(SurveyedPlan survey, SurveyOnePlan(folder, /*with_other_files=*/false));
  if (!survey.damage.empty()) return DamagedPlan(folder, survey.damage.front());
  return std::move(survey.plan);
}

absl::StatusOr<Program> ReadPlanProgram(const fs::path& folder, const BlockMap& map,
                                        absl::string_view stem) {
  const auto find = [&](const std::string& name) {
    return std::ranges::find(map.programs, name, &ProgramFile::name);
  };
  const std::string name =
      ProgramFileName(stem, find(ProgramFileName(stem, true)) != map.programs.end());
  const auto listed = find(name);
  absl::StatusOr<Program> program =
      ReadListedProgram(folder, map, stem, listed == map.programs.end() ? nullptr : &*listed);
  if (program.ok() || absl::IsUnavailable(program.status())) return program;
  return DamagedPlan(folder, InContext(name, program.status()).message());
}

absl::StatusOr<std::string> ReadPlanSource(const fs::path& folder, const BlockMap& map) {
  absl::StatusOr<std::string> source = ReadListedSource(folder, map);
  if (source.ok() || absl::IsUnavailable(source.status())) return source;
  return DamagedPlan(folder, InContext(kSourceFile, source.status()).message());
}

absl::StatusOr<SurveyedPlan> SurveyPlan(const fs::path& folder) {
  return SurveyOnePlan(folder, /*with_other_files=*/true);
}

}  // namespace blockmap
