#include "transpiler/passes/dumps.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/files.h"
#include "plan/map_text.h"
#include "plan/program/print.h"

namespace blockmap {
namespace {

std::string Section(absl::string_view title, const Program& program) {
  return absl::StrCat("==== ", title, "\n", ProgramText(program), "\n");
}

}  // namespace

void Dumps::After(absl::string_view pass, const Program& main, const Program& startup) {
  if (!folder_.empty()) Write(pass, Section("main", main) + Section("startup", startup));
}

void Dumps::After(absl::string_view pass, const Model& model) {
  if (folder_.empty()) return;
  Write(pass, absl::StrCat(Section("trainer", model.trainer),
                           Section("trainer_startup", model.trainer_startup),
                           Section("update", model.update),
                           Section("update_startup", model.update_startup)));
}

void Dumps::After(absl::string_view pass, const BlockMap& map) {
  if (!folder_.empty()) Write(pass, BlockMapTable(map));
}

void Dumps::After(absl::string_view pass, const Plan& plan) {
  if (folder_.empty()) return;
  std::string text;
  ForEachProgram(plan, [&](const std::string& stem, const Program& program) {
    text += Section(stem, program);
  });
  Write(pass, text);
}

void Dumps::Write(absl::string_view pass, const std::string& text) {
  std::error_code error;
  std::filesystem::create_directories(folder_, error);
  status_.Update(error ? FileError("create", folder_, error.value())
                       : WriteFile(folder_ / absl::StrFormat("%02d-%s.txt", count_, pass), text));
  ++count_;
}

}  // namespace blockmap
