#include "transpiler/report/input.h"

#include <algorithm>
#include <initializer_list>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "base/status.h"
#include "base/text.h"
#include "plan/codec/codec.h"
#include "plan/map_json.h"
#include "plan/pir/document.h"
#include "transpiler/report/log_parse.h"

namespace blockmap {
namespace {

bool StartsWithAny(absl::string_view text, std::initializer_list<absl::string_view> starts) {
  return std::ranges::any_of(starts, [&](auto start) { return absl::StartsWith(text, start); });
}

// Field 1 and its length, and in it the top block's index, 0.
bool StartsLikeBinaryProgram(absl::string_view start) {
  if (StartsWithPlanStamp(start)) return true;
  if (!absl::ConsumePrefix(&start, "\x0A")) return false;
  while (!start.empty() && static_cast<uint8_t>(start[0]) >= 0x80) start.remove_prefix(1);
  return !start.empty() && start.substr(1, 2) == absl::string_view("\x08\x00", 2);
}

bool StartsLikeTextProgram(absl::string_view text) {
  while (absl::StartsWith(text, "#")) {
    text = absl::StripLeadingAsciiWhitespace(text.substr(std::min(text.find('\n'), text.size())));
  }
  return StartsWithAny(text, {"blocks {", "blocks{", "blocks: {", "version {"});
}

Input::Kind KindOf(const std::filesystem::path& path, absl::string_view start) {
  if (StartsLikeBinaryProgram(start)) return Input::kProgram;
  const absl::string_view text =
      absl::StripLeadingAsciiWhitespace(absl::StripPrefix(start, "\xEF\xBB\xBF"));
  if (StartsLikeTextProgram(text) || pir::StartsAsPir(text)) return Input::kProgram;
  // Logs may be JSON too, an object a line.
  if (absl::StartsWith(text, "{") && absl::StrContains(text, R"("format_version")")) {
    return Input::kMap;
  }
  if (MayHoldBlockMap(text) || absl::StartsWith(text, R"({"log":)")) return Input::kLog;
  const std::filesystem::path extension = path.extension();
  if (extension == ".json") return Input::kMap;
  const bool program = extension == ".pb" || extension == ".pbtxt" || extension == ".pdmodel";
  return program ? Input::kProgram : Input::kLog;
}

}  // namespace

absl::StatusOr<Input> Input::Open(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(InputFile file, InputFile::Open(path));
  Input input(std::move(file));
  if (std::error_code unknown; std::filesystem::is_directory(path, unknown)) return input;
  ASSIGN_OR_RETURN(input.piece_, input.file_.ReadStart());
  input.piece_unread_ = true;
  const std::string name = Quote(path.string());
  if (StartsWithAny(input.piece_, {"\xFF\xFE", "\xFE\xFF"})) {
    return BadInput(name, " is UTF-16 text; save it as UTF-8");
  }
  // gzip, zstd, xz and bzip2.
  if (StartsWithAny(input.piece_, {"\x1F\x8B", "\x28\xB5\x2F\xFD", "\xFD\x37zXZ", "BZh9"})) {
    return BadInput(name, " is compressed; unpack it, or give a pipe such as <(zcat FILE)");
  }
  input.kind_ = KindOf(path, input.piece_);
  return input;
}

absl::StatusOr<absl::string_view> Input::Read() {
  if (!std::exchange(piece_unread_, false)) {
    piece_.clear();
    RETURN_IF_ERROR(file_.Append(InputFile::kPieceBytes, piece_));
  }
  return absl::string_view(piece_);
}

absl::StatusOr<std::string> Input::ReadAll() { return file_.ReadRest(std::move(piece_)); }

absl::StatusOr<BlockMap> Input::ReadMap() {
  if (kind_ == kFolder) return ReadBlockMap(path());
  ASSIGN_OR_RETURN(const std::string text, ReadAll());
  absl::StatusOr<BlockMap> map = ParseBlockMap(text);
  if (!map.ok()) return InContext(Quote(path().string()), map.status());
  return map;
}

}  // namespace blockmap
