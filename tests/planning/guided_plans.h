// Plans that are made with a profile or a previous map.
#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>

#include "absl/strings/str_cat.h"
#include "base/files.h"
#include "base/log.h"
#include "base/status.h"
#include "plan/figures.h"
#include "plan/map_json.h"
#include "plan/profile.h"
#include "tests/support/locations.h"
#include "tests/support/models.h"
#include "tests/support/plans.h"

namespace blockmap::test {

inline ParameterSpec TableOf(const std::string& name, int64_t rows, int64_t width = 16) {
  return {.name = name, .shape = {rows, width}, .is_table = true};
}

// The chance that a batch has a row.
using Popularity = std::function<double(int64_t row)>;

// 26,624 ids with exponent 1.05, starting again at every `period` rows.
inline Popularity Zipf(int64_t period = int64_t{1} << 50) {
  return [period](int64_t row) {
    return -std::expm1(-2290 * std::pow(static_cast<double>(row % period + 1), -1.05));
  };
}

// The rows of a range that a batch has, by the midpoints of up to 64 parts.
inline double Touched(const Popularity& popularity, int64_t first, int64_t rows) {
  const int64_t parts = std::min<int64_t>(rows, 64);
  double sum = 0;
  for (int64_t part = 0; part < parts; ++part) {
    sum += popularity(first + (2 * part + 1) * rows / (2 * parts));
  }
  return sum * static_cast<double>(rows) / static_cast<double>(parts);
}

class GuidedPlans {
 public:
  // Of 1,000 steps in which every table is as popular, in ranges that are narrow after each
  // multiple of `period`.
  std::filesystem::path ProfileOf(const ModelSpec& model, const Popularity& popularity,
                                  int64_t period = int64_t{1} << 50) const {
    ProfileEntry entry = {.plan = "0", .trainer_steps = 1000};
    for (const ParameterSpec& parameter : model.parameters) {
      if (!parameter.is_table) continue;
      const int64_t end = parameter.shape[0];
      entry.tables.push_back({parameter.name, end});
      for (int64_t first = 0, rows = 0; first < end; first += rows) {
        rows = std::min({1 + first % period / 32, period - first % period, end - first});
        entry.tables.back().ranges.push_back(
            {first, rows, std::llround(2000 * Touched(popularity, first, rows))});
      }
    }
    return Write("profile", WithEntry("", entry));
  }

  std::filesystem::path Write(const std::string& name, const std::string& text) const {
    CHECK(WriteFile(scratch_ / name, text).ok());
    return scratch_ / name;
  }
  std::filesystem::path Save(const BlockMap& map) const { return Write("map", BlockMapJson(map)); }

  static BlockMap Map(const ModelSpec& model, const TranspileOptions& options) {
    return VerifiedPlan(ModelPrograms(model), options).value().map;
  }
  BlockMap Replan(const ModelSpec& model, const BlockMap& previous, int pservers,
                  TranspileOptions options = {}) const {
    options.pservers = absl::StrCat(pservers);
    options.previous = Save(previous);
    return Map(model, options);
  }

 private:
  ScratchFolder scratch_;
};

// The elements that both maps have, and on pservers with different endpoints.
inline int64_t Moved(const BlockMap& before, const BlockMap& after) {
  std::map<std::string, std::vector<Block>> earlier;
  for (const Variable& variable : before.variables) earlier[variable.name] = variable.blocks;
  int64_t moved = 0;
  for (const Variable& variable : after.variables) {
    for (const Block& a : earlier[variable.name]) {
      for (const Block& b : variable.blocks) {
        if (before.pservers[a.pserver] == after.pservers[b.pserver]) continue;
        moved += std::max<int64_t>(
            0, std::min(a.offset_elements + a.size_elements, b.offset_elements + b.size_elements) -
                   std::max(a.offset_elements, b.offset_elements));
      }
    }
  }
  return moved;
}

}  // namespace blockmap::test
