// A block of rows times a few panels of weights, with bias, activation and residual.
#pragma once

#include "quantized.h"
#include "tile.h"

namespace kvgrove {
namespace {

// A panel's outputs are a line or two in each row, which no CPU sees coming.
KVGROVE_INLINE void prefetch_output(const Product& product, Range rows, int panel) {
  const int width = product.gated ? kPanelWidth / 2 : kPanelWidth;
  for (int row = rows.begin; row < rows.end; ++row) {
    const float* out = product.output + row * product.output_stride + panel * width;
    for (int i = 0; i < width; i += 16) __builtin_prefetch(out + i, 1);
  }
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
void multiply_as(const Product& product, Range rows, Panels panels, float* scratch) {
  using Weight = typename Format::Weight;
  const ptrdiff_t stride = product.input_stride;
  const auto* input =
      static_cast<const typename Format::Input*>(product.input) + rows.begin * stride;
  const int depth = product.matrix.depth, row_count = rows.end - rows.begin;
  // The tiles of a block, which are the same for each panel.
  int tile_rows[kMaxBlockRows], tiles = 0, passes = 0;
  for (int left = row_count; left > 0; left -= tile_rows[tiles++]) {
    tile_rows[tiles] = next_tile_rows(left);
    passes += kPanelWidth / tile_columns(tile_rows[tiles]);
  }
  // The passes over some weights share the work of fetching those that come next.
  const uintptr_t ahead_step = (2 * kPanelWidth * sizeof(Weight) + passes - 1) / passes;
  const auto weights_at = [&](int index, int k) {
    const ptrdiff_t panel = panels.first + index * panels.step;
    return static_cast<const Weight*>(product.matrix.data) + (panel * depth + k) * kPanelWidth;
  };
  for (int k = 0; k < depth; k += product.depth_block) {
    const int block = lesser(product.depth_block, depth - k);
    const bool last_block = k + block == depth;
    for (int index = 0; index < panels.count; ++index) {
      const int panel = panels.first + index * panels.step;
      const Weight* weights = weights_at(index, k);
      Lookahead ahead{reinterpret_cast<uintptr_t>(weights) + kStreamDistance, ahead_step};
      if (!product.streaming) {
        const bool more = index + 1 < panels.count;
        ahead.address = reinterpret_cast<uintptr_t>(more         ? weights_at(index + 1, k)
                                                    : last_block ? weights_at(index + 1, 0)
                                                                 : weights_at(0, k + block));
      }
      float* sums = scratch + index * row_count * kPanelWidth;
      for (int tile = 0, row = 0; tile < tiles; row += tile_rows[tile++]) {
        if (last_block) {
          prefetch_output(product, {rows.begin + row, rows.begin + row + tile_rows[tile]}, panel);
        }
        with_rows(tile_rows[tile], [&](auto count) {
          multiply_panel<Format, count.value>(input + row * stride + k, stride, weights, block,
                                              sums + row * kPanelWidth, kPanelWidth, k > 0, ahead);
        });
      }
      if (last_block) finish_panel(product, rows, panel, sums);
    }
  }
}

void multiply(const Product& product, Range rows, Panels panels, float* scratch) {
  if (product.matrix.type == WeightType::kF32) {
    multiply_as<F32Format>(product, rows, panels, scratch);
  } else if (product.matrix.type == WeightType::kF16) {
    multiply_as<F16Format>(product, rows, panels, scratch);
  } else if (product.matrix.type != WeightType::kBf16) {
    with_form(product.matrix.type, [&](auto form) {
      multiply_quantized<decltype(form)>(product, rows, panels, scratch);
    });
    for (int index = 0; index < panels.count; ++index) {
      const float* sums = scratch + index * (rows.end - rows.begin) * kPanelWidth;
      finish_panel(product, rows, panels.first + index * panels.step, sums);
    }
  } else if constexpr (kBf16Dots) {
    multiply_as<Bf16PairFormat>(product, rows, panels, scratch);
  } else {
    multiply_as<Bf16Format>(product, rows, panels, scratch);
  }
}

}  // namespace
}  // namespace kvgrove
