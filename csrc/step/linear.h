// The parts of a linear op that experts share: rounding its input, and cutting it into tasks.
#pragma once

#include "step.h"

namespace kvgrove {

// Rows of input as a matrix takes them. Each is cut into units, which lie as [unit][row].
class InputForm {
 public:
  InputForm(const Kernels& kernels, const Matrix& matrix);

  bool operator==(const InputForm& other) const {
    return kind_ == other.kind_ && (kind_ != Kind::kBlocks || type_ == other.type_);
  }
  bool is_float() const { return kind_ == Kind::kFloats; }
  size_t row_floats() const { return units_ * unit_floats_; }

  // One of the `rows` that start at `area`.
  struct Place {
    float* area;
    int row, rows;
  };
  void write(const float* input, Place place) const;
  void copy(Place from, Place to) const;

  // Makes those rows the input of `linear`.
  void feed(Linear& linear, const float* area, int rows) const;

 private:
  enum class Kind { kFloats, kRuns, kBlocks };

  float* unit_at(Place place, size_t unit) const {
    return place.area + (unit * place.rows + place.row) * unit_floats_;
  }

  const Kernels& kernels_;
  const WeightType type_;
  const int in_features_;
  Kind kind_;
  size_t units_ = 1, unit_floats_;
};

// The tasks of a linear op on `rows` rows, cut to keep `threads` threads busy.
class LinearTasks {
 public:
  LinearTasks(const Kernels& kernels, const Linear& linear, int rows, int threads);

  int count() const { return rows_.count() * columns_; }
  void run(int task, float* scratch) const;

 private:
  void plan_streams(int threads);
  void plan_blocks(int threads);

  const Kernels& kernels_;
  Linear linear_;
  Blocks rows_;
  int columns_ = 0;  // Tasks for each block of rows.
  int panels_per_task_ = 1;
};

}  // namespace kvgrove
