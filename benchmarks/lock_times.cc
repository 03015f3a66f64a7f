// Preloaded into a job, this times how long each mutex is held. When a process exits, it adds a
// line of JSON about its busiest mutex to the file that BLOCKMAP_LOCK_TIMES names.
//
// The clock is the holder's CPU time. With more threads than cores, the time on the wall would
// mostly count how long a holder waited for a core.
#include <dlfcn.h>
#include <pthread.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <cstdint>
#include <cstdlib>
#include <ctime>
#include <fstream>
#include <string>

namespace {

// Only the mutex's holder changes the other fields.
struct Record {
  std::atomic<pthread_mutex_t*> mutex;
  int64_t since;
  int64_t holds;
  int64_t total;
  int64_t longest;
};

std::array<Record, 1 << 16> records;

int64_t Nanoseconds(clockid_t clock) {
  timespec now{};
  clock_gettime(clock, &now);
  return now.tv_sec * 1'000'000'000 + now.tv_nsec;
}

Record& RecordOf(pthread_mutex_t* mutex) {
  for (size_t probe = 0; probe < records.size(); ++probe) {
    Record& record = records[(reinterpret_cast<uintptr_t>(mutex) / 8 + probe) % records.size()];
    pthread_mutex_t* seen = nullptr;
    if (record.mutex.compare_exchange_strong(seen, mutex) || seen == mutex) return record;
  }
  std::abort();
}

int NoteTaken(pthread_mutex_t* mutex, int result) {
  if (result == 0 || result == ETIMEDOUT) {
    RecordOf(mutex).since = Nanoseconds(CLOCK_THREAD_CPUTIME_ID);
  }
  return result;
}

void NoteReleased(pthread_mutex_t* mutex) {
  Record& record = RecordOf(mutex);
  const int64_t held = Nanoseconds(CLOCK_THREAD_CPUTIME_ID) - record.since;
  ++record.holds;
  record.total += held;
  record.longest = std::max(record.longest, held);
}

template <auto kFunction>
decltype(kFunction) Original(const char* name) {
  static const auto kOriginal = reinterpret_cast<decltype(kFunction)>(dlsym(RTLD_NEXT, name));
  return kOriginal;
}

[[gnu::destructor]] void Report() {
  const char* const path = std::getenv("BLOCKMAP_LOCK_TIMES");
  if (path == nullptr) return;
  std::ifstream arguments("/proc/self/cmdline");
  std::string command;
  std::getline(std::getline(arguments, command, '\0'), command, '\0');
  const Record& busiest = *std::ranges::max_element(records, {}, &Record::total);
  std::ofstream(path, std::ios::app)
      << "{\"is_pserver\": " << (command == "pserver" ? 1 : 0)
      << ", \"cpu_ns\": " << Nanoseconds(CLOCK_PROCESS_CPUTIME_ID)
      << ", \"holds\": " << busiest.holds << ", \"held_ns\": " << busiest.total
      << ", \"longest_ns\": " << std::ranges::max_element(records, {}, &Record::longest)->longest
      << "}\n";
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
int pthread_mutex_lock(pthread_mutex_t* mutex) noexcept {
  return NoteTaken(mutex, Original<pthread_mutex_lock>(__func__)(mutex));
}

int pthread_mutex_trylock(pthread_mutex_t* mutex) noexcept {
  return NoteTaken(mutex, Original<pthread_mutex_trylock>(__func__)(mutex));
}

int pthread_mutex_unlock(pthread_mutex_t* mutex) noexcept {
  NoteReleased(mutex);
  return Original<pthread_mutex_unlock>(__func__)(mutex);
}

int pthread_cond_wait(pthread_cond_t* condition, pthread_mutex_t* mutex) {
  NoteReleased(mutex);
  return NoteTaken(mutex, Original<pthread_cond_wait>(__func__)(condition, mutex));
}

int pthread_cond_clockwait(pthread_cond_t* condition, pthread_mutex_t* mutex, clockid_t clock,
                           const timespec* deadline) {
  NoteReleased(mutex);
  return NoteTaken(mutex,
                   Original<pthread_cond_clockwait>(__func__)(condition, mutex, clock, deadline));
}
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
