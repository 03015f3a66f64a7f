#include "runtime/client/state_packer.h"

#include <cstring>

#include "base/status.h"
#include "base/text.h"
#include "runtime/tensors/safetensors.h"

namespace blockmap::client {
namespace {

constexpr size_t kMaxNotesBytes = size_t{64} << 10;

}  // namespace

StatePacker::StatePacker(const BlockMap& map) : limits_(StateLimitsOf(map)) {
  for (const Persistable& each : map.persistables) {
    if (each.kind == PersistableClass::kFrozen) frozen_names_.insert(each.name);
  }
}

absl::StatusOr<StatePacker::Packed> StatePacker::Pack(const TrainerState& state,
                                                      bool frozen) const {
  if (!IsUtf8(state.notes) || state.notes.size() > kMaxNotesBytes) {
    return BadInput("a state's notes must be UTF-8, of at most ", BytesText(kMaxNotesBytes));
  }
  std::map<std::string, StoredTensor> tensors;
  for (const auto& [name, tensor] : state.tensors) {
    if (frozen != frozen_names_.contains(name)) continue;
    const std::optional<DataType> dtype = DataTypeNamed(tensor.dtype);
    const std::optional<int64_t> elements = ElementCount(tensor.shape);
    if (!dtype || !elements || *elements * DataTypeBytes(*dtype) != std::ssize(tensor.bytes)) {
      return BadInput(Quote(name), " has ", tensor.bytes.size(), " bytes, so it is not ",
                      QuoteIfOdd(tensor.dtype), " ", ShapeText(tensor.shape));
    }
    tensors[name] = {*dtype, tensor.shape, tensor.bytes};
  }
  ASSIGN_OR_RETURN(std::string packed, TensorFileBytes(tensors, frozen ? "" : state.notes));
  int64_t header_bytes = 0;
  std::memcpy(&header_bytes, packed.data(), sizeof header_bytes);
  if (std::ssize(packed) <= limits_.bytes && header_bytes <= limits_.header_bytes) {
    return std::make_shared<const std::string>(std::move(packed));
  }
  return BadInput("the state has ", BytesText(std::ssize(packed)), " in ",
                  Counted(std::ssize(tensors), "tensor"),
                  "; beside the plan's persistables it may have 64 MiB, in about 1,000, and four "
                  "times the parameters");
}

}  // namespace blockmap::client
