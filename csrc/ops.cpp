// Checks each op as it joins a program, so that no kernel can read or write out of bounds.
#include <algorithm>
#include <cmath>

#include "program.h"

namespace kvgrove {
namespace {

constexpr int kScratchFloats = kMaxBlockRows * kMaxBlockPanels * kPanelWidth;  // A thread has them.

void pad_to_panels(std::vector<float>& values) {
  values.resize(divide_up<size_t>(values.size(), kPanelWidth) * kPanelWidth);
}

bool has_in_features(const Weights& weights, int width) {
  return weights.matrix.in_features == width + width % 2;
}

}  // namespace

Weights describe_weights(const void* data, WeightType type, int in_features, int out_features) {
  // For each type, in order: a run of values in one column, and its bytes.
  constexpr struct {
    int values, bytes;
  } kRuns[] = {{2, 8},   {2, 4},     {2, 4},     {2, 4},     {32, 34},   {32, 18},  {32, 20},
               {32, 22}, {32, 24},   {256, 148}, {256, 180}, {256, 210}, {256, 84}, {256, 110},
               {32, 18}, {256, 136}, {32, 17},   {256, 98},  {256, 110}};
  const auto run = kRuns[static_cast<int>(type)];
  require(in_features > 0 && in_features % run.values == 0 && in_features <= kMaxWidth &&
              out_features > 0 && out_features <= 1 << 26,
          "a matrix's shape is out of range");
  const int scale_bytes = type == WeightType::kInt16 ? kScalesBytes : 0;
  const ptrdiff_t panel_bytes =
      ptrdiff_t{in_features / run.values} * run.bytes * kPanelWidth + scale_bytes;
  return {{data, type, divide_up(out_features, kPanelWidth), in_features, panel_bytes},
          out_features};
}

void convert_to_int16(const Kernels& kernels, void* data, const Matrix& matrix) {
  const IeeeMode mode;
  for (int panel = 0; panel < matrix.panels; ++panel) {
    kernels.convert_panel(static_cast<char*>(data) + panel * matrix.panel_bytes,
                          matrix.in_features);
  }
}

int Program::width(int buffer) const {
  require(buffer >= 0 && buffer < static_cast<int>(widths_.size()), "no such buffer");
  return widths_[buffer];
}

void Program::check(const Weights& weights) const {
  const bool int16 = kernels_.family == Family::kInt16;
  require(weights.matrix.type != (int16 ? WeightType::kBf16 : WeightType::kInt16),
          "a matrix is of another family than the kernels");
}

void Program::check(const Slice& slice) const {
  require(slice.first >= 0 && slice.size > 0 && slice.first <= width(slice.buffer) - slice.size,
          "a slice is outside its buffer");
}

void Program::check(EmbedOp& op) {
  check(op.table);
  require(has_in_features(op.table, width(op.output)), "an embedding does not fit its buffer");
  int& limit = op.by_position ? position_limit_ : token_limit_;
  limit = std::min(limit, op.table.out_features);
}

void Program::check(NormOp& op) {
  const int64_t size = op.scale.size(), end = op.first + size * op.groups;
  require(size > 0 && size <= kScratchFloats && op.first >= 0 && op.groups > 0 &&
              end <= width(op.input) && (op.bias.empty() || op.bias.size() == op.scale.size()),
          "a norm does not fit its buffers");
  require(op.input == op.output || end - op.first == width(op.output),
          "a norm does not fit its output");
  op.size = static_cast<int>(size);
  pad_to_panels(op.scale);
  pad_to_panels(op.bias);
}

void Program::check(LinearOp& op) {
  check(op.weights);
  require(has_in_features(op.weights, width(op.input)), "a matrix does not fit its input");
  require(op.activation != Activation::kSigmoid, "a sigmoid would fill the padding");
  require(op.input != op.output, "a linear op cannot write its own input");
  require(op.bias.empty() || op.bias.size() == static_cast<size_t>(op.weights.out_features),
          "a bias does not fit its matrix");
  pad_to_panels(op.bias);
  const int panels = op.weights.matrix.panels;
  require(op.first >= 0 && op.first % kPanelWidth == 0 && (op.first == 0 || !op.gated),
          "a matrix does not start at a panel");
  const int end = op.first / kPanelWidth + panels;
  require(op.addend == kNoBuffer ||
              (op.addend != op.output && end <= divide_up(width(op.addend), kPanelWidth)),
          "an addend does not fit its matrix");
  if (op.output == kNoBuffer) {
    require(!op.gated && !op.accumulate && op.first == 0, "logits are a plain linear op");
    logits_stride_ = panels * kPanelWidth;
  } else {
    require(end <= divide_up(width(op.output), op.gated ? kPanelWidth / 2 : kPanelWidth),
            "a matrix does not fit its output");
  }
}

void Program::check(RotaryOp& op) {
  require(static_cast<size_t>(width(op.output)) == 2 * op.frequencies.size(),
          "frequencies do not fit their buffer");
  for (float frequency : op.frequencies) {
    require(std::abs(frequency) <= 1e6f, "a frequency is out of range");
  }
}

void Program::check(GateOp& op) {
  check(op.input);
  check(op.gate);
  require(width(op.output) == op.input.size && (op.gate.size == op.input.size || op.gate.size == 1),
          "a gate does not fit its buffers");
}

void Program::check(ScaleOp& op) {
  check(op.input);
  check(Slice{op.output, op.first, op.input.size});
  require(op.input.buffer != op.output || op.input.first == op.first, "a copy overlaps its input");
}

void Program::check(ShiftOp& op) {
  require(op.vector.size() == static_cast<size_t>(width(op.buffer)),
          "a vector does not fit its buffer");
}

void Program::check(PermuteOp& op) {
  require(op.input != op.output && op.order.size() == static_cast<size_t>(width(op.output)),
          "a permutation does not fit its output");
  for (int32_t column : op.order) check(Slice{op.input, column, 1});
}

void Program::check(AttendOp& op) {
  require(op.layer >= 0 && static_cast<size_t>(op.layer) < kv_.size(), "no such layer");
  const KvShape& kv = kv_[op.layer];
  check(op.queries);
  const int kv_width = kv.heads * kv.head_dim, heads = op.queries.size / kv.head_dim;
  require(op.queries.size % kv_width == 0 && heads <= kMaxHeads,
          "query heads are not a multiple of KV heads");
  require(op.keys.has_value() == op.values.has_value(), "keys and values come together");
  for (const std::optional<Slice>& side : {op.keys, op.values}) {
    if (side) check(*side);
    require(!side || side->size == kv_width, "keys or values do not fit their layer");
  }
  require(width(op.output) == op.queries.size, "attention does not fit its output");
  require(op.rotary == kNoBuffer || (width(op.rotary) <= kv.head_dim && width(op.rotary) % 2 == 0),
          "the rotary size does not fit a head");
  require(op.window > 0 && op.period > 0, "a window or a period is empty");
  require(op.sinks.empty() || op.sinks.size() == static_cast<size_t>(heads),
          "sinks do not fit the heads");
  require(op.key_centers.empty() || kv.scaled, "only the int16 family centers keys");
  require(op.key_centers.size() % (kv.heads * kv.padded_dim()) == 0, "centers do not fit the keys");
  if (op.keys) ops_with_state_ = ops_.size() + 1;
}

void Program::check_state(int64_t offset, int64_t size) {
  require(snapshot_size_ > 0 && offset >= 0 && offset <= snapshot_size_ - size,
          "an op's state does not fit a snapshot");
  ops_with_state_ = ops_.size() + 1;
}

void Program::check(ConvOp& op) {
  check(op.input);
  const size_t columns = op.input.size, taps = op.weights.size() / columns;
  require(width(op.output) == op.input.size && op.output != op.input.buffer,
          "a convolution does not fit its buffers");
  require(op.weights.size() == taps * columns && taps > 0 && taps <= kMaxTaps &&
              (op.bias.empty() || op.bias.size() == columns),
          "a convolution's weights do not fit its columns");
  check_state(op.state_offset, (taps - 1) * columns);
}

void Program::check(DeltaNetOp& op) {
  const auto within = [](int64_t size, int most) { return size > 0 && size <= most; };
  require(within(op.key_heads, kMaxHeads) && within(op.rate.size(), kMaxHeads) &&
              within(op.key_dim, kMaxHeadDim) && within(op.value_dim, kMaxHeadDim) &&
              op.value_heads() % op.key_heads == 0 && op.step_bias.size() == op.rate.size(),
          "the delta rule's heads are out of range");
  check(op.beta);
  check(op.step);
  const int values = op.value_heads() * op.value_dim;
  require(width(op.input) == 2 * op.key_heads * op.key_dim + values && width(op.output) == values &&
              op.beta.size == op.value_heads() && op.step.size == op.value_heads(),
          "the delta rule does not fit its buffers");
  check_state(op.state_offset, int64_t{values} * op.key_dim);
}

void Program::check(ExpertsOp& op) {
  const int experts = width(op.router);
  require(experts <= kMaxExperts && op.top_k > 0 && op.top_k <= experts &&
              op.scales.size() == static_cast<size_t>(experts),
          "the number of experts is out of range");
  const auto check_stack = [&](const Stack& stack, int out_features) {
    check(stack.weights);
    const int panels = stack.weights.matrix.panels;
    require(panels == experts * divide_up(out_features, kPanelWidth) &&
                (stack.bias.empty() || stack.bias.size() == size_t{kPanelWidth} * panels),
            "an expert does not fit its output");
    const int inputs = stack.weights.matrix.in_features;
    const auto is_input = [&](int32_t column) { return column >= 0 && column < inputs; };
    require(stack.order.empty() ||
                (inputs <= kScratchFloats && stack.order.size() == size_t{1} * experts * inputs &&
                 std::all_of(stack.order.begin(), stack.order.end(), is_input)),
            "an order of inputs does not fit its experts");
  };
  for (const Stack* stack : {&op.gate, &op.up}) {
    check_stack(*stack, op.down.weights.matrix.in_features);
    require(has_in_features(stack->weights, width(op.input)), "an expert does not fit its input");
  }
  check_stack(op.down, width(op.output));
  require(op.glu.activation != Activation::kSigmoid, "a sigmoid would fill the padding");
}

void Program::check(TapOp& op) {
  require(tap_count_ == 0 || width(op.input) == tap_width_, "hidden states differ in width");
  tap_width_ = width(op.input);
  op.number = tap_count_++;
}

}  // namespace kvgrove
