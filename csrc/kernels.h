// What the kernels take, as plain data, and the table of one target's kernels.
//
// Nothing here may have code that the linker could merge: kernels/ is compiled once per
// instruction set, and a merged AVX-512 copy would crash an older CPU.
#pragma once

#include <cstddef>
#include <cstdint>

namespace kvgrove {

// Changing any of these three changes stored layouts or the order of a sum.
constexpr int kPanelWidth = 32;    // Output columns in a panel of weights.
constexpr int kPageSize = 32;      // Tokens in a page: its keys are one panel.
constexpr int kSegmentSize = 256;  // Positions under one softmax, before segments are merged.

constexpr int kMaxHeadDim = 256;
constexpr int kMaxBlockRows = 192;  // Most rows in one task of a product or of attention.
constexpr int kMaxBlockPanels = 8;
constexpr int kStateExtra = 16;  // Floats after an attention state's values: top score, total.
constexpr int kWeighBlock = 256;

constexpr int kBlockSize = 32;  // Values that are quantised together, in weights and in inputs.
constexpr int kNestSize = 256;  // Weights whose blocks' scales are quantised together.

enum class WeightType { kF32, kF16, kBf16, kQ8_0, kQ4_0, kQ4_1, kQ5_0, kQ5_1, kQ4_K, kQ5_K, kQ6_K };
enum class Activation { kNone, kSilu, kGeluTanh };

// Weights as [panel][depth][kPanelWidth]; bf16 as [panel][depth / 2][kPanelWidth][2].
//
// A quantised panel is its blocks in order of depth: each has its scales, then its codes. Every
// field below is an array of kPanelWidth, one for each column.
//
// Codes are unsigned. Let c[j], for j in 0..7, be a 32-bit word of the codes 4j to 4j + 3, a byte
// each. A block stores as many words as a code has bits:
//   8 bits     c[0] to c[7]
//   4, 5, 6    for j in 0..3, the low nibbles of c[j], and above them those of c[j + 4]
//   5          one more, whose bytes have the fifth bit of c[j] as bit j
//   6          two more, whose bytes have the top two bits of c[j] at bit 2 * (j % 4) of word j / 4
//
//   Type              Before each nest  Before each block  Value
//   Q8_0, Q4_0, Q5_0                    f16 d              d * (code - 2^(bits - 1))
//   Q4_1, Q5_1                          f16 d, f16 m       d * code + m
//   Q4_K, Q5_K        f16 d, f16 m      int8 a, int8 b     d * a * code - m * b
//   Q6_K              f16 d             int8 a, int8 b     d * (a, or from code 16 on b) * (code -
//   32)
struct Matrix {
  const void* data;
  WeightType type;
  int panels;
  int depth;  // Even; whole blocks or nests if quantised.
  ptrdiff_t panel_bytes;
};

// A block of a product's input, for quantised weights: value = scale * code.
struct InputBlock {
  int8_t codes[kBlockSize];
  float scale;
  float sum;           // Of the values.
  float half_sums[2];  // Of the first and the last 16.
};

struct Product {
  Matrix matrix;
  // Rows of floats; or of bf16, where the target multiplies bf16 pairs; or for quantised weights
  // InputBlocks as [block][row]. The stride is that of the first index.
  const void* input;
  ptrdiff_t input_stride;
  float* output;
  ptrdiff_t output_stride;
  const float* bias;    // Or null.
  const float* addend;  // Rows to add before the activation, or null.
  ptrdiff_t addend_stride;
  float scale;  // Applies after the activation.
  Activation activation;
  bool gated;  // A panel is 16 gate columns, then 16 that they multiply.
  bool accumulate;
  int depth_block;  // Even. Changes speed only: a sum resumes where it stopped.
  bool streaming;   // There are so few rows that reading the weights sets the pace.
};

struct Range {
  int begin;
  int end;
};

// Every step-th panel from `first` on, `count` of them. A kernel takes them side by side.
struct Panels {
  int first, count, step;
};

struct NormWeights {
  const float* scale;
  const float* bias;  // Or null.
  float epsilon;
  bool centered;
};

// One token of a step.
struct Row {
  const int32_t* pages;
  int position;
  bool writes;  // False where the page already holds this token.
};

// One layer's attention. A page holds [layer][kv head][keys, values], each kPageSize by
// padded_dim: keys as one panel of positions, values as panels of dimensions.
struct Attention {
  const Row* rows;
  uint16_t* pool;  // This layer's part of page 0.
  ptrdiff_t page_stride;
  void* queries;  // [kv head][row][group][padded_dim], so a KV head's queries are adjacent.
  ptrdiff_t queries_per_head;
  int kv_heads;
  int group;  // Query heads for each KV head.
  int head_dim;
  int padded_dim;
  int rotary_dim;
  int window;  // Positions that a row sees, itself included.
  float scale;
  float* output;
  ptrdiff_t output_stride;
};

struct Summary {
  int32_t best;  // The lowest id with the top logit.
  float top;
  double total;  // Of exp(logit - top).
};

// Float rows are padded with zeros to a multiple of kPanelWidth.
struct Kernels {
  const char* name;
  bool bf16_dots;  // The second family: bf16 inputs, keys and values.

  void (*embed)(const Matrix& table, int index, float scale, bool accumulate, float* row);
  void (*norm)(const float* input, int width, const NormWeights& weights, float* output);
  void (*round_to_bf16)(const float* input, int width, uint16_t* output);
  void (*quantize)(const float* input, int width, InputBlock* output, ptrdiff_t stride);
  void (*multiply)(const Product& product, Range rows, Panels panels, float* scratch);

  // Rotates a row's queries and keys by `angles` (cosines, then sines), and stores them.
  void (*store_row)(const Attention& attention, int row, const float* qkv, const float* angles);
  // Writes the outputs of one KV head's `queries`.
  void (*attend)(const Attention& attention, int kv_head, Range queries, float* scratch);
  // The same in two halves, so that threads can share one sequence. `states` is
  // [segment][query][padded_dim + kStateExtra].
  void (*attend_segment)(const Attention& attention, int kv_head, Range queries, int segment,
                         float* states);
  void (*merge_segments)(const Attention& attention, int kv_head, Range queries, float* states,
                         ptrdiff_t segment_stride);

  // These two take rows with no padding.
  Summary (*summarize)(const float* logits, int count);
  // Writes exp((logit - top) * sharpness), and the total of each kWeighBlock of them.
  void (*weigh)(const float* logits, int count, float top, float sharpness, float* weights,
                float* totals);
};

}  // namespace kvgrove
