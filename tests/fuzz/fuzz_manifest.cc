// A libFuzzer target: a manifest is refused, or can be written again and leads no read astray.
#include "base/log.h"
#include "runtime/checkpoint/reader.h"
#include "tests/support/locations.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace blockmap::checkpoint;
  const auto manifest = ParseManifest({reinterpret_cast<const char*>(data), size});
  if (!manifest.ok()) return 0;
  CHECK_EQ(ParseManifest(ManifestJson(*manifest))->Checksum(), manifest->Checksum());
  // The manifest's own checksum is passed over, since a fuzzer would never meet it.
  if (!CheckTiling(*manifest).ok()) return 0;
  CheckSameModel(*manifest, {}).IgnoreError();
  Reader reader(blockmap::test::SourcePath("tests/fixtures/formats/checkpoint_v1"), *manifest);
  for (const auto& each : manifest->tensors) {
    std::vector<std::byte> values(std::min<int64_t>(each.second.bytes(), 4096));
    reader.Read(each.second, 0, values).IgnoreError();
  }
  for (int file = 0; file < std::ssize(manifest->files); ++file) {
    reader.ReadTensors(file).IgnoreError();
  }
  return 0;
}
