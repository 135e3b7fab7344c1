// The loop over a step's ops, and the ops that take one row at a time.
#include "step.h"

#include <utility>

#include "../scalar.h"

namespace kvgrove {

Step::Step(Program& program, Workers& workers, const Batch& batch)
    : program_(program), kernels_(program.kernels_), workers_(workers), batch_(batch) {
  const int32_t* pages = batch.pages.data();
  for (const Span& span : batch.spans) {
    first_rows_.push_back(row_count());
    for (int i = 0; i < span.count; ++i) {
      const int position = span.start + i;
      if (i >= span.count - span.wanted) wanted_.push_back(row_count());
      rows_.push_back({pages, batch.tokens[row_count()], position, position >= span.write_from});
    }
    pages += span.page_count;
  }
  std::vector<Floats>& room = workers.room().buffers;
  room.resize(std::max(room.size(), program.widths_.size()));
  for (size_t buffer = 0; buffer < program.widths_.size(); ++buffer) {
    buffers_.push_back(room[buffer].reserve(rows_.size() * stride(buffer)));
  }
  clear_padding();
}

void Step::run() {
  for (size_t index = 0; index < program_.ops_.size(); ++index) {
    if (index == program_.ops_with_state_) narrow();
    if (rows_.empty()) return;
    last_with_state_ = index + 1 == program_.ops_with_state_;
    std::visit([&](const auto& op) { run(op); }, program_.ops_[index]);
  }
}

// Keeps only the wanted rows. To do it again changes nothing.
void Step::narrow() {
  if (wanted_.size() == rows_.size()) return;
  for (size_t to = 0; to < wanted_.size(); ++to) {
    const int from = std::exchange(wanted_[to], to);
    rows_[to] = rows_[from];
    for (size_t buffer = 0; buffer < buffers_.size(); ++buffer) {
      std::memmove(row_of(buffer, to), row_of(buffer, from), stride(buffer) * sizeof(float));
    }
  }
  rows_.resize(wanted_.size());
}

// Sums read the padding, where an earlier step may have left NaN, or another program its numbers.
void Step::clear_padding() {
  for (size_t buffer = 0; buffer < buffers_.size(); ++buffer) {
    const int padding = -width(buffer) & (kPanelWidth - 1);
    for (int row = 0; padding && row < row_count(); ++row) {
      std::fill_n(row_of(buffer, row) + width(buffer), padding, 0.0f);
    }
  }
}

void Step::run(const EmbedOp& op) {
  for_rows(4, [&](int row) {
    const int index = op.by_position ? rows_[row].position : rows_[row].token;
    kernels_.embed(op.table.matrix, index, op.scale, op.accumulate, row_of(op.output, row));
  });
}

void Step::run(const NormOp& op) {
  const NormWeights weights{op.scale.data(), op.bias.empty() ? nullptr : op.bias.data(), op.epsilon,
                            op.centered};
  if (op.size == width(op.input) && !op.accumulate) {
    for_rows(16, [&](int row) {
      kernels_.norm(row_of(op.input, row), op.size, weights, row_of(op.output, row));
    });
    return;
  }
  const bool direct = op.size % kPanelWidth == 0 && !op.accumulate;
  for_each(row_count(), 8, [&](int row, float* scratch) {
    const float* input = row_of(op.input, row) + op.first;
    float* out = row_of(op.output, row) + (op.output == op.input ? op.first : 0);
    for (int group = 0; group < op.groups; ++group, input += op.size, out += op.size) {
      if (direct) {
        kernels_.norm(input, op.size, weights, out);
        continue;
      }
      // The kernel takes a padded row.
      std::fill(std::copy_n(input, op.size, scratch), scratch + op.scale.size(), 0.0f);
      kernels_.norm(scratch, op.size, weights, scratch);
      for (int i = 0; i < op.size; ++i) out[i] = op.accumulate ? out[i] + scratch[i] : scratch[i];
    }
  });
}

void Step::run(const GateOp& op) {
  const Gating gating{op.input.size, op.activation, op.gate.size == 1, op.accumulate};
  for_rows(16, [&](int row) {
    kernels_.apply_gate(gating, row_of(op.input, row), row_of(op.gate, row),
                        row_of(op.output, row));
  });
}

void Step::run(const ScaleOp& op) {
  const Gating gating{op.input.size, Activation::kNone, true, op.accumulate};
  for_rows(32, [&](int row) {
    kernels_.apply_gate(gating, row_of(op.input, row), &op.factor,
                        row_of(op.output, row) + op.first);
  });
}

void Step::run(const ShiftOp& op) {
  for_rows(32, [&](int row) {
    float* values = row_of(op.buffer, row);
    for (size_t i = 0; i < op.vector.size(); ++i) values[i] += op.vector[i];
  });
}

void Step::run(const PermuteOp& op) {
  for_rows(16, [&](int row) {
    const float* input = row_of(op.input, row);
    float* output = row_of(op.output, row);
    for (size_t i = 0; i < op.order.size(); ++i) output[i] = input[op.order[i]];
  });
}

void Step::run(const RotaryOp& op) {
  const size_t half = op.frequencies.size();
  for_rows(8, [&](int row) {
    float* cos_sin = row_of(op.output, row);
    for (size_t i = 0; i < half; ++i) {
      // The angle is rounded to a float, as it was when the model was trained.
      const Turn turn = turn_by(static_cast<float>(rows_[row].position) * op.frequencies[i]);
      cos_sin[i] = static_cast<float>(turn.cosine) * op.scale;
      cos_sin[half + i] = static_cast<float>(turn.sine) * op.scale;
    }
  });
}

void Step::run(const TapOp& op) {
  const size_t taps = batch_.taps.size(), columns = width(op.input);
  for (size_t tap = 0; tap < taps; ++tap) {
    if (batch_.taps[tap] != op.number) continue;
    for (size_t row = 0; row < wanted_.size(); ++row) {
      std::copy_n(row_of(op.input, wanted_[row]), columns,
                  batch_.hidden.data + (row * taps + tap) * columns);
    }
  }
}

}  // namespace kvgrove
