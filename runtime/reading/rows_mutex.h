// The lock between lookups and the folding of a step's rows.
#pragma once

#include <shared_mutex>

#include "absl/synchronization/mutex.h"

namespace blockmap::reading {

#ifdef __SANITIZE_THREAD__
// ThreadSanitizer cannot see the locks of an Abseil that was built without it.
using RowsMutex = std::shared_mutex;
#else
// Unlike std::shared_mutex, it lets a writer in while readers keep coming.
class RowsMutex {
 public:
  void lock() ABSL_NO_THREAD_SAFETY_ANALYSIS { mutex_.WriterLock(); }
  void unlock() ABSL_NO_THREAD_SAFETY_ANALYSIS { mutex_.WriterUnlock(); }
  void lock_shared() ABSL_NO_THREAD_SAFETY_ANALYSIS { mutex_.ReaderLock(); }
  void unlock_shared() ABSL_NO_THREAD_SAFETY_ANALYSIS { mutex_.ReaderUnlock(); }

 private:
  absl::Mutex mutex_;
};
#endif

}  // namespace blockmap::reading
