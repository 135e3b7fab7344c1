// The kernel targets of this build.
#pragma once

#include <vector>

#include "kernels.h"

namespace kvgrove {

// Those that this CPU can run. The first is the portable one.
std::vector<const Kernels*> supported_targets();

}  // namespace kvgrove
