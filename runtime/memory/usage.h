// The memory figures of the training log.
#pragma once

#include <cstdint>

namespace blockmap {

// Notes that tensors have grown by `bytes`, or shrunk. Any thread may call it.
void CountTensorBytes(int64_t bytes);

int64_t PeakTensorBytes();
int64_t PeakResidentBytes();
int64_t ResidentBytes();
// What the machine, or this process's control group, can still give.
int64_t AvailableBytes();

}  // namespace blockmap
