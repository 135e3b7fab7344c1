#include "linear.h"

namespace kvgrove {
namespace {

// A block of a linear op's input, about 200 KB, stays in a core's second-level cache.
constexpr int kBlockRows = 96, kBlockFeatures = 640;
constexpr int kStreamFeatures = 16;
static_assert(kBlockRows <= kMaxBlockRows);

}  // namespace

InputForm::InputForm(const Kernels& kernels, const Matrix& matrix)
    : kernels_(kernels), type_(matrix.type), in_features_(matrix.in_features) {
  if (is_quantized(matrix.type)) {
    kind_ = Kind::kBlocks;
    units_ = in_features_ / kBlockSize;
    unit_floats_ = sizeof(InputBlock) / sizeof(float);
  } else if (matrix.type == WeightType::kInt16) {
    kind_ = Kind::kRuns;
    units_ = divide_up(in_features_, kRunSize);
    unit_floats_ = sizeof(InputRun) / sizeof(float);
  } else {
    kind_ = Kind::kFloats;
    unit_floats_ = padded_stride(in_features_);
  }
}

void InputForm::write(const float* input, Place place) const {
  float* to = unit_at(place, 0);
  if (kind_ == Kind::kBlocks) {
    kernels_.quantize(type_, input, in_features_, reinterpret_cast<InputBlock*>(to), place.rows);
  } else if (kind_ == Kind::kRuns) {
    kernels_.round_to_int16(input, in_features_, reinterpret_cast<InputRun*>(to), place.rows);
  } else {
    std::copy_n(input, in_features_, to);
  }
}

void InputForm::copy(Place from, Place to) const {
  for (size_t unit = 0; unit < units_; ++unit) {
    std::memcpy(unit_at(to, unit), unit_at(from, unit), unit_floats_ * sizeof(float));
  }
}

void InputForm::feed(Linear& linear, const float* area, int rows) const {
  linear.input = area;
  linear.input_stride = is_float() ? unit_floats_ : rows;
}

LinearTasks::LinearTasks(const Kernels& kernels, const Linear& linear, int rows, int threads)
    : kernels_(kernels), linear_(linear), rows_(rows, kBlockRows, kTileMultiple) {
  linear_.streaming = rows <= kStreamingRows;
  if (linear_.streaming) {
    plan_streams(threads);
  } else {
    plan_blocks(threads);
  }
}

// A task reads its runs of memory side by side. Each run goes on in the next task, which the same
// thread is likely to take.
void LinearTasks::plan_streams(int threads) {
  const int panels = linear_.matrix.panels;
  const auto longest_share = [&](int runs) {
    return divide_up(divide_up(panels, runs), threads) * runs;
  };
  int runs = kernels_.streams;
  if (rows_.total == 1 && !is_quantized(linear_.matrix.type)) runs = std::min(runs, kRowStreams);
  while (runs > 1 && 8 * longest_share(runs) > 9 * longest_share(1)) --runs;
  columns_ = divide_up(panels, runs);
  linear_.k_block = kStreamFeatures;
}

void LinearTasks::plan_blocks(int threads) {
  const Matrix& matrix = linear_.matrix;
  // A narrow matrix has too few panels for many threads.
  while (threads > 1 && rows_.size > kTileMultiple &&
         int64_t{matrix.panels} * rows_.count() < 4 * threads) {
    rows_ = Blocks(rows_.total, rows_.size / 2, kTileMultiple);
  }
  const bool int16 = matrix.type == WeightType::kInt16;
  const int k_limit = is_quantized(matrix.type) ? matrix.in_features : kBlockFeatures * (1 + int16);
  linear_.k_block = int16 ? kRunSize : matrix.in_features;
  if (int64_t{rows_.size} * matrix.in_features > int64_t{kBlockRows} * k_limit) {
    // Each block of the input is then loaded once for several panels.
    if (!int16) linear_.k_block = Blocks(matrix.in_features, k_limit, 32).size;
    const int64_t share = int64_t{matrix.panels} * rows_.count() / threads / kTasksPerThread;
    panels_per_task_ = static_cast<int>(std::clamp<int64_t>(share, 1, kMaxBlockPanels));
  }
  columns_ = Blocks(matrix.panels, panels_per_task_, 1).count();
  require(int64_t{rows_.count()} * columns_ <= INT32_MAX, "a linear op is too large");
}

void LinearTasks::run(int task, float* scratch) const {
  const int panels = linear_.matrix.panels;
  if (linear_.streaming) {
    const Panels own{task, divide_up(panels - task, columns_), columns_};
    return kernels_.multiply(linear_, {0, rows_.total}, own, scratch);
  }
  const Range own = Blocks(panels, panels_per_task_, 1)[task % columns_];
  kernels_.multiply(linear_, rows_[task / columns_], {own.begin, own.end - own.begin, 1}, scratch);
}

void Step::run(const LinearOp& op) {
  const bool logits = op.output == kNoBuffer;
  Linear linear{op.weights.matrix,
                row_of(op.input, 0),
                stride(op.input),
                logits ? batch_.logits.data : row_of(op.output, 0) + op.first,
                logits ? program_.logits_stride_ : stride(op.output),
                op.bias.empty() ? nullptr : op.bias.data(),
                op.addend == kNoBuffer ? nullptr : row_of(op.addend, 0) + op.first,
                op.addend == kNoBuffer ? 0 : stride(op.addend),
                op.scale,
                op.activation,
                op.gated,
                op.accumulate};
  linear.softcap = op.softcap;
  const InputForm form(kernels_, linear.matrix);
  if (!form.is_float()) {
    float* area = work(0, rows_.size() * form.row_floats());
    for_rows(16, [&](int row) { form.write(row_of(op.input, row), {area, row, row_count()}); });
    form.feed(linear, area, row_count());
  }
  const LinearTasks tasks(kernels_, linear, row_count(), workers_.threads());
  workers_.run(tasks.count(), [&](int task, float* scratch) { tasks.run(task, scratch); });
}

}  // namespace kvgrove
