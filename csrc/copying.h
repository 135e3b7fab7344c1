// Copies of pages, on all threads. The system clears a fresh page on the thread that first writes
// it, which can take longer than the copy.
#pragma once

#include <algorithm>
#include <set>

#include "program.h"

namespace kvgrove {

struct PageCopy {
  int32_t source, target;
};

// The first copy from `first` on that has to wait for an earlier one of them.
inline size_t end_of_wave(const std::vector<PageCopy>& copies, size_t first) {
  std::set<int32_t> read, written;
  for (; first < copies.size(); ++first) {
    const auto [source, target] = copies[first];
    if (written.count(source) || written.count(target) || read.count(target)) break;
    read.insert(source);
    written.insert(target);
  }
  return first;
}

// The result is that of making them in their order.
inline void copy_pages(Workers& workers, Memory<uint16_t> pool, size_t page_size,
                       const std::vector<PageCopy>& copies) {
  for (const auto [source, target] : copies) {
    require(std::min(source, target) >= 0 &&
                (std::max(source, target) + size_t{1}) * page_size <= pool.size,
            "a page is outside the pool");
  }
  const size_t parts = workers.threads();
  require(copies.size() <= INT32_MAX / parts, "there are too many copies");
  std::lock_guard lock(workers.turn());
  for (size_t first = 0, end; first < copies.size(); first = end) {
    end = end_of_wave(copies, first);
    workers.run(static_cast<int>((end - first) * parts), [&](int task, float*) {
      const PageCopy copy = copies[first + task / parts];
      const size_t part = task % parts, begin = page_size * part / parts;
      std::memmove(pool.data + copy.target * page_size + begin,
                   pool.data + copy.source * page_size + begin,
                   (page_size * (part + 1) / parts - begin) * sizeof *pool.data);
    });
  }
}

}  // namespace kvgrove
