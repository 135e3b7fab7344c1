// Linear ops on quantised weights.
//
// Invariant: a block's dot product is a whole number, the same however a target adds it up. Only
// the sum over blocks is in floats, and it is one chain for each output, in rising k.
//
// A dot product starts from the bits of kMagic. It is below 2^22, so it ends as the bits of the
// float kMagic + dot. One multiply-add then both converts and scales it, with a single rounding,
// since scale * kMagic is exact. If the weights' codes have a zero, the start takes that off too.
#pragma once

#include <type_traits>

#include "byte_dots.h"
#include "forms.h"

namespace kvgrove {
namespace {

constexpr float kMagic = 0x1.8p23f;
constexpr uint32_t kMagicBits = 0x4b400000;

// With AVX-512 a compiler would load it again for each use, and loads set the pace.
KVGROVE_INLINE Vec splat_once(const void* from) {
  Vec value = (Vec)splat_word(from);
#if defined(KVGROVE_AVX512)
  asm("" : "+v"(value));
#endif
  return value;
}

// Adds kRows inputs times kVecs vectors of columns of one block to sums[kRows][kPanelWidth].
template <class Form, int kRows, int kVecs, class Input>
KVGROVE_INLINE void add_tile(const Input* inputs, const WeightBlock* blocks,
                             const ReadyWords<Form::kBits>* words, float* sums) {
  constexpr int kPartWords = kBlockWords / Form::kParts;
  // Where the start would cost an addition and take nothing off, converting gives the same sooner.
  constexpr bool kHasStart = Form::kZero || kHasByteDots;
  KVGROVE_UNROLL
  for (int part = 0; part < Form::kParts; ++part) {
    Ints dots[kRows][kVecs];
    for_cells<kRows, kVecs>([&](int row, int vec) KVGROVE_INLINED {
      const Bits term = splat_word(inputs[row].terms + part);
      dots[row][vec] = (Ints)(Form::kZero ? term : splat_bits(kHasStart ? kMagicBits : 0));
    });
    if constexpr (std::is_same_v<Input, SplitBlock>) {
      dots[0][0] += dot_split(blocks->words, *inputs);
    } else {
      dot_words<kPartWords>(words, inputs, part * kPartWords, dots);
    }
    KVGROVE_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Vec input_scale = splat_once(&inputs[row].scale);
      const Vec total = Form::kZero ? Vec{} : splat_once(inputs[row].terms + part);
      KVGROVE_UNROLL
      for (int vec = 0; vec < kVecs; ++vec) {
        const Vec scale = blocks[vec].scales[part];
        Vec value = kHasStart ? fused((Vec)dots[row][vec], scale, scale * -kMagic)
                              : to_floats(dots[row][vec]) * scale;
        if constexpr (!Form::kZero) value = fused(blocks[vec].offsets[part], total, value);
        float* out = sums + row * kPanelWidth + vec * kLanes;
        store(out, fused(value, input_scale, load(out)));
      }
    }
  }
}

// Adds a block of `rows` inputs times one block of a panel, unpacked once, to
// sums[rows][kPanelWidth]. It takes tiles of kRows rows while they last.
template <class Form, int kRows, int kVecs, class Input>
KVGROVE_INLINE void add_block(const Input* inputs, ptrdiff_t stride, int rows, const uint8_t* panel,
                              int index, float* sums) {
  constexpr int kBytes = Form::kSuperBytes / Form::kBlocksPerSuper;
  constexpr int kShare = round_up(kBytes * kLanes / kPanelWidth, 64);
  const auto ahead = reinterpret_cast<uintptr_t>(panel) + size_t{kBytes} * index + Form::kLookahead;
  for (int column = 0; column < kPanelWidth; column += kVecs * kLanes) {
    KVGROVE_UNROLL
    for (int line = 0; line < kVecs * kShare; line += 64) {
      prefetch(ahead + column / kLanes * kShare + line);
    }
    WeightBlock blocks[kVecs];
    ReadyWords<Form::kBits> words[kVecs];
    KVGROVE_UNROLL
    for (int vec = 0; vec < kVecs; ++vec) {
      blocks[vec] = Form::unpack(panel, index, column + vec * kLanes);
      words[vec].take(blocks[vec].words);
    }
    const Input *input = inputs, *end = inputs + rows;
    float* out = sums + column;
    for (; kRows > 1 && end - input >= kRows; input += kRows, out += kRows * kPanelWidth) {
      // The inputs of a wide matrix outgrow the second-level cache.
      for (size_t at = 0; kVecs * kLanes == kPanelWidth && at < kRows * sizeof(Input); at += 64) {
        prefetch(reinterpret_cast<uintptr_t>(input) + stride * sizeof(Input) + at);
      }
      add_tile<Form, kRows, kVecs>(input, blocks, words, out);
    }
    for (; input < end; ++input, out += kPanelWidth) {
      add_tile<Form, 1, kVecs>(input, blocks, words, out);
    }
  }
}

// sums[panels][rows][kPanelWidth] = the rows times the panels.
template <class Form, int kRows, int kVecs>
__attribute__((noinline)) void multiply_blocks(const Linear& linear, Range rows, Panels panels,
                                               float* sums) {
  const Matrix matrix = linear.matrix;
  const auto* weights =
      static_cast<const uint8_t*>(matrix.data) + panels.first * matrix.panel_bytes;
  const auto* inputs = static_cast<const InputBlock*>(linear.input) + rows.begin;
  const int count = rows.end - rows.begin;
  const ptrdiff_t stride = linear.input_stride;
  for (int i = 0; i < panels.count * count * kPanelWidth; i += kLanes) store(sums + i, Vec{});
  for (int index = 0; index < matrix.in_features / kBlockSize; ++index) {
    const auto add = [&](const auto* own) KVGROVE_INLINED {
      for (int panel = 0; panel < panels.count; ++panel) {
        add_block<Form, kRows, kVecs>(own, stride, count,
                                      weights + panel * panels.step * matrix.panel_bytes, index,
                                      sums + panel * count * kPanelWidth);
      }
    };
    if constexpr (kSplitsInputs && Form::kBits == 8 && kRows == 1) {
      SplitBlock split[kStreamingRows];
      for (int row = 0; row < count; ++row) split[row].take(inputs[index * stride + row]);
      add(split);
    } else {
      add(inputs + index * stride);
    }
  }
}

template <class Form>
void multiply_quantized(const Linear& linear, Range rows, Panels panels, float* sums) {
  constexpr DotTile kTile = dot_tile(Form::kBits);
  if (kTile.rows > 1 && rows.end - rows.begin > kStreamingRows) {
    multiply_blocks<Form, kTile.rows, kTile.vecs>(linear, rows, panels, sums);
  } else {
    multiply_blocks<Form, 1, 1>(linear, rows, panels, sums);
  }
}

// A term is where a dot product starts, or for weights with offsets the sum of the codes, as a
// float. A NaN or an infinity in a block makes its scale NaN.
void quantize(WeightType type, const float* input, int width, InputBlock* output,
              ptrdiff_t stride) {
  typedef int8_t Codes __attribute__((vector_size(kLanes)));
  int zero = 0, parts = 1;
  with_form(type, [&](auto form) { zero = form.kZero, parts = form.kParts; });
  for (int first = 0; first < width; first += kBlockSize, input += kBlockSize) {
    InputBlock& block = output[first / kBlockSize * stride];
    float sizes[kBlockSize];
    for (int i = 0; i < kBlockSize; i += kLanes) store(sizes + i, magnitude(load(input + i)));
    const float top = greater(top_of(sizes, 0, kBlockSize), 1e-30f), factor = 127 / top;
    float halves[2];
    for (int half = 0; half < 2; ++half) {
      halves[half] = sum_over(half * kSumWidth, (half + 1) * kSumWidth, [&](int i) {
        const Vec shifted = load(input + i) * factor + kMagic;  // Its low byte is the code.
        store(block.codes + i, low_bytes<Codes>((Bits)shifted));
        return shifted - kMagic;
      });
    }
    const float total = halves[0] + halves[1];
    block.scale = top * (1.0f / 127) + total * 0;
    for (int part = 0; part < 2; ++part) {
      const float sum = parts == 2 ? halves[part] : total;
      store(block.terms + part, zero ? kMagic - zero * sum : sum);
    }
  }
}

}  // namespace
}  // namespace kvgrove
