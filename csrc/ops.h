// The ops that a model is a list of. They read and write numbered buffers, a row for each token.
#pragma once

#include <variant>
#include <vector>

#include "kernels.h"

namespace kvgrove {

constexpr int kNoBuffer = -1;  // As an output: the step's logits.

struct Weights {
  Matrix matrix;
  int columns;
};

struct EmbedOp {
  Weights table;
  int output;
  bool by_position;  // Adds the position's entry, where the token's replaces the row.
};

struct NormOp {
  int input, output;
  std::vector<float> scale, bias;
  float epsilon;
  bool centered;
};

struct ProductOp {
  Weights weights;
  int input, output;
  std::vector<float> bias;
  Activation activation;
  bool gated, accumulate;
};

struct AnglesOp {
  int output;
  std::vector<float> frequencies;
};

struct AttendOp {
  int input, output;  // The input is queries, keys and values, side by side.
  int angles;         // Or kNoBuffer.
  int layer;
  int heads;
  int window;
  float scale;
  // After the last layer's keys and values are stored, only rows that want logits matter. If this
  // names a buffer, it and all later ops keep just those.
  int narrow;
};

using Op = std::variant<EmbedOp, NormOp, ProductOp, AnglesOp, AttendOp>;

}  // namespace kvgrove
