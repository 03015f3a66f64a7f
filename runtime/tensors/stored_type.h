// Names the type of a tensor in a file, for a message.
#pragma once

#include <string>

#include "runtime/tensors/safetensors.h"

namespace blockmap {

// Completes "it is ...".
inline std::string StoredTypeText(const StoredTensor& tensor) {
  return tensor.dtype == proto::VarType::RAW ? "of a type that blockmap does not know"
                                             : DataTypeName(tensor.dtype);
}

}  // namespace blockmap
