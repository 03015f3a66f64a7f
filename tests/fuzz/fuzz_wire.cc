// A libFuzzer target: whatever arrives on any link of a simulated job, at any moment, nothing is
// read or written out of bounds and nothing spins. An input is a byte of options, a seed, and then
// moves: let the job run, and forge a frame.
#include "base/log.h"
#include "base/status.h"
#include "tests/support/forged_frames.h"
#include "tests/support/locations.h"
#include "tests/support/marked_scripts.h"

namespace blockmap::test {
namespace {

class Input {
 public:
  explicit Input(absl::string_view bytes) : rest_(bytes) {}

  bool empty() const { return rest_.empty(); }
  int Byte() {
    if (empty()) return 0;
    const auto byte = static_cast<uint8_t>(rest_.front());
    rest_.remove_prefix(1);
    return byte;
  }

 private:
  absl::string_view rest_;
};

// The fuzzer's own bytes reach the decoder and protobuf's parser too.
std::string Forge(Input& input) {
  if (input.Byte() < 224) return RandomFrame([&] { return input.Byte(); });
  std::string bytes(input.Byte(), '\0');
  for (char& byte : bytes) byte = static_cast<char>(input.Byte());
  if (bytes.size() % 2 == 0) return bytes;
  return FrameBytes({.message_bytes = static_cast<uint32_t>(bytes.size())}, bytes);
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
  // A forged frame can leave members waiting for each other, as a slow process would.
  const connection::Duration end = simulation.now() + std::chrono::seconds(2);
  for (int events = 0; simulation.now() < end && job.Step(); ++events) CHECK_LT(events, 100'000);
}

}  // namespace
}  // namespace blockmap::test

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  blockmap::test::Check(blockmap::test::Input({reinterpret_cast<const char*>(data), size}));
  return 0;
}
