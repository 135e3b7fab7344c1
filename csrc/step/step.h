// Splits each op of one checked batch into tasks. Tasks divide outputs and never a sum, so nothing
// here can change a bit.
#pragma once

#include <algorithm>

#include "../program.h"

namespace kvgrove {

constexpr int kTileMultiple = 12;  // Whole tiles on every target.
constexpr int kTasksPerThread = 8;

// `count` items in blocks of at most `limit`, as even as whole multiples of `multiple` allow.
struct Blocks {
  Blocks(int count, int limit, int multiple) : total(count) {
    size = divide_up(divide_up(count, divide_up(count, limit)), multiple) * multiple;
  }
  int count() const { return divide_up(total, size); }
  Range operator[](int index) const { return {index * size, std::min(total, (index + 1) * size)}; }
  int total, size;
};

// An odd number of cache lines, so that neighbouring rows fall in different cache sets.
constexpr ptrdiff_t padded_stride(int width) {
  return divide_up(width, kPanelWidth) * kPanelWidth + 16;
}

class Step {
 public:
  Step(Program& program, Workers& workers, const Batch& batch);
  void run();

 private:
  void run(const EmbedOp& op);
  void run(const NormOp& op);
  void run(const GateOp& op);
  void run(const ScaleOp& op);
  void run(const ShiftOp& op);
  void run(const PermuteOp& op);
  void run(const RotaryOp& op);
  void run(const TapOp& op);
  void narrow();
  void clear_padding();

  // linear.cpp
  void run(const LinearOp& op);

  // experts.cpp
  void run(const ExpertsOp& op);
  void run_experts(const ExpertsOp& op, Range rows);

  // attention.cpp
  void run(const AttendOp& op);
  void use_page_table(const std::vector<int32_t>& table);
  void narrow_queries(const Attention& attention);
  void attend(const Attention& attention);

  // recurrent.cpp
  void run(const ConvOp& op);
  void run(const DeltaNetOp& op);
  void prepare_scan(const DeltaNetOp& op, float* queries_and_keys, float* gates);
  float* snapshot(int slot, int64_t offset) const;

  int row_count() const { return static_cast<int>(rows_.size()); }
  int width(int buffer) const { return program_.widths_[buffer]; }
  ptrdiff_t stride(int buffer) const { return padded_stride(width(buffer)); }
  float* row_of(int buffer, int row) const { return buffers_[buffer] + row * stride(buffer); }
  float* row_of(const Slice& slice, int row) const {
    return row_of(slice.buffer, row) + slice.first;
  }
  float* work(int which, size_t floats) { return workers_.room().work[which].reserve(floats); }

  // Calls body(index, scratch) for each index below `count`, up to `most` of them in a task. Many
  // threads get tasks down to a quarter of that; smaller ones cost more to hand out than to do.
  template <class Body>
  void for_each(int count, int most, const Body& body) {
    const int share = divide_up(count, workers_.threads());
    const Blocks blocks(count, std::clamp(share, divide_up(most, 4), most), 1);
    workers_.run(blocks.count(), [&](int task, float* scratch) {
      for (int index = blocks[task].begin; index < blocks[task].end; ++index) body(index, scratch);
    });
  }

  template <class Body>
  void for_rows(int most, const Body& body) {
    for_each(row_count(), most, [&](int row, float*) { body(row); });
  }

  Program& program_;
  const Kernels& kernels_;
  Workers& workers_;
  const Batch& batch_;
  std::vector<float*> buffers_;
  std::vector<Row> rows_;
  const int32_t* page_table_ = batch_.pages.data();  // The one that `rows_` point into.
  std::vector<int> wanted_;
  std::vector<int> first_rows_;   // Of each span, until the rows are narrowed.
  bool last_with_state_ = false;  // Of the op that is running.
};

}  // namespace kvgrove
