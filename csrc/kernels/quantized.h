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

#include "winograd.h"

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
template <class Form, int kRows, int kVecs, class Block>
KVGROVE_INLINE void add_tile(const InputBlock* inputs, const Block* blocks, float* sums) {
  constexpr int kPartWords = kBlockWords / Form::kParts;
  // Where the start would cost an addition and take nothing off, converting gives the same sooner.
  constexpr bool kHasStart = Form::kZero || kHasByteDots;
  KVGROVE_UNROLL
  for (int part = 0; part < Form::kParts; ++part) {
    Ints dots[kRows][kVecs];
    for_cells<kRows, kVecs>([&](int row, int vec) KVGROVE_INLINED {
      if constexpr (std::is_same_v<Block, CrossedBlock>) {
        dots[row][vec] = (Ints)splat_word(inputs[row].starts + part) - blocks[vec].own[part];
      } else {
        const Bits term = splat_word(inputs[row].terms + part);
        dots[row][vec] = (Ints)(Form::kZero ? term : splat_bits(kHasStart ? kMagicBits : 0));
      }
    });
    dot_words<Form::kBits, kPartWords>(blocks, inputs, part * kPartWords, dots);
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
template <class Form, int kRows, int kVecs, class Block>
KVGROVE_INLINE void add_block(const InputBlock* inputs, ptrdiff_t stride, int rows,
                              const uint8_t* panel, int index, float* sums) {
  constexpr int kBytes = Form::kSuperBytes / Form::kBlocksPerSuper;
  constexpr int kShare = round_up(kBytes * kLanes / kPanelWidth, 64);
  const auto ahead = reinterpret_cast<uintptr_t>(panel) + size_t{kBytes} * index + Form::kLookahead;
  // Many rows of input outgrow the second-level cache, so they are fetched ahead. With few rows,
  // that would only delay the weights.
  const bool fetches_inputs = kVecs * kLanes == kPanelWidth && rows > 32;
  for (int column = 0; column < kPanelWidth; column += kVecs * kLanes) {
    Block blocks[kVecs];
    KVGROVE_UNROLL
    for (int vec = 0; vec < kVecs; ++vec) {
      KVGROVE_UNROLL
      for (int line = 0; line < kShare; line += 64) {
        prefetch(ahead + (column / kLanes + vec) * kShare + line);
      }
      make_ready<Form>(Form::unpack(panel, index, column + vec * kLanes), blocks[vec]);
    }
    const InputBlock *input = inputs, *end = inputs + rows;
    float* out = sums + column;
    for (; kRows > 1 && end - input >= kRows; input += kRows, out += kRows * kPanelWidth) {
      for (size_t at = 0; fetches_inputs && at < kRows * sizeof *input; at += 64) {
        prefetch(reinterpret_cast<uintptr_t>(input) + stride * sizeof *input + at);
      }
      add_tile<Form, kRows, kVecs>(input, blocks, out);
    }
    for (; input < end; ++input, out += kPanelWidth) {
      add_tile<Form, 1, kVecs>(input, blocks, out);
    }
  }
}

// sums[panels][rows][kPanelWidth] = the rows times the panels.
template <class Form, int kRows, int kVecs, class Block = WeightBlock>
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
    for (int panel = 0; panel < panels.count; ++panel) {
      add_block<Form, kRows, kVecs, Block>(inputs + index * stride, stride, count,
                                           weights + panel * panels.step * matrix.panel_bytes,
                                           index, sums + panel * count * kPanelWidth);
    }
  }
}

template <class Form>
void multiply_quantized(const Linear& linear, Range rows, Panels panels, float* sums) {
  const int count = rows.end - rows.begin;
  if constexpr (kHasWinograd && Form::kBits < 8) {
    if (count >= kWinogradRows) {
      return multiply_blocks<Form, 2, 2, CrossedBlock>(linear, rows, panels, sums);
    }
  }
  if (kDotTile.rows > 1 && count > kStreamingRows) {
    multiply_blocks<Form, kDotTile.rows, kDotTile.vecs>(linear, rows, panels, sums);
  } else {
    multiply_blocks<Form, 1, 1>(linear, rows, panels, sums);
  }
}

// The least scale that keeps a block's codes within the limits for weights of `bits` bits.
KVGROVE_INLINE float scale_of(const float* input, int bits) {
  typedef uint64_t Pairs __attribute__((vector_size(kLanes * 4)));
  // Rounding may add 1 to the sum of a pair.
  const float alone = 1.0f / input_limit(bits), together = limits_pairs(bits) ? 1.0f / 127 : 0;
  float least[kBlockSize];
  for (int i = 0; i < kBlockSize; i += kLanes) {
    const Vec x = load(input + i), swapped = (Vec)((Pairs)x << 32 | (Pairs)x >> 32);
    store(least + i, greater(magnitude(x) * alone, magnitude(x + swapped) * together));
  }
  return greater(top_of(least, 0, kBlockSize), 1e-32f);
}

// A term is where a dot product starts, or for weights with offsets the sum of the codes, as a
// float. A NaN or an infinity in a block makes its scale NaN.
void quantize(WeightType type, const float* input, int width, InputBlock* output,
              ptrdiff_t stride) {
  typedef int8_t Codes __attribute__((vector_size(kLanes)));
  int zero = 0, parts = 1, bits = 8;
  with_form(type, [&](auto form) { zero = form.kZero, parts = form.kParts, bits = form.kBits; });
  for (int first = 0; first < width; first += kBlockSize, input += kBlockSize) {
    InputBlock& block = output[first / kBlockSize * stride];
    prefetch(reinterpret_cast<uintptr_t>(&block) + 2 * sizeof block);  // For the rows that follow.
    const float scale = scale_of(input, bits), factor = 1 / scale;
    float halves[2];
    for (int half = 0; half < 2; ++half) {
      halves[half] = sum_over(half * kSumWidth, (half + 1) * kSumWidth, [&](int i) {
        const Vec shifted = load(input + i) * factor + kMagic;  // Its low byte is the code.
        store(block.codes + i, low_bytes<Codes>((Bits)shifted));
        return shifted - kMagic;
      });
    }
    const float total = halves[0] + halves[1];
    block.scale = scale + total * 0;
    for (int part = 0; part < 2; ++part) {
      const float sum = parts == 2 ? halves[part] : total, start = kMagic - zero * sum;
      store(block.terms + part, zero ? start : sum);
      store(block.starts + part, start);
    }
#if defined(KVGROVE_WINOGRAD)
    if (bits < 8) take_off_own(block, parts, input_limit(bits));
#endif
  }
}

}  // namespace
}  // namespace kvgrove
