// The settings that a search chooses among: every combination of its dimensions' values.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

namespace blockmap::tuner {

// The dimensions that go to blockmap. Any other is a parameter of the user's command.
inline constexpr const char* kPservers = "pservers";
inline constexpr const char* kMinBlockSize = "min_block_size";
inline constexpr const char* kThreads = "threads";
inline constexpr const char* kTransport = "transport";

inline bool IsParameter(const std::string& key) {
  return key != kPservers && key != kMinBlockSize && key != kThreads && key != kTransport;
}

struct Dimension {
  std::string key;
  std::vector<std::string> values;  // As listed, and as they stand on a command line.
  std::vector<int> ranks;           // Each value's place from the least. Empty without an order.
  bool memory_grows = false;        // With the rank.
  bool prunes_later = false;        // A value is tried only if those listed before it do not run.

  bool is_ordered() const { return !ranks.empty(); }
};

// An index into a Space.
using Setting = int;
// A setting by keys and values, which keeps its meaning when the space changes.
using Values = std::map<std::string, std::string>;

class Space {
 public:
  explicit Space(std::vector<Dimension> dimensions = {});

  const std::vector<Dimension>& dimensions() const { return dimensions_; }
  int dimension_count() const { return static_cast<int>(dimensions_.size()); }
  int size() const { return size_; }

  // An index into the dimension's values.
  int Choice(Setting setting, int dimension) const;
  Setting With(Setting setting, int dimension, int choice) const;

  Values ValuesOf(Setting setting) const;
  std::optional<Setting> Find(const Values& values) const;
  // "pservers=2 batch_size=64", less the dimensions that have one value while others have more.
  std::string Text(Setting setting) const;

 private:
  std::vector<Dimension> dimensions_;
  std::vector<int> strides_;
  int size_ = 1;
};

}  // namespace blockmap::tuner
