// A mixture of experts: route each row, gather each expert's rows, multiply, and mix.
//
// Invariant: no row is dropped, and a row meets its experts in the kernels of a linear op, whose
// bits do not depend on the other rows. Its results are added in rising order of expert.
#include <numeric>

#include "../scalar.h"
#include "linear.h"

namespace kvgrove {
namespace {

constexpr int kMaxPairs = 4096;  // Of a row and an expert at a time. It bounds the memory.

// Chooses `top_k` experts, the lower of two with equal logits first, and lists them in rising
// order.
void route(const ExpertsOp& op, const float* logits, int* chosen, float* weights) {
  const int experts = static_cast<int>(op.scales.size()), top_k = op.top_k;
  float poison = 0;  // A logit that is not finite must show in the result, chosen or not.
  for (int expert = 0; expert < experts; ++expert) {
    poison += logits[expert] * 0;
    int rank = std::min(expert, top_k);
    for (; rank > 0 && logits[expert] > logits[chosen[rank - 1]]; --rank) {
      if (rank < top_k) chosen[rank] = chosen[rank - 1];
    }
    if (rank < top_k) chosen[rank] = expert;
  }
  const double top = logits[chosen[0]];
  std::sort(chosen, chosen + top_k);
  const auto chance = [&](int expert) { return exponential(logits[expert] - top); };
  double total = poison;
  for (int i = 0; i < (op.renormalize ? top_k : experts); ++i) {
    total += chance(op.renormalize ? chosen[i] : i);
  }
  for (int i = 0; i < top_k; ++i) {
    weights[i] = static_cast<float>(chance(chosen[i]) / total * op.scales[chosen[i]]);
  }
}

// `input` in the order of one expert's columns. If that differs, the result lies in `scratch`.
const float* in_order(const Stack& stack, int expert, const float* input, float* scratch) {
  if (stack.order.empty()) return input;
  const int count = stack.weights.matrix.in_features;
  const int32_t* order = &stack.order[size_t{1} * expert * count];
  for (int i = 0; i < count; ++i) scratch[i] = input[order[i]];
  std::fill_n(scratch + count, -count & (kPanelWidth - 1), 0.0f);
  return scratch;
}

// Pairs of a row and one of its experts, sorted by expert. A pair's number is row * top_k + i.
class Gathering {
 public:
  Gathering(const std::vector<int>& chosen, int experts)
      : chosen_(chosen), starts_(experts + 1), ranks_(chosen.size()) {
    for (size_t pair = 0; pair < chosen.size(); ++pair) ranks_[pair] = starts_[chosen[pair] + 1]++;
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
  }

  int experts() const { return static_cast<int>(starts_.size()) - 1; }
  int start(int expert) const { return starts_[expert]; }
  int rows(int expert) const { return starts_[expert + 1] - starts_[expert]; }
  int sorted(int pair) const { return start(chosen_[pair]) + ranks_[pair]; }

  InputForm::Place place(const InputForm& form, float* area, int pair) const {
    return {area + start(chosen_[pair]) * form.row_floats(), ranks_[pair], rows(chosen_[pair])};
  }

 private:
  const std::vector<int>& chosen_;
  std::vector<int> starts_, ranks_;
};

// The linear ops of many experts, as one round of tasks.
class Round {
 public:
  Round(const Kernels& kernels, const Gathering& gathering, int threads)
      : kernels_(kernels), gathering_(gathering) {
    int busy = 0;
    for (int expert = 0; expert < gathering.experts(); ++expert) busy += gathering.rows(expert) > 0;
    threads_per_expert_ = divide_up(threads, busy);
  }

  // `output` has a row for each sorted pair.
  void add(const Stack& stack, const InputForm& form, const float* input, float* output,
           ptrdiff_t output_stride) {
    const Matrix& all = stack.weights.matrix;
    const int panels = all.panels / gathering_.experts();
    for (int expert = 0; expert < gathering_.experts(); ++expert) {
      const int rows = gathering_.rows(expert), start = gathering_.start(expert);
      if (rows == 0) continue;
      Linear linear{all};
      linear.matrix.data = static_cast<const char*>(all.data) + expert * panels * all.panel_bytes;
      linear.matrix.panels = panels;
      form.feed(linear, input + start * form.row_floats(), rows);
      linear.output = output + start * output_stride;
      linear.output_stride = output_stride;
      if (!stack.bias.empty()) linear.bias = &stack.bias[expert * panels * kPanelWidth];
      linear.scale = 1;
      ops_.emplace_back(kernels_, linear, rows, threads_per_expert_);
      firsts_.push_back(firsts_.back() + ops_.back().count());
    }
  }

  void run(Workers& workers) const {
    workers.run(firsts_.back(), [&](int task, float* scratch) {
      const auto op = std::upper_bound(firsts_.begin(), firsts_.end(), task) - firsts_.begin() - 1;
      ops_[op].run(task - firsts_[op], scratch);
    });
  }

 private:
  const Kernels& kernels_;
  const Gathering& gathering_;
  int threads_per_expert_;
  std::vector<LinearTasks> ops_;
  std::vector<int> firsts_{0};  // Each op's first task, and then the end.
};

}  // namespace

void Step::run(const ExpertsOp& op) {
  const Blocks blocks(row_count(), kMaxPairs / op.top_k, 1);
  for (int block = 0; block < blocks.count(); ++block) run_experts(op, blocks[block]);
}

void Step::run_experts(const ExpertsOp& op, Range rows) {
  const int count = rows.end - rows.begin, top_k = op.top_k, pairs = count * top_k;
  std::vector<int> chosen(pairs);
  std::vector<float> weights(pairs);
  for_each(count, 16, [&](int row, float*) {
    route(op, row_of(op.router, rows.begin + row), &chosen[row * top_k], &weights[row * top_k]);
  });
  const Gathering gathering(chosen, width(op.router));

  const InputForm gate_form(kernels_, op.gate.weights.matrix),
      up_form(kernels_, op.up.weights.matrix);
  const InputForm down_form(kernels_, op.down.weights.matrix);
  const int inner = op.down.weights.matrix.in_features;
  const int padded_inner = divide_up(inner, kPanelWidth) * kPanelWidth;
  const ptrdiff_t inner_stride = padded_stride(2 * padded_inner), result_stride = stride(op.output);
  // What `down` reads and writes takes the place of what `gate` and `up` read and wrote.
  float* inputs = work(0, pairs * std::max(gate_form.row_floats(), down_form.row_floats()));
  const bool same_inputs = up_form == gate_form && op.up.order == op.gate.order;
  float* up_inputs = same_inputs ? inputs : work(1, pairs * up_form.row_floats());
  float* results = work(2, pairs * std::max(inner_stride, result_stride));

  for_each(count, 4, [&](int row, float* scratch) {
    const auto gather = [&](const Stack& stack, const InputForm& form, float* area) {
      const float* input = row_of(op.input, rows.begin + row);
      for (int first = row * top_k, pair = first; pair < first + top_k; ++pair) {
        const InputForm::Place place = gathering.place(form, area, pair);
        if (pair > first && stack.order.empty()) {
          form.copy(gathering.place(form, area, first), place);
        } else {
          form.write(in_order(stack, chosen[pair], input, scratch), place);
        }
      }
    };
    gather(op.gate, gate_form, inputs);
    if (!same_inputs) gather(op.up, up_form, up_inputs);
  });
  Round in(kernels_, gathering, workers_.threads());
  in.add(op.gate, gate_form, inputs, results, inner_stride);
  in.add(op.up, up_form, up_inputs, results + padded_inner, inner_stride);
  in.run(workers_);

  for_each(pairs, 16, [&](int pair, float* scratch) {
    float* gates = results + gathering.sorted(pair) * inner_stride;
    kernels_.apply_glu(op.glu, padded_inner, gates, gates + padded_inner);
    down_form.write(in_order(op.down, chosen[pair], gates, scratch),
                    gathering.place(down_form, inputs, pair));
  });
  Round out(kernels_, gathering, workers_.threads());
  out.add(op.down, down_form, inputs, results, result_stride);
  out.run(workers_);

  for_each(count, 4, [&](int row, float*) {
    const float* own[kMaxExperts];
    for (int i = 0; i < top_k; ++i) {
      own[i] = results + gathering.sorted(row * top_k + i) * result_stride;
    }
    kernels_.mix(own, &weights[row * top_k], top_k, width(op.output), op.accumulate,
                 row_of(op.output, rows.begin + row));
  });
}

}  // namespace kvgrove
