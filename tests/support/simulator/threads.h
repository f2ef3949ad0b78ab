// What the parts of the simulator share.
#pragma once
#include <functional>

#include "cuda.h"

namespace sim {

using Work = std::function<void()>;

// Runs `work` at some later moment, at the latest when every thread waits.
void later(Work work);

// Work that the running thread has started, in groups that it commits and then waits for.
void defer(Work work);

void count_bytes(u32 barrier, int bytes);

}  // namespace sim
