#include "launcher/process/log_pipe.h"

#include <unistd.h>

#include <array>

namespace blockmap::launcher {

void LogPipe::Drain() {
  // No more than the largest pipe holds, so that a flood cannot keep the caller here.
  constexpr int kMaxPieces = 16;
  std::array<char, 64 << 10> bytes;
  for (int piece = 0; piece < kMaxPieces && is_open_; ++piece) {
    const ssize_t count = read(reader_.get(), bytes.data(), bytes.size());
    is_open_ = count != 0;
    // What a full disk refuses is lost, and the job goes on.
    if (count <= 0 || write(log_.get(), bytes.data(), count) < 0) return;
  }
}

}  // namespace blockmap::launcher
