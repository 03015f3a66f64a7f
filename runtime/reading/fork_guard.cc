#include "runtime/reading/fork_guard.h"

#include <pthread.h>

namespace blockmap::reading {
namespace {

// A fork that waits goes first, or lookups that overlap would keep it waiting for ever.
constexpr pthread_rwlock_t kUnlocked = PTHREAD_RWLOCK_WRITER_NONRECURSIVE_INITIALIZER_NP;
pthread_rwlock_t forks = kUnlocked;
thread_local int guards_of_thread = 0;

}  // namespace

ForkGuard::ForkGuard() {
  // The child's thread is not the lock's owner, and so cannot unlock it.
  [[maybe_unused]] static const int registered =
      pthread_atfork([] { pthread_rwlock_wrlock(&forks); }, [] { pthread_rwlock_unlock(&forks); },
                     [] { forks = kUnlocked; });
  if (guards_of_thread++ == 0) pthread_rwlock_rdlock(&forks);
}

ForkGuard::~ForkGuard() {
  if (--guards_of_thread == 0) pthread_rwlock_unlock(&forks);
}

}  // namespace blockmap::reading
