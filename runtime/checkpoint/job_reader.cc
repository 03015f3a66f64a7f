#include "runtime/checkpoint/job_reader.h"

#include <algorithm>

#include "base/hash.h"
#include "base/status.h"
#include "runtime/checkpoint/amendment.h"
#include "runtime/checkpoint/reader.h"

namespace blockmap::checkpoint {

absl::StatusOr<JobRecord> ReadJob(const std::filesystem::path& path, const Manifest& manifest,
                                  const JobReading& reading) {
  if (manifest.trainers.empty()) return absl::DataLossError("its manifest has no trainer");
  Reader reader(path, manifest);
  const auto read = [&](int file) -> absl::StatusOr<TensorFile> {
    return reading.with_states && file != kNoFile ? reader.ReadTensors(file) : TensorFile();
  };
  JobRecord job = {reading.is_new_data ? 0 : manifest.step};
  job.rewrites = reading.is_new_data ? 0 : manifest.rewrites;
  ASSIGN_OR_RETURN(job.frozen, read(manifest.frozen_file));
  std::span<const SavedTrainer> saved = manifest.trainers;
  // With another count, ranks mean something else, so all go on from the one furthest behind.
  if (std::ssize(saved) != reading.trainers) {
    saved = {std::ranges::min_element(saved, {}, &SavedTrainer::position), 1};
  }
  std::vector<TensorFile> amended;
  if (reading.with_states && !reading.is_new_data) {
    amended = ReadAmendment(path, manifest.trainers.size());
  }
  for (const SavedTrainer& each : saved) {
    ASSIGN_OR_RETURN(TensorFile state, read(each.file));
    if (!amended.empty()) state = amended[&each - manifest.trainers.data()];
    if (reading.is_new_data) {
      ASSIGN_OR_RETURN(std::string bytes, TensorFileBytes(state.tensors(), /*notes=*/""));
      job.trainers.push_back({.state = TensorFile::FromBytes(std::move(bytes)).value()});
    } else {
      job.trainers.push_back({each.steps, std::move(state), each.position});
    }
  }
  job.trainers.resize(reading.trainers, TrainerRecord(job.trainers.front()));
  return job;
}

uint64_t IdentityOf(const Manifest& manifest, const ModelChanges& changes) {
  SequenceHash hash;
  hash.Add(manifest.stated_checksum).Add(changes.renames.size());
  for (const std::string& rename : changes.renames) hash.Add(rename);
  for (const std::string& name : changes.left_out) hash.Add(name);
  return hash.value();
}

}  // namespace blockmap::checkpoint
