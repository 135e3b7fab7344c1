// From a checkpoint's rows to panels. Plain code, since memory sets its pace and not arithmetic.
#pragma once

#include "kernels.h"

namespace kvgrove {

// The bytes of one row of `matrix` in a checkpoint: floats, or GGUF's blocks. For int16 it is bf16.
size_t stored_row_bytes(const Matrix& matrix);

// Writes each of `count` stored rows to its column of the panels, which lie at `panels`.
void pack_rows(const Matrix& matrix, uint8_t* panels, const uint8_t* rows, const int32_t* columns,
               size_t count);

// Rounds `count` blocks of f32 or bf16 to GGUF's blocks of Q8_0 or Q4_1. Every step is one IEEE
// operation, so every CPU gives the same. A weight that is not finite spoils its block's scale.
void round_blocks(WeightType from, WeightType to, const uint8_t* values, size_t count,
                  uint8_t* blocks);

}  // namespace kvgrove
