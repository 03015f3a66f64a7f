#include "transpiler/report/log_parse.h"

#include <algorithm>
#include <charconv>
#include <cstring>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "base/abridge.h"
#include "base/text.h"
#include "plan/codec/codec.h"
#include "plan/log_line.h"
#include "plan/program/program.h"

namespace blockmap {
namespace {

constexpr size_t kNowhere = absl::string_view::npos;
constexpr absl::string_view kBareStart = "block map: {";
constexpr absl::string_view kNoBreakSpace = "\xC2\xA0";
constexpr absl::string_view kDigits = "0123456789";

// Several times faster on logs than string_view::find, which stops at each first letter.
size_t Find(absl::string_view text, absl::string_view wanted, size_t from = 0) {
  if (from >= text.size()) return kNowhere;
  const void* found = memmem(text.data() + from, text.size() - from, wanted.data(), wanted.size());
  return found == nullptr ? kNowhere : static_cast<const char*>(found) - text.data();
}

// Undoes what terminals and web pages do to a line: colour codes and no-break spaces.
std::string Undecorated(absl::string_view line) {
  std::string plain;
  for (size_t code = 0; (code = Find(line, "\x1B[")) != kNowhere;) {
    plain.append(line.data(), code);
    const size_t last = line.find_first_not_of("0123456789;:?", code + 2);
    line.remove_prefix(last == kNowhere ? line.size() : last + 1);
  }
  return absl::StrReplaceAll(absl::StrCat(plain, line), {{kNoBreakSpace, " "}});
}

// The role with which `before` ends, as in "... pserver 3: ".
std::string RoleAtEnd(absl::string_view before) {
  if (!absl::ConsumeSuffix(&before, ": ")) return "";
  if (absl::EndsWith(before, "transpile")) return "transpile";
  const size_t number = before.find_last_not_of(kDigits) + 1;
  for (const absl::string_view kind : {"pserver ", "trainer "}) {
    if (absl::EndsWith(before.substr(0, number), kind)) {
      return absl::StrCat(kind, before.substr(number));
    }
  }
  return "";
}

// Reads Python literals. A method that returns false has met the point where the line was cut.
class LineParser {
 public:
  explicit LineParser(absl::string_view text) : rest_(text) {}

  size_t left() const { return rest_.size(); }

  Sighting WholeLine() {
    std::vector<std::vector<int64_t>> owners;
    if (!Skip(kLogFingerprint) || !String(map_.fingerprint)) return {.cut = "in the fingerprint"};
    std::optional<EpochNote> epoch;
    if (Skip(kLogEpoch) && !Epoch(epoch.emplace())) return {.cut = "in the epoch"};
    const bool has_replicas = Skip(kLogReplicas);
    ReplicaLists replicas;
    if (has_replicas && !Replicas(replicas)) return {.cut = "in the replicas"};
    if (!Skip(kLogPservers) || !List([&] { return String(map_.pservers.emplace_back()); })) {
      return {.cut = "in the endpoints"};
    }
    const auto owners_of_variable = [&] {
      owners.emplace_back();
      return List([&] { return Number(owners.back().emplace_back()); });
    };
    if (!Skip(kLogOwners) || !List(owners_of_variable)) return {.cut = "in the owners"};
    if (!Skip(kLogBlocks) || !Variables()) return {.cut = PlaceInBlocks()};
    if (!SetOwners(owners)) return {.cut = "in the middle: its owners do not fit its blocks"};
    if (has_replicas && !SetReplicas(replicas)) {
      return {.cut = "in the middle: its replicas do not fit its blocks"};
    }
    return {.map = LoggedMap{LoggedMap::kWhole, std::move(map_)}, .epoch = std::move(epoch)};
  }

  Sighting BareLine() {
    if (!Skip("block map: ") || !Variables()) return {.cut = PlaceInBlocks()};
    if (!HasFluidIndexes()) {
      return {.map = LoggedMap{LoggedMap::kBlocksOnly, std::move(map_)}, .cut = "at its beginning"};
    }
    for (Variable& variable : map_.variables) {
      int64_t offset = 0;
      for (Block& block : variable.blocks) {
        block.offset_elements = offset;
        offset += block.size_elements;
      }
    }
    std::ranges::sort(map_.variables, {}, &Variable::name);  // Python 2 prints in hash order.
    const bool gradients = std::ranges::all_of(
        map_.variables, [](const Variable& each) { return absl::StrContains(each.name, "@GRAD"); });
    return {.map = LoggedMap{gradients ? LoggedMap::kFluidGradients : LoggedMap::kFluid,
                             std::move(map_)}};
  }

 private:
  using ReplicaLists = std::vector<std::vector<std::vector<int64_t>>>;  // By variable and block.

  bool Skip(absl::string_view text) { return absl::ConsumePrefix(&rest_, text); }

  bool Number(int64_t& number) {
    const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), number);
    if (error != std::errc() || number < 0 || number > kMaxElements) return false;
    rest_.remove_prefix(end - rest_.data());
    if (Skip("L")) python2_ = true;
    return true;
  }

  bool String(std::string& text) {
    if (Skip("u")) python2_ = true;
    if (!Skip("'")) return false;
    std::string escaped;
    while (!Skip("'")) {
      if (rest_.empty()) return false;
      if (Skip("\\x")) {
        escaped += "\\u00";  // Python's \x takes two digits, and C's as many as follow.
        continue;
      }
      const absl::string_view next = rest_.substr(0, rest_[0] == '\\' ? 2 : 1);
      escaped.append(next.data(), next.size());
      rest_.remove_prefix(next.size());
    }
    return absl::CUnescape(escaped, &text);
  }

  template <typename Item>
  bool List(const Item& item, absl::string_view open = "[", absl::string_view close = "]") {
    if (!Skip(open)) return false;
    if (Skip(close)) return true;
    int64_t items = 0;
    do {
      // No program has as many variables, and each takes far more memory than text.
      if (++items > kMaxOpsAndVars || !item()) return false;
    } while (Skip(", "));
    return Skip(close);
  }

  bool Epoch(EpochNote& epoch) {
    return Number(epoch.number) && Skip(kLogStep) && Number(epoch.step) && Skip(kLogReason) &&
           String(epoch.reason);
  }

  bool Replicas(ReplicaLists& replicas) {
    const auto of_block = [&] {
      std::vector<int64_t>& pservers = replicas.back().emplace_back();
      return List([&] { return Number(pservers.emplace_back()); });
    };
    return List([&] {
      replicas.emplace_back();
      return List(of_block);
    });
  }

  bool Variables() {
    const auto block = [&] {
      Block& added = map_.variables.back().blocks.emplace_back();
      if (!Skip("(") || !Number(added.offset_elements) || !Skip(", ") ||
          !Number(added.size_elements) || !Skip(")")) {
        return false;
      }
      total_elements_ += added.size_elements;
      return total_elements_ <= 256 * kMaxElements;  // So that sums in bytes fit 64 bits.
    };
    const auto variable = [&] {
      std::string name;
      if (!String(name) || !Skip(": ")) return false;
      map_.variables.push_back({.name = std::move(name)});
      return List(block);
    };
    return List(variable, "{", "}");
  }

  std::string PlaceInBlocks() const {
    if (map_.variables.empty()) return "before the first variable's blocks";
    return absl::StrCat("after the name of variable ", map_.variables.size(), ", ",
                        Quote(Abridged(map_.variables.back().name)));
  }

  bool SetOwners(const std::vector<std::vector<int64_t>>& owners) {
    if (owners.size() != map_.variables.size()) return false;
    for (size_t v = 0; v < owners.size(); ++v) {
      std::vector<Block>& blocks = map_.variables[v].blocks;
      if (owners[v].size() != blocks.size()) return false;
      for (size_t b = 0; b < blocks.size(); ++b) {
        if (owners[v][b] >= std::ssize(map_.pservers)) return false;
        blocks[b].pserver = static_cast<int>(owners[v][b]);
      }
    }
    return true;
  }

  bool SetReplicas(const ReplicaLists& replicas) {
    if (replicas.size() != map_.variables.size()) return false;
    // A line does not give the count, and after a loss every block may have fewer.
    map_.replicas = 2;
    std::vector<const Block*> last_block(map_.pservers.size());
    for (size_t v = 0; v < replicas.size(); ++v) {
      std::vector<Block>& blocks = map_.variables[v].blocks;
      if (replicas[v].size() != blocks.size()) return false;
      for (size_t b = 0; b < blocks.size(); ++b) {
        for (const int64_t replica : replicas[v][b]) {
          if (replica >= std::ssize(map_.pservers)) return false;
          if (std::exchange(last_block[replica], &blocks[b]) == &blocks[b]) return false;
          blocks[b].replicas.push_back(static_cast<int>(replica));
        }
        map_.replicas = std::max(map_.replicas, 1 + static_cast<int>(replicas[v][b].size()));
      }
    }
    return true;
  }

  // Whether each pair is (index, size), and something shows that it is not (offset, size).
  bool HasFluidIndexes() const {
    bool shown = python2_;
    for (const Variable& variable : map_.variables) {
      for (int64_t b = 0; b < std::ssize(variable.blocks); ++b) {
        if (variable.blocks[b].offset_elements != b) return false;
        if (b > 0 && variable.blocks[b - 1].size_elements != 1) shown = true;
      }
    }
    return shown;
  }

  absl::string_view rest_;
  BlockMap map_;
  int64_t total_elements_ = 0;
  bool python2_ = false;
};

// A quoted name that ends like our first words is followed by a space or a mark, not by a digit.
size_t FindWholeStart(absl::string_view line, size_t from) {
  for (; (from = Find(line, kLogFingerprint, from)) != kNowhere; ++from) {
    const absl::string_view rest = line.substr(from + kLogFingerprint.size());
    if (rest.empty() || (rest[0] == '\'' && (rest.size() == 1 || absl::ascii_isalnum(rest[1])))) {
      break;
    }
  }
  return from;
}

// A name must follow, or a traceback through `print("block map: {}".format(...))` would count.
size_t FindBareStart(absl::string_view line, size_t from) {
  for (; (from = Find(line, kBareStart, from)) != kNowhere; ++from) {
    const absl::string_view rest = line.substr(from + kBareStart.size());
    if (rest.empty() || rest[0] == '\'' || absl::StartsWith(rest, "u'")) break;
  }
  return from;
}

// The role of a line that ends within our first words, or "".
std::string RoleIfCutAtOnce(absl::string_view line) {
  const size_t window = std::min(line.size(), kLogFingerprint.size() + 2);
  const size_t colon = line.substr(line.size() - window).rfind(':');
  if (colon == kNowhere) return "";
  const size_t start = line.size() - window + colon + 2;
  if (start >= line.size() || !absl::StartsWith(kLogFingerprint, line.substr(start))) return "";
  return RoleAtEnd(line.substr(0, start));
}

bool FindInPlainLine(absl::string_view line, absl::FunctionRef<void(Sighting)> found) {
  size_t whole = FindWholeStart(line, 0);
  size_t bare = FindBareStart(line, 0);
  if (whole == kNowhere && bare == kNowhere) {
    std::string role = RoleIfCutAtOnce(line);
    if (role.empty()) return false;
    found({.role = std::move(role), .cut = "before the fingerprint"});
  }
  while (whole != kNowhere || bare != kNowhere) {
    const size_t start = std::min(whole, bare);
    LineParser parser(line.substr(start));
    Sighting sighting = start == whole ? parser.WholeLine() : parser.BareLine();
    sighting.role = RoleAtEnd(line.substr(0, start));
    // A cut string swallows the start of whatever follows, so only a whole map is skipped.
    const bool parsed = sighting.map.has_value();
    found(std::move(sighting));
    const size_t resume = parsed ? line.size() - parser.left() : start + 1;
    if (whole < resume) whole = FindWholeStart(line, resume);
    if (!parsed && bare < whole) bare = FindBareStart(line, whole);
    if (bare < resume) bare = FindBareStart(line, resume);
  }
  return true;
}

}  // namespace

bool MayHoldBlockMap(absl::string_view text) {
  const std::string plain = Undecorated(text);
  return Find(plain, kLogFingerprint) != kNowhere || Find(plain, kBareStart) != kNowhere;
}

bool FindBlockMaps(absl::string_view line, absl::FunctionRef<void(Sighting)> found) {
  while (absl::ConsumeSuffix(&line, "\r")) continue;
  const bool plain = line.find('\x1B') == kNowhere && line.find(kNoBreakSpace) == kNowhere;
  return plain ? FindInPlainLine(line, found) : FindInPlainLine(Undecorated(line), found);
}

bool EndsLikeBlockMap(absl::string_view line) {
  const std::string plain = Undecorated(line);
  line = absl::StripTrailingAsciiWhitespace(plain);
  if (!absl::ConsumeSuffix(&line, ")]}")) return false;
  const absl::string_view before_size = line.substr(0, line.find_last_not_of(kDigits) + 1);
  return before_size.size() < line.size() && absl::EndsWith(before_size, ", ");
}

}  // namespace blockmap
