// The ops that a model is a list of. They read and write numbered buffers, a row for each token.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "kernels.h"

namespace kvgrove {

constexpr int kMaxWidth = 1 << 20, kMaxHeads = 1024, kMaxExperts = 1024;
constexpr int kNoBuffer = -1;  // As an output: the step's logits.

struct Weights {
  Matrix matrix;
  int out_features;
};

constexpr bool is_quantized(WeightType type) { return type >= WeightType::kQ8_0; }

// Checks the shape. `data` must have room for matrix.panels * matrix.panel_bytes.
Weights describe_weights(const void* data, WeightType type, int in_features, int out_features);

// Makes the codes and scales of int16 weights from the bf16 that lie in the codes' place.
void convert_to_int16(const Kernels& kernels, void* data, const Matrix& matrix);

// `size` columns of a buffer, from `first` on.
struct Slice {
  int buffer, first, size;
};

struct EmbedOp {
  Weights table;
  int output;
  bool by_position;  // Takes the position's entry, not the token's.
  float scale = 1;
  bool accumulate = false;
};

// In place, the columns that it does not norm stay. Another output holds just the results.
struct NormOp {
  int input, output;
  std::vector<float> scale, bias;
  float epsilon;
  bool centered;
  // It norms `groups` runs of the scale's length, from the column `first` on.
  int first = 0, groups = 1;
  bool accumulate = false;
  int size = 0;  // Of the scale before it was padded. The program sets it.
};

struct LinearOp {
  Weights weights;
  int input, output;
  std::vector<float> bias;
  Activation activation;
  bool gated, accumulate;
  float scale = 1;
  int addend = kNoBuffer;  // Added before the activation, in the order of the packed columns.
  int first = 0;           // The column of the output and the addend where this matrix starts.
  float softcap = 0;
};

// output = input * activation(gate). A gate of one column serves them all.
struct GateOp {
  Slice input, gate;
  int output;
  Activation activation;
  bool accumulate;
};

// output = factor * input, from the output's column `first` on. It may work in place.
struct ScaleOp {
  Slice input;
  int output, first;
  float factor;
  bool accumulate = false;
};

// Adds a vector to every row of a buffer.
struct ShiftOp {
  int buffer;
  std::vector<float> vector;
};

// output[i] = input[order[i]]
struct PermuteOp {
  int input, output;
  std::vector<int32_t> order;
};

struct RotaryOp {
  int output;
  std::vector<float> frequencies;
  float scale = 1;
};

struct AttendOp {
  Slice queries;
  std::optional<Slice> keys, values;  // Without them, it reads what an earlier op stored.
  int output;
  int rotary;  // Or kNoBuffer.
  int layer;   // Which of the program's shapes of keys and values.
  int window;
  float scale;
  std::vector<float> sinks = {};
  // Multiplies a query by 1 + growth * ln(1 + position / period), the quotient rounded down.
  float growth = 0;
  int period = 1;
  std::vector<float> key_centers = {};  // See `Attention`.
};

// Its state is the last taps - 1 rows of the input.
struct ConvOp {
  Slice input;
  int output;
  std::vector<float> weights, bias;  // [tap][column] and [column].
  Activation activation;
  int64_t state_offset;  // In a snapshot.
};

// The gated delta rule. Its state is [value head][key_dim][value_dim].
struct DeltaNetOp {
  int input;  // Queries, keys and values, side by side.
  Slice beta, step;
  int output;
  int key_heads, key_dim, value_dim;
  std::vector<float> rate, step_bias;  // One for each value head.
  bool tiled;                          // Value heads cycle through the key heads.
  int64_t state_offset;
  int value_heads() const { return static_cast<int>(rate.size()); }
};

// A matrix for each expert, each in whole panels, and a bias in the same order or none.
struct Stack {
  Weights weights;
  std::vector<float> bias;
  // [expert][column of the matrix]: the input that the column multiplies. Empty if in order.
  std::vector<int32_t> order = {};
};

struct ExpertsOp {
  int input, router, output;
  Stack gate, up, down;
  int top_k;
  Glu glu;
  bool renormalize;           // The softmax is of the chosen experts' logits, not of all.
  std::vector<float> scales;  // One for each expert.
  bool accumulate;
};

// A place where a step may ask for the wanted rows of a buffer. Taps are numbered in order.
struct TapOp {
  int input;
  int number = 0;  // The program sets it.
};

using Op = std::variant<EmbedOp, NormOp, LinearOp, GateOp, ScaleOp, ShiftOp, PermuteOp, RotaryOp,
                        AttendOp, ConvOp, DeltaNetOp, ExpertsOp, TapOp>;

}  // namespace kvgrove
