// Jobs of real processes that train the fixture `every_state`, whose result changes if a checkpoint
// forgets anything.
#pragma once

#include "tests/support/line_job.h"

namespace blockmap::test {

class StateJob : public ::testing::Test {
 protected:
  // `blockmap train` of 12 shuffled steps, into the folder `run` of the scratch folder.
  std::vector<std::string> Words(const std::string& run, const FlagValues& flags = {}) const;
  // It must succeed. Returns what it logs.
  std::string Train(const std::string& run, const FlagValues& flags = {}) const;
  // It must exit with 2. Returns its last line.
  std::string Refused(const std::string& run, const FlagValues& flags = {}) const;
  // Returns once it has logged a step.
  std::unique_ptr<Process> StartEndless(const std::string& run, FlagValues flags = {}) const;

  std::string WeightBytes(const std::string& run) const;
  // Those of an unbroken run.
  std::string WeightBytesAfter(int64_t steps, FlagValues flags = {}) const;
  // Newest first.
  std::vector<int64_t> SavedSteps(const std::string& run) const;

  ScratchFolder scratch_;
  const std::filesystem::path data_ =
      SourcePath("tests/fixtures/formats/every_state_feed.safetensors");
};

}  // namespace blockmap::test
