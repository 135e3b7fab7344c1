// A block of rows times a few panels of weights, with bias, activation and residual.
#pragma once

#include "int16.h"
#include "quantized.h"

namespace kvgrove {
namespace {

// A panel's outputs are a line or two in each row, which no CPU sees coming.
KVGROVE_INLINE void prefetch_output(const Linear& linear, Range rows, int panel) {
  const int width = linear.gated ? kPanelWidth / 2 : kPanelWidth;
  for (int row = rows.begin; row < rows.end; ++row) {
    const float* out = linear.output + row * linear.output_stride + panel * width;
    for (int i = 0; i < width; i += 16) __builtin_prefetch(out + i, 1);
  }
}

KVGROVE_INLINE void finish_rows(const Linear& p, Range rows, int panel, const float* sums) {
  const int width = p.gated ? kPanelWidth / 2 : kPanelWidth, first = panel * kPanelWidth;
  for (int row = rows.begin; row < rows.end; ++row, sums += kPanelWidth) {
    const auto total = [&](int i) KVGROVE_INLINED {
      Vec value = load(sums + i);
      if (p.bias) value += load(p.bias + first + i);
      return p.addend ? value + load(p.addend + row * p.addend_stride + first + i) : value;
    };
    float* out = p.output + row * p.output_stride + panel * width;
    for (int i = 0; i < width; i += kLanes) {
      Vec value = activate(p.activation, total(i));
      if (p.gated) value *= total(i + width);
      value *= p.scale;
      if (p.softcap != 0) value = soft_cap(value, p.softcap);
      store(out + i, p.accumulate ? load(out + i) + value : value);
    }
  }
}

// The branches are alike, but in the first two the compiler drops the tests inside the loop.
void finish_panel(const Linear& linear, Range rows, int panel, const float* sums) {
  const Linear p = linear;  // A copy, which the stores cannot alias.
  const bool bare = !p.bias && !p.addend && p.softcap == 0;
  if (bare && !p.gated && p.activation == Activation::kNone) {
    finish_rows(p, rows, panel, sums);
  } else if (bare && p.gated && p.activation == Activation::kSilu) {
    finish_rows(p, rows, panel, sums);
  } else {
    finish_rows(p, rows, panel, sums);
  }
}

void finish_panels(const Linear& linear, Range rows, Panels panels, const float* sums) {
  for (int index = 0; index < panels.count; ++index) {
    finish_panel(linear, rows, panels.first + index * panels.step,
                 sums + index * (rows.end - rows.begin) * kPanelWidth);
  }
}

// Calls body(Count<rows>, row, panel, k, length, sums, lookahead) for each tile of each block of
// k, and finishes the panels. A panel has `header` bytes, and then `step` for each k.
template <class Body>
KVGROVE_INLINE void for_k_blocks(const Linear& linear, Range rows, Panels panels, float* scratch,
                                 int header, int step, Body body) {
  const int in_features = linear.matrix.in_features, row_count = rows.end - rows.begin;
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
    return reinterpret_cast<uintptr_t>(linear.matrix.data) + panel * linear.matrix.panel_bytes +
           (k > 0 ? header + k * step : 0);
  };
  for (int k = 0; k < in_features; k += linear.k_block) {
    const int block = lesser(linear.k_block, in_features - k);
    const bool last_block = k + block == in_features;
    for (int index = 0; index < panels.count; ++index) {
      const int panel = panels.first + index * panels.step;
      Lookahead ahead{address(index, k) + kStreamDistance, ahead_step};
      if (!linear.streaming) {
        ahead.address = index + 1 < panels.count ? address(index + 1, k)
                        : last_block             ? address(index + 1, 0)
                                                 : address(0, k + block);
      }
      float* sums = scratch + index * row_count * kPanelWidth;
      for (int tile = 0, row = 0; tile < tiles; row += tile_rows[tile++]) {
        if (last_block) {
          prefetch_output(linear, {rows.begin + row, rows.begin + row + tile_rows[tile]}, panel);
        }
        with_rows(tile_rows[tile], [&](auto count) {
          body(count, rows.begin + row, reinterpret_cast<const uint8_t*>(address(index, 0)), k,
               block, sums + row * kPanelWidth, ahead);
        });
      }
      if (last_block) finish_panel(linear, rows, panel, sums);
    }
  }
}

template <class Format>
void multiply_as(const Linear& linear, Range rows, Panels panels, float* scratch) {
  if (linear.streaming && rows.end == 1) {
    with_rows<kRowStreams>(panels.count, [&](auto count) {
      stream_row<Format, count.value>(linear, panels, scratch);
    });
    return finish_panels(linear, rows, panels, scratch);
  }
  using Weight = typename Format::Weight;
  const auto* input = static_cast<const float*>(linear.input);
  const ptrdiff_t stride = linear.input_stride;
  for_k_blocks(linear, rows, panels, scratch, 0, kPanelWidth * sizeof(Weight),
               [&](auto count, int row, const uint8_t* panel, int k, int length, float* sums,
                   Lookahead& ahead) {
                 const auto* weights = reinterpret_cast<const Weight*>(panel) + k * kPanelWidth;
                 multiply_panel<Format, count.value>(input + row * stride + k, stride, weights,
                                                     length, sums, kPanelWidth, k > 0, ahead);
               });
}

KVGROVE_INLINE void multiply_int16(const Linear& linear, Range rows, Panels panels,
                                   float* scratch) {
  if (linear.streaming) {
    if (rows.end == 1) {
      with_rows<kRowStreams>(
          panels.count, [&](auto count) { stream_row_runs<count.value>(linear, panels, scratch); });
    } else {
      with_rows<kStreamingRows>(
          rows.end, [&](auto count) { stream_runs<count.value>(linear, panels, scratch); });
    }
    return finish_panels(linear, rows, panels, scratch);
  }
  const auto* inputs = static_cast<const InputRun*>(linear.input);
  for_k_blocks(linear, rows, panels, scratch, kScalesBytes, kPanelWidth * sizeof(int16_t),
               [&](auto count, int row, const uint8_t* panel, int k, int length, float* sums,
                   Lookahead& ahead) {
                 multiply_run<count.value>(inputs + k / kRunSize * linear.input_stride + row, panel,
                                           k, length, sums, ahead);
               });
}

void multiply(const Linear& linear, Range rows, Panels panels, float* scratch) {
  if (linear.matrix.type == WeightType::kF32) {
    multiply_as<F32Format>(linear, rows, panels, scratch);
  } else if (linear.matrix.type == WeightType::kF16) {
    multiply_as<F16Format>(linear, rows, panels, scratch);
  } else if (linear.matrix.type >= WeightType::kQ8_0) {
    with_form(linear.matrix.type, [&](auto form) {
      multiply_quantized<decltype(form)>(linear, rows, panels, scratch);
    });
    finish_panels(linear, rows, panels, scratch);
  } else if constexpr (kInt16Dots) {
    multiply_int16(linear, rows, panels, scratch);
  } else {
    multiply_as<Bf16Format>(linear, rows, panels, scratch);
  }
}

}  // namespace
}  // namespace kvgrove
