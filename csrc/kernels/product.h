// A block of rows times a few panels of weights, with bias, activation and residual.
#pragma once

#include "int16.h"
#include "quantized.h"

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

void finish_panels(const Product& product, Range rows, Panels panels, const float* sums) {
  for (int index = 0; index < panels.count; ++index) {
    finish_panel(product, rows, panels.first + index * panels.step,
                 sums + index * (rows.end - rows.begin) * kPanelWidth);
  }
}

// Calls body(Count<rows>, row, panel, k, depth, sums, lookahead) for each tile of each block of
// depth, and finishes the panels. A panel has `header` bytes, and then `step` for each k.
template <class Body>
KVGROVE_INLINE void for_depth_blocks(const Product& product, Range rows, Panels panels,
                                     float* scratch, int header, int step, Body body) {
  const int depth = product.matrix.depth, row_count = rows.end - rows.begin;
  // The tiles of a block, which are the same for each panel.
  int tile_rows[kMaxBlockRows], tiles = 0, passes = 0;
  for (int left = row_count; left > 0; left -= tile_rows[tiles++]) {
    tile_rows[tiles] = next_tile_rows(left);
    passes += kPanelWidth / tile_columns(tile_rows[tiles]);
  }
  // The passes over some weights share the work of fetching those that come next.
  const uintptr_t ahead_step = (2 * step + passes - 1) / passes;
  const auto address = [&](int index, int k) {
    const ptrdiff_t panel = panels.first + index * panels.step;
    return reinterpret_cast<uintptr_t>(product.matrix.data) + panel * product.matrix.panel_bytes +
           (k > 0 ? header + k * step : 0);
  };
  for (int k = 0; k < depth; k += product.depth_block) {
    const int block = lesser(product.depth_block, depth - k);
    const bool last_block = k + block == depth;
    for (int index = 0; index < panels.count; ++index) {
      const int panel = panels.first + index * panels.step;
      Lookahead ahead{address(index, k) + kStreamDistance, ahead_step};
      if (!product.streaming) {
        ahead.address = index + 1 < panels.count ? address(index + 1, k)
                        : last_block             ? address(index + 1, 0)
                                                 : address(0, k + block);
      }
      float* sums = scratch + index * row_count * kPanelWidth;
      for (int tile = 0, row = 0; tile < tiles; row += tile_rows[tile++]) {
        if (last_block) {
          prefetch_output(product, {rows.begin + row, rows.begin + row + tile_rows[tile]}, panel);
        }
        with_rows(tile_rows[tile], [&](auto count) {
          body(count, rows.begin + row, reinterpret_cast<const uint8_t*>(address(index, 0)), k,
               block, sums + row * kPanelWidth, ahead);
        });
      }
      if (last_block) finish_panel(product, rows, panel, sums);
    }
  }
}

template <class Format>
void multiply_as(const Product& product, Range rows, Panels panels, float* scratch) {
  if (product.streaming && rows.end == 1) {
    with_rows<kRowStreams>(panels.count, [&](auto count) {
      stream_row<Format, count.value>(product, panels, scratch);
    });
    return finish_panels(product, rows, panels, scratch);
  }
  using Weight = typename Format::Weight;
  const auto* input = static_cast<const typename Format::Input*>(product.input);
  const ptrdiff_t stride = product.input_stride;
  for_depth_blocks(product, rows, panels, scratch, 0, kPanelWidth * sizeof(Weight),
                   [&](auto count, int row, const uint8_t* panel, int k, int depth, float* sums,
                       Lookahead& ahead) {
                     const auto* weights = reinterpret_cast<const Weight*>(panel) + k * kPanelWidth;
                     multiply_panel<Format, count.value>(input + row * stride + k, stride, weights,
                                                         depth, sums, kPanelWidth, k > 0, ahead);
                   });
}

KVGROVE_INLINE void multiply_int16(const Product& product, Range rows, Panels panels,
                                   float* scratch) {
  if (product.streaming) {
    if (rows.end == 1) {
      with_rows<kRowStreams>(panels.count, [&](auto count) {
        stream_row_runs<count.value>(product, panels, scratch);
      });
    } else {
      with_rows<kStreamingRows>(
          rows.end, [&](auto count) { stream_runs<count.value>(product, panels, scratch); });
    }
    return finish_panels(product, rows, panels, scratch);
  }
  const auto* inputs = static_cast<const InputRun*>(product.input);
  for_depth_blocks(product, rows, panels, scratch, kScalesBytes, kPanelWidth * sizeof(int16_t),
                   [&](auto count, int row, const uint8_t* panel, int k, int depth, float* sums,
                       Lookahead& ahead) {
                     multiply_run<count.value>(inputs + k / kRunSize * product.input_stride + row,
                                               panel, k, depth, sums, ahead);
                   });
}

void multiply(const Product& product, Range rows, Panels panels, float* scratch) {
  if (product.matrix.type == WeightType::kF32) {
    multiply_as<F32Format>(product, rows, panels, scratch);
  } else if (product.matrix.type == WeightType::kF16) {
    multiply_as<F16Format>(product, rows, panels, scratch);
  } else if (product.matrix.type >= WeightType::kQ8_0) {
    with_form(product.matrix.type, [&](auto form) {
      multiply_quantized<decltype(form)>(product, rows, panels, scratch);
    });
    finish_panels(product, rows, panels, scratch);
  } else if constexpr (kInt16Dots) {
    multiply_int16(product, rows, panels, scratch);
  } else if constexpr (kBf16Dots) {
    multiply_as<Bf16PairFormat>(product, rows, panels, scratch);
  } else {
    multiply_as<Bf16Format>(product, rows, panels, scratch);
  }
}

}  // namespace
}  // namespace kvgrove
