// A block of rows times a few panels of weights, with bias, activation and residual.
#pragma once

#include "quantized.h"
#include "tile.h"

namespace kvgrove {
namespace {

int count_passes(int rows) {
  int passes = 0;
  for (int tile_rows; rows > 0; rows -= tile_rows) {
    tile_rows = next_tile_rows(rows);
    passes += kPanelWidth / tile_columns(tile_rows);
  }
  return passes;
}

void finish_panel(const Product& product, Range rows, int panel, const float* sums) {
  const Product p = product;  // A copy, which the stores below cannot alias.
  const int width = p.gated ? kPanelWidth / 2 : kPanelWidth, first = panel * kPanelWidth;
  for (int row = rows.begin; row < rows.end; ++row, sums += kPanelWidth) {
    const auto total = [&](int i) {
      Vec value = load(sums + i);
      if (p.bias) value += load(p.bias + first + i);
      return p.addend ? value + load(p.addend + row * p.addend_stride + first + i) : value;
    };
    float* out = p.output + row * p.output_stride + panel * width;
    for (int i = 0; i < width; i += kLanes) {
      Vec value = activate(p.activation, total(i));
      if (p.gated) value *= total(i + width);
      value *= p.scale;
      store(out + i, p.accumulate ? load(out + i) + value : value);
    }
  }
}

template <class Format>
void multiply_as(const Product& product, Range rows, Range panels, float* scratch) {
  using Weight = typename Format::Weight;
  const auto* input = static_cast<const typename Format::Input*>(product.input);
  const int depth = product.matrix.depth, row_count = rows.end - rows.begin;
  const int passes = count_passes(row_count);
  const auto weights_at = [&](int panel, int k) {
    const ptrdiff_t offset = (ptrdiff_t{panel} * depth + k) * kPanelWidth;
    return static_cast<const Weight*>(product.matrix.data) + offset;
  };
  for (int k = 0; k < depth; k += product.depth_block) {
    const int block = lesser(product.depth_block, depth - k);
    const bool last_block = k + block == depth;
    for (int panel = panels.begin; panel < panels.end; ++panel) {
      const Weight* weights = weights_at(panel, k);
      // Several passes share the work of fetching the weights that come next.
      const Weight* next = panel + 1 < panels.end ? weights_at(panel + 1, k)
                           : last_block           ? weights_at(panel + 1, 0)
                                                  : weights_at(panels.begin, k + block);
      Lookahead ahead{passes > 1 ? reinterpret_cast<uintptr_t>(next)
                                 : reinterpret_cast<uintptr_t>(weights) + kStreamDistance,
                      (2 * kPanelWidth * sizeof(Weight) + passes - 1) / passes};
      float* sums = scratch + (panel - panels.begin) * row_count * kPanelWidth;
      for (int row = 0, tile_rows; row < row_count; row += tile_rows) {
        tile_rows = next_tile_rows(row_count - row);
        with_rows(tile_rows, [&](auto count) {
          multiply_panel<Format, count.value>(input + (rows.begin + row) * product.input_stride + k,
                                              product.input_stride, weights, block,
                                              sums + row * kPanelWidth, kPanelWidth, k > 0, ahead);
        });
      }
      if (last_block) finish_panel(product, rows, panel, sums);
    }
  }
}

void multiply(const Product& product, Range rows, Range panels, float* scratch) {
  if (product.matrix.type == WeightType::kF32) {
    multiply_as<F32Format>(product, rows, panels, scratch);
  } else if (product.matrix.type == WeightType::kF16) {
    multiply_as<F16Format>(product, rows, panels, scratch);
  } else if (product.matrix.type != WeightType::kBf16) {
    for (int panel = panels.begin; panel < panels.end; ++panel) {
      with_form(product.matrix.type, [&](auto form) {
        multiply_quantized<decltype(form)>(product, rows, panel, scratch);
      });
      finish_panel(product, rows, panel, scratch);
    }
  } else if constexpr (kBf16Dots) {
    multiply_as<Bf16PairFormat>(product, rows, panels, scratch);
  } else {
    multiply_as<Bf16Format>(product, rows, panels, scratch);
  }
}

}  // namespace
}  // namespace kvgrove
