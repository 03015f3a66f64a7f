// Usage: checkpoint FOLDER THREADS
// Saves and loads a pserver's 2 GB of weights and Adam state in FOLDER, beside a plain write, read
// and copy of as many bytes. Prints their milliseconds as JSON.
#include <fcntl.h>
#include <unistd.h>

#include <cstring>
#include <iostream>

#include "absl/strings/str_format.h"
#include "base/log.h"
#include "base/status.h"
#include "benchmarks/timing.h"
#include "plan/random.h"
#include "runtime/bench/workload.h"
#include "runtime/coordinator/checkpoint_folder.h"
#include "runtime/server/shard_files.h"
#include "transpiler/pipeline.h"

namespace blockmap::benchmark {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kCallBytes = int64_t{8} << 20;

// So that the disk is read, and not the page cache.
void Uncache(const fs::path& file) {
  const FileDescriptor opened(open(file.c_str(), O_RDONLY | O_CLOEXEC));
  CHECK_EQ(posix_fadvise(opened.get(), 0, 0, POSIX_FADV_DONTNEED), 0);
}

// A disk may treat zeros specially.
void FillWithNoise(std::span<std::byte> bytes) {
  for (size_t at = 0; at + 8 <= bytes.size(); at += 8) {
    const uint64_t bits = RandomBits(reinterpret_cast<uintptr_t>(bytes.data()), at);
    std::memcpy(&bytes[at], &bits, 8);
  }
}

std::string TimePlainly(const fs::path& file, int64_t bytes) {
  const Mapping from = Mapping::Private(bytes).value();
  const Mapping to = Mapping::Private(bytes).value();
  FillWithNoise(from.bytes());
  const auto in_calls = [&](int flags, const auto& call) {
    const FileDescriptor opened(open(file.c_str(), flags | O_CLOEXEC, 0600));
    for (int64_t done = 0; done < bytes; done += kCallBytes) {
      const int64_t size = std::min(kCallBytes, bytes - done);
      CHECK_EQ(call(opened.get(), done, size), size);
    }
    CHECK_EQ(fsync(opened.get()), 0);
  };
  const double writing = Milliseconds([&] {
    in_calls(O_WRONLY | O_CREAT,
             [&](int out, int64_t at, int64_t size) { return write(out, from.data() + at, size); });
  });
  Uncache(file);
  const double reading = Milliseconds([&] {
    in_calls(O_RDONLY,
             [&](int in, int64_t at, int64_t size) { return read(in, to.data() + at, size); });
  });
  fs::remove(file);
  const double copying = Milliseconds([&] { std::memcpy(to.data(), from.data(), bytes); });
  return absl::StrFormat(R"("write_ms": %.0f, "read_ms": %.0f, "copy_ms": %.0f)", writing, reading,
                         copying);
}

void Run(const fs::path& folder, int threads) {
  ProgramPair programs = bench::WorkloadPrograms({.name = "big", .optimizer = "adam", .scale = 10});
  const Plan plan =
      MakePlan(programs.main, programs.startup, {.loss_reduction = LossReduction::kSum}).value();
  const std::unique_ptr<kernels::Device> device = kernels::MakeCpuDevice(1);
  const auto with_store = [&](const auto& use) {
    const auto shard =
        update::Shard::Create(plan.map, 0, plan.pservers[0].main, {.shareable = true}, *device)
            .value();
    const CheckpointOptions options = {
        .folder = folder, .resume = true, .memory_bytes = int64_t{1} << 40};
    SilentReporter reporter;
    const auto claimed =
        coordinator::CheckpointFolder::Claim(options, plan.map, FileSystem::Real(), reporter)
            .value();
    server::ShardFiles files({options, 0, threads, absl::OkStatus}, *shard, FileSystem::Real(),
                             reporter);
    use(*shard, files, *claimed);
  };
  int64_t bytes = 0;
  double pause = 0;
  double saving = 0;
  double loading = 0;
  fs::path saved;
  with_store([&](update::Shard& shard, server::ShardFiles& files,
                 coordinator::CheckpointFolder& claimed) {
    CHECK(files.Load(claimed.sources().at(0)).ok());
    claimed.BeginSave({1});
    for (const update::Holding& holding : shard.Holdings()) {
      FillWithNoise(holding.values);
      bytes += std::ssize(holding.values);
    }
    const auto start = std::chrono::steady_clock::now();
    const auto release = [&] {
      pause = std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start)
                  .count();
    };
    saving = Milliseconds([&] {
      saved = claimed.Settle({1}, files.Save({1}, false, release), {1, {{}}}).value();
    });
  });
  Uncache(saved / "pserver_0.safetensors");
  with_store(
      [&](update::Shard&, server::ShardFiles& files, coordinator::CheckpointFolder& claimed) {
        loading = Milliseconds([&] { CHECK(files.Load(claimed.sources().at(0)).ok()); });
      });
  fs::remove_all(saved);
  sync();
  std::cout << absl::StrFormat(
                   R"({"bytes": %d, "save_ms": %.0f, "load_ms": %.0f, "pause_ms": %.0f, %s})",
                   bytes, saving, loading, pause, TimePlainly(folder / "plain", bytes))
            << '\n';
}

}  // namespace
}  // namespace blockmap::benchmark

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: checkpoint FOLDER THREADS\n";
    return 2;
  }
  blockmap::benchmark::Run(argv[1], std::max(1, std::atoi(argv[2])));
}
