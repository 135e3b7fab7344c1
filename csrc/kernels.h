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

constexpr int kMaxHeadDim = 512;
constexpr int kMaxTaps = 16;
constexpr int kMaxBlockRows = 192;  // Most rows in one task of a linear op or of attention.
constexpr int kMaxBlockPanels = 8;
constexpr int kStreamingRows = 3;  // Up to this many, reading the weights sets the pace.
constexpr int kRowStreams = 3;     // Panels whose sums for one row fit in registers on any target.
constexpr int kStateExtra = 16;    // Floats after an attention state's values: top score, total.
constexpr int kWeighBlock = 256;

constexpr int kBlockSize = 32;  // Values that are quantised together, in weights and in inputs.
constexpr int kBlockWords = kBlockSize / 4;
constexpr int kSuperBlockSize = 256;  // Weights whose blocks' scales are quantised together.

constexpr int kRunSize = 256;  // Products of int16 that are added as whole numbers.
constexpr int kScalesBytes = kPanelWidth * sizeof(float);  // Before the codes of an int16 panel.

// The targets of a family give the same bits. They multiply float32, or pairs of int16.
enum class Family { kPortable, kInt16 };

// clang-format off
enum class WeightType {
  kF32, kF16, kBf16, kInt16, kQ8_0, kQ4_0, kQ4_1, kQ5_0, kQ5_1, kQ4_K, kQ5_K, kQ6_K,
  kQ2_K, kQ3_K, kIQ4_NL, kIQ4_XS, kMXFP4, kIQ3_XXS, kIQ3_S
};
// clang-format on
enum class Activation { kNone, kSilu, kGeluTanh, kSigmoid };

// Weights as [panel][in_features][kPanelWidth]; bf16 as [panel][in_features / 2][kPanelWidth][2].
// A panel of int16 is a float scale for each column, and then its codes, laid out like bf16.
//
// A quantised panel is its blocks in rising k: each has its scales, then its codes. Every
// field below is an array of kPanelWidth, one for each column.
//
// Codes are unsigned. Let c[j], for j in 0..7, be a 32-bit word of the codes 4j to 4j + 3, a byte
// each. A block stores as many words as a code has bits:
//   8 bits     c[0] to c[7]
//   4, 5, 6    for j in 0..3, the low nibbles of c[j], and above them those of c[j + 4]
//   5          one more, whose bytes have the fifth bit of c[j] as bit j
//   6          two more, whose bytes have the top two bits of c[j] at bit 2 * (j % 4) of word j / 4
//
//   Type              Before each   Before each     Value
//                     super-block   block
//   Q8_0, Q4_0, Q5_0                f16 d           d * (code - 2^(bits - 1))
//   Q4_1, Q5_1                      f16 d, f16 m    d * code + m
//   Q4_K, Q5_K        f16 d, f16 m  int8 a, int8 b  d * a * code - m * b
//   Q6_K              f16 d         int8 a, int8 b  d * (a, or from code 16 on b) * (code - 32)
//
// The other types keep GGUF's block as it is, each of its numbers an array of kPanelWidth.
// kernels/forms.h decodes them.
struct Matrix {
  const void* data;
  WeightType type;
  int panels;
  int in_features;  // Even; whole blocks or super-blocks if quantised.
  ptrdiff_t panel_bytes;
};

// A block of a linear op's input, for quantised weights: value = scale * code.
struct InputBlock {
  int8_t codes[kBlockSize];
  float scale;
  // For each part of the weights' block, a term from the sum of its codes. See kernels/quantized.h.
  uint32_t terms[2];
  uint32_t starts[2];  // For each part, only where kernels/winograd.h multiplies.
};

// A run of a linear op's input, for int16 weights: value = scale * code.
struct alignas(32) InputRun {
  int16_t codes[kRunSize];
  float scale;
};

struct Linear {
  Matrix matrix;
  // Rows of floats, or InputBlocks as [block][row], or InputRuns as [run][row]. The stride is that
  // of the first index.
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
  // Even. Changes speed only: a sum resumes where it stopped. For int16 weights it is kRunSize,
  // unless streaming.
  int k_block;
  bool streaming;  // A task takes all rows, and they are at most kStreamingRows.
  float softcap;   // If not 0, a result y becomes softcap * tanh(y / softcap).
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
  int token, position;
  bool writes;  // False where the page already holds this token.
};

// Some tokens of one head in one page, as they are outside it: rows of f16.
struct Slots {
  Range range;
  int head_dim;
  uint16_t *keys, *values;
  ptrdiff_t stride;
};

// One layer's attention. A page holds [layer][kv head], and kernels/pages.h has a head's layout.
struct Attention {
  const Row* rows;
  uint16_t* pool;  // This layer's part of page 0.
  ptrdiff_t page_stride, head_stride;
  // [kv head][row][group][padded_dim], so a KV head's queries are adjacent. An int16 query has the
  // same room, which holds its codes and then its scale.
  float* queries;
  ptrdiff_t queries_per_head;
  int kv_heads;
  int group;  // Query heads for each KV head.
  int head_dim;
  int padded_dim;
  int rotary_dim;
  int window;          // Positions that a row sees, itself included.
  const float* sinks;  // A score for each query head, whose value is zero. Or null.
  float* output;
  ptrdiff_t output_stride;
  // What the stored keys lack, as [segment][kv head][padded_dim]. Later segments take the last.
  const float* key_centers;
  int centered_segments;  // May be 0.
};

// One row's input to attention.
struct Heads {
  const float* queries;
  const float *keys, *values;  // Null if the pages are another layer's.
  const float* cos_sin;        // Cosines, then sines.
  float scale;                 // Of the queries.
};

// output = input * activation(gate), over `width` floats with no padding.
struct Gating {
  int width;
  Activation activation;
  bool one_gate;  // It serves every column.
  bool accumulate;
};

// How an expert joins its gate g and its u: activation(g) * u, or if `limit` is not 0,
// g * sigmoid(alpha * g) * (u + 1) with g <= limit and |u| <= limit.
struct Glu {
  Activation activation;
  float alpha, limit;
};

// A causal convolution of each of `width` columns by itself.
struct Convolution {
  const float* weights;  // [tap][width], the oldest input's first.
  const float* bias;     // Or null.
  int taps, width;
  Activation activation;
};

// What the delta rule takes for up to kPanelWidth value columns of one head, from row 0 on.
struct DeltaRule {
  int key_dim, columns;
  const float* queries_and_keys;  // [row][2][key_dim], normed.
  const float* gates;             // The decay, then beta.
  ptrdiff_t gate_stride;
  const float* values;
  ptrdiff_t value_stride;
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
  Family family;
  int streams;  // Panels that a streaming task should take.

  void (*embed)(const Matrix& table, int index, float scale, bool accumulate, float* row);
  void (*norm)(const float* input, int width, const NormWeights& weights, float* output);
  void (*quantize)(WeightType type, const float* input, int width, InputBlock* output,
                   ptrdiff_t stride);
  void (*round_to_int16)(const float* input, int width, InputRun* output, ptrdiff_t stride);
  // Turns a panel of bf16, which lies where the codes will, into one of int16.
  void (*convert_panel)(void* panel, int in_features);
  void (*multiply)(const Linear& linear, Range rows, Panels panels, float* scratch);

  void (*apply_gate)(const Gating& gating, const float* input, const float* gate, float* output);
  // Replaces `gate`.
  void (*apply_glu)(const Glu& glu, int width, float* gate, const float* up);
  // The sum of weights[i] * rows[i], in rising i.
  void (*mix)(const float* const* rows, const float* weights, int count, int width, bool accumulate,
              float* output);

  // One row of output, from a row with no padding for each tap.
  void (*convolve)(const Convolution& convolution, const float* const* inputs, float* output);
  // Takes `state`, which is [key_dim][kPanelWidth], through the rows.
  void (*scan)(const DeltaRule& rule, Range rows, float* state);

  // Rotates a row's queries and keys, and stores them with its values.
  void (*store_row)(const Attention& attention, int row, const Heads& heads);
  // Reading and writing back gives the same page.
  void (*read_slots)(const uint16_t* head, const Slots& slots);
  void (*write_slots)(uint16_t* head, const Slots& slots);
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
