// A libFuzzer target: whatever arrives on any link of a simulated job, at any moment, nothing is
// read or written out of bounds and nothing spins. An input is a byte of options, a seed, and then
// moves: let the job run, and forge a record.
#include <limits>

#include "base/status.h"
#include "tests/support/locations.h"
#include "tests/support/marked_scripts.h"

namespace blockmap::test {
namespace {

class Input {
 public:
  explicit Input(absl::string_view bytes) : rest_(bytes) {}

  bool empty() const { return rest_.empty(); }
  absl::string_view Take(size_t count) {
    const absl::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    return taken;
  }
  int Byte() { return empty() ? 0 : static_cast<uint8_t>(Take(1)[0]); }
  // Most of a field's 64 bits would be wasted on numbers that are refused at once.
  int64_t Field() {
    const int byte = Byte();
    if (byte < 192) return byte < 128 ? byte % 4 : byte - 129;
    return byte == 255 ? std::numeric_limits<int64_t>::max()
                       : static_cast<int64_t>(uint64_t{1} << (byte - 191));
  }

 private:
  absl::string_view rest_;
};

std::string Forge(Input& input) {
  const int kind = input.Byte();
  if (kind >= 224) return std::string(input.Take(input.Byte()));
  protocol::Header header = {static_cast<protocol::Kind>(kind % 36),
                             static_cast<int32_t>(input.Field()),
                             input.Field(),
                             input.Field(),
                             input.Field(),
                             input.Field()};
  return absl::StrCat(absl::string_view(reinterpret_cast<const char*>(&header), sizeof header),
                      input.Take(header.payload_bytes & 255));
}

void Check(Input input) {
  static std::array plans = {MarkedPlans(MarkedModel("lamb", Clip::kByGlobalNorm), Mode::kSync),
                             MarkedPlans(MarkedModel(), Mode::kAsync)};
  const int bits = input.Byte();
  SimulationOptions options = {.seed = input.Byte(),
                               .job = {.connect_timeout = std::chrono::seconds(1),
                                       .failure_timeout = std::chrono::seconds(1)}};
  const ScratchFolder folder;
  if ((bits & 2) != 0) options.checkpoints = {.folder = folder.path(), .every = 1};
  const ScriptedStep step = {.gradients = {{"w", {{1}}}, {"t", {{1}, {1, 7}}}}};
  ScriptedJob job(plans.at(bits & 1).For(2, 2), {{{step, step}}, {{step}}}, options);
  Simulation& simulation = job.simulation();
  for (int moves = 0; moves < 8 && !input.empty(); ++moves) {
    for (int events = input.Byte(); events > 0 && job.Step(); --events) {
    }
    const int choice = input.Byte();
    if (choice >= 240) {
      simulation.DropALink(false);
    } else if (choice >= 208 &&
               simulation.processes()[0].health == Simulation::Process::Health::kRunning) {
      simulation.Intrude(0).other->incoming = Forge(input);
    } else if (!simulation.links().empty()) {
      simulation.links()[choice % simulation.links().size()].incoming += Forge(input);
    }
  }
  // A forged record can leave members waiting for each other, as a slow process would.
  const protocol::Duration end = simulation.now() + std::chrono::seconds(2);
  for (int events = 0; simulation.now() < end && job.Step(); ++events)
    BLOCKMAP_CHECK(events < 100'000);
}

}  // namespace
}  // namespace blockmap::test

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  blockmap::test::Check(blockmap::test::Input({reinterpret_cast<const char*>(data), size}));
  return 0;
}
