// The block map: which pserver owns which part of which variable. docs/block-map.md describes its
// files and its log line.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace blockmap {

enum class Mode { kSync, kAsync };
enum class Policy { kBalanced, kRoundRobin };
enum class Target { kNative, kFluid18 };
// How trainers' gradients combine: the mean by sample count, or the sum.
enum class LossReduction { kMean, kSum };

// Whole rows of a variable, as a range of its flattened elements.
struct Block {
  int64_t id = 0;  // The block's position in the map, counted over all variables.
  std::string name;
  int64_t offset_elements = 0;
  int64_t size_elements = 0;
  int pserver = 0;
  int64_t traffic_bytes = 0;  // To and from all trainers in a step, if a profile was given.
  std::vector<int> replicas;  // Its other owners, in the order in which they succeed `pserver`.

  bool operator==(const Block&) const = default;
};

// The rules of a table whose ids are any 64-bit keys. The rows of its shape are virtual shards, and
// each rule acts on a shard by itself, so that no layout changes a result.
struct Hashing {
  static constexpr int64_t kShards = 4096;
  static int64_t ShardOf(int64_t key);

  int64_t admit_after = 1;       // The steps that must bring a key before it gets a row.
  double admit_probability = 1;  // That such a step gives it one.
  int64_t evict_after = 0;       // The steps without a key after which it is gone. 0: never.
  int64_t max_bytes = 0;         // Of the whole table. 0: no cap.
  bool evicts_when_full = false;
  int64_t key_bytes = 0;  // What a key counts for: its row, its state and its place in an index.

  bool operator==(const Hashing&) const = default;
};

// A variable that pservers serve.
struct Variable {
  std::string name;
  std::vector<int64_t> shape;
  std::string dtype;                // "float32"
  std::string gradient;             // Empty for a frozen table, which is served and not updated.
  bool push_rows = false;           // Only the touched rows of the gradient travel.
  bool pull_rows = false;           // Trainers fetch the rows they look up and never hold it all.
  std::string whole_reason;         // Why it is one block although there are several pservers.
  std::string pulled_whole_reason;  // Why trainers hold all of a table with a sparse gradient.
  std::vector<Block> blocks;        // In order of offset; they tile the variable.
  std::optional<Hashing> hashing;
  std::optional<double> own_rate;     // A table's, in place of the program's learning rate.
  std::string trainer_update_reason;  // Why the trainers run its optimizer, and pservers do not.
  // "bfloat16" or "float16" if its rows and their gradients are rounded to that on their way.
  std::string transit_dtype;

  bool frozen() const { return gradient.empty(); }
  int64_t elements() const;
  int64_t row_elements() const;  // 1 for a vector or a 0-d variable.
  int64_t element_bytes() const;

  bool operator==(const Variable&) const = default;
};

enum class PersistableClass {
  kParameter,   // Cut into blocks and updated by pservers.
  kState,       // Cut with its parameter: moments, averages, master copies.
  kReplicated,  // Whole on each pserver that needs it: rates, counters, beta powers.
  kFrozen,      // Never written after startup.
  kTrainer,     // Written by each trainer for itself: batch statistics, metrics.
};

// A variable that outlives a step.
struct Persistable {
  std::string name;
  PersistableClass kind = PersistableClass::kFrozen;
  std::vector<int64_t> shape;
  std::string dtype;      // Empty for what is not a tensor, such as a reader.
  std::string parameter;  // For kState: the variable whose blocks it follows.
  int pserver = -1;       // For kReplicated: the first pserver that holds it.
  int initializers = 0;   // On a pserver: the startup ops that write each block or copy.
  int updates = 0;        // On a pserver: the ops that write each block or copy in a step.
  // For kReplicated, in a map with more than one replica: all other pservers that hold it.
  std::vector<int> replicas;

  bool operator==(const Persistable&) const = default;
};

struct ProgramFile {
  std::string name;      // "pserver_0.pb"
  std::string checksum;  // XXH3 of its bytes, 64 bits in hexadecimal.

  bool operator==(const ProgramFile&) const = default;
};

struct BlockMap {
  std::string fingerprint;        // Of the model, blocks, owners and mode; never of addresses.
  std::string model_fingerprint;  // Of the programs, without layout or call stacks.
  Target target = Target::kNative;
  Mode mode = Mode::kSync;
  Policy policy = Policy::kBalanced;
  int trainers = 1;
  std::vector<std::string> pservers;  // Endpoints; a block's owner is an index into these.

  std::string loss;
  LossReduction loss_reduction = LossReduction::kMean;
  std::vector<std::string> learning_rates;  // What the optimizers read, in order of first use.

  std::vector<Variable> variables;  // The updated parameters, then any frozen tables.
  std::vector<Persistable> persistables;

  int64_t lower_bound_elements = 0;           // No layout's fullest pserver holds fewer.
  std::vector<int64_t> pserver_memory_bytes;  // Parameters, state and buffers of each pserver.
  int64_t lower_bound_traffic_bytes = 0;  // No layout's busiest pserver has less. 0: no profile.
  std::vector<std::string> warnings;
  std::vector<ProgramFile> programs;
  std::string source_checksum;  // Like a program's, of the plan's source. Empty if it keeps none.
  int replicas = 1;             // The owners of each block, while no pserver is lost.

  // The elements of `variables` of which each pserver is the first owner.
  std::vector<int64_t> PserverElements() const;

  bool operator==(const BlockMap&) const = default;
};

// Reads a block_map.json, or that of a plan folder. Numbers and owners are checked to be in range;
// whether the blocks tile their variables is for VerifyPlan to say.
absl::StatusOr<BlockMap> ReadBlockMap(const std::filesystem::path& path);

}  // namespace blockmap
