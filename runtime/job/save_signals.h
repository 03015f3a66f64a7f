// SIGUSR1 asks for a checkpoint, and SIGTERM for a last one.
#pragma once

namespace blockmap {

enum class SaveRequest { kNone, kSave, kSaveAndStop };

// From here on those signals no longer end the process.
void WatchSaveSignals();
// Undoes that. Any SIGTERM so far then ends the process, since a job that was ending anyway has not
// acted on it.
void StopWatchingSaveSignals();
// What they have asked for since the last call.
SaveRequest TakeSaveRequest();

}  // namespace blockmap
