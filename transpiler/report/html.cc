#include "transpiler/report/html.h"

#include "absl/strings/str_replace.h"
#include "plan/map_json.h"

namespace blockmap {
namespace {

constexpr const char* kPage =
#include "transpiler/report/page.html.inc"
    ;
constexpr const char* kScript =
#include "transpiler/report/page.js.inc"
    ;

}  // namespace

std::string BlockMapHtml(BlockMap map) {
  // The page shows neither, and they are most of a large map.
  map.persistables.clear();
  map.programs.clear();
  // Without a `<`, no name can end the script element or open a comment in it.
  const std::string json = absl::StrReplaceAll(BlockMapJson(map), {{"<", "\\u003c"}});
  return absl::StrReplaceAll(kPage, {{"@MAP@", json}, {"@SCRIPT@", kScript}});
}

}  // namespace blockmap
