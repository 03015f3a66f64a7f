// Small maps with one of everything, for the tests of what writes and reads them.
#pragma once

#include <string>
#include <vector>

#include "blockmap/block_map.h"

namespace blockmap::test {

// tests/fixtures/formats/ holds this map in each format.
inline BlockMap SampleMap() {
  using enum PersistableClass;
  return {.fingerprint = "0123456789abcdef",
          .model_fingerprint = "fedcba9876543210",
          .trainers = 2,
          .pservers = {"a:1", "b:2", "[::1]:3"},
          .loss = "cost",
          .learning_rates = {"rate"},
          .variables = {{.name = "w",
                         .shape = {6, 4},
                         .dtype = "float32",
                         .gradient = "w@GRAD",
                         .blocks = {{0, "w.block0", 0, 16, 0}, {1, "w.block1", 16, 8, 1}}},
                        {.name = "b",
                         .shape = {4},
                         .dtype = "float64",
                         .gradient = "b@GRAD",
                         .whole_reason = "it is small",
                         .blocks = {{2, "b", 0, 4, 1}}},
                        {.name = "emb",
                         .shape = {10, 2},
                         .dtype = "float32",
                         .gradient = "emb@GRAD",
                         .push_rows = true,
                         .pulled_whole_reason = "its ids depend on 'w'",
                         .blocks = {{3, "emb.block0", 0, 10, 0}, {4, "emb.block1", 10, 10, 1}}},
                        {.name = "words",
                         .shape = {4, 2},
                         .dtype = "float32",
                         .pull_rows = true,
                         .blocks = {{5, "words", 0, 8, 0}}}},
          .persistables = {{"w", kParameter, {6, 4}, "float32", "", -1, 1, 1},
                           {"w_m1", kState, {6, 4}, "float32", "w", -1, 1, 1},
                           {"w_m2", kState, {6, 4}, "float32", "w", -1, 1, 1},
                           {"rate", kReplicated, {1}, "float32", "", 0, 1, 0},
                           {"words", kFrozen, {4, 2}, "float32", "", -1, 1, 0},
                           {"hits", kTrainer, {-1, 1}, "int64"},
                           {"reader", kTrainer}},
          .lower_bound_elements = 20,
          .pserver_memory_bytes = {2048, 600, 0},
          .warnings = {"the rate is set from outside"},
          .programs = {{"trainer.pb", "00000000000000ff"}}};
}

// The same with two owners for each block.
inline BlockMap SampleMapWithReplicas() {
  BlockMap map = SampleMap();
  map.replicas = 2;
  map.source_checksum = "00000000000000ee";
  for (Variable& variable : map.variables) {
    for (Block& block : variable.blocks) block.replicas = {block.pserver + 1};
  }
  map.persistables[3].replicas = {1, 2};
  map.pserver_memory_bytes = {2048, 2648, 600};
  return map;
}

inline std::vector<std::string> HostileNames() {
  return {"../../etc",
          "two\nlines\r",
          "</script><!--<script>",
          "权重",
          "no\u00A0break",
          "it's \"so\" \\",
          std::string("nul\0abc", 7),
          "\x1B[31mred\u2028\u0085",
          "block map: {'x': [(0, 1)]}",
          "plan fingerprint=",
          "@SCRIPT@"};
}

// A variable of two blocks for each hostile name.
inline BlockMap HostileMap() {
  BlockMap map{.fingerprint = "00000000000000aa", .pservers = {"a:1", "b:2"}};
  int64_t id = 0;
  for (const std::string& name : HostileNames()) {
    map.variables.push_back(
        {.name = name,
         .shape = {2},
         .dtype = "float32",
         .gradient = name + "@GRAD",
         .whole_reason = name,
         .blocks = {{id, name + ".block0", 0, 1, 0}, {id + 1, name + ".block1", 1, 1, 1}}});
    map.persistables.push_back({name + "_m", PersistableClass::kState, {2}, "float32", name});
    map.warnings.push_back(name);
    id += 2;
  }
  return map;
}

}  // namespace blockmap::test
