// A small made-up model that takes a target through every kernel, to compare targets.
#pragma once

#include <vector>

#include "kernels.h"

namespace kvgrove {

struct ProbeSize {
  int tokens;  // Of the prefix that three sequences share.
  int chunk;   // Most tokens in a step.
  int threads;
};

// Logits, their normalizers and a draw from each row. Only `tokens` may change them.
// A `hybrid` has the recurrent ops, experts and the remaining types too.
std::vector<float> probe(const Kernels& kernels, ProbeSize size, bool hybrid = false);

}  // namespace kvgrove
