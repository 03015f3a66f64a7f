#pragma once

#include <atomic>
#include <cstdint>

namespace blockmap::update {

// What a hashed block has done since its pserver started. Any thread may read them.
struct TableCounters {
  // All that take memory now, also those that wait for admission or for a sweep.
  std::atomic<int64_t> keys = 0;
  std::atomic<int64_t> admissions = 0;
  std::atomic<int64_t> evictions = 0;
  std::atomic<int64_t> lookups = 0;  // Of distinct keys in each request.
  std::atomic<int64_t> hits = 0;     // Those of them that had a row.
};

}  // namespace blockmap::update
