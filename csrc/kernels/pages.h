// How queries, keys and values are rounded and laid out.
//
// One head of a page is its keys, as one panel of positions, and then its values, as panels of
// dimensions. The int16 family ends it with the float exponent of each key's scale, a byte each,
// and then those of the values.
#pragma once

#include "tile.h"

namespace kvgrove {
namespace {

// Most that a key's or value's code may be, as powers of two, and what all of a query's may add up
// to. Rounding may add half to each of the query's.
constexpr int kKeyBits = 13, kValueBits = 15;
constexpr float kQueryTotal = (1 << (31 - kKeyBits)) - kMaxHeadDim / 2;

constexpr int kKvStep = kFamily == Family::kPortable ? 1 : 2;

// Where (k, column) lies in a panel of keys or values.
constexpr int panel_index(int k, int column) {
  return (k - k % kKvStep) * kPanelWidth + column * kKvStep + k % kKvStep;
}

// In int16, a slot's values pair up with those half a page on, as do two vectors of their weights.
constexpr int value_row(int slot) {
  return kInt16Dots ? slot % (kPageSize / 2) * 2 + slot / (kPageSize / 2) : slot;
}

KVGROVE_INLINE uint16_t* keys_of(const Attention& a, int page, int kv_head) {
  return a.pool + page * a.page_stride + kv_head * a.head_stride;
}

KVGROVE_INLINE const uint8_t* exponents_of(const uint16_t* head, int padded_dim) {
  return reinterpret_cast<const uint8_t*>(head + 2 * kPageSize * padded_dim);
}

KVGROVE_INLINE Vec load_scales(const uint8_t* exponents) {
  return (Vec)(load_bytes(exponents) << 23);
}

KVGROVE_INLINE float* query_at(const Attention& a, int kv_head, int query) {
  return a.queries + (kv_head * a.queries_per_head + query) * a.padded_dim;
}

// Null unless the layer's keys are centered.
KVGROVE_INLINE const float* center_of(const Attention& a, int kv_head, int segment) {
  if (!kInt16Dots || a.centered_segments == 0) return nullptr;
  const ptrdiff_t entry = lesser(segment, a.centered_segments - 1);
  return a.key_centers + (entry * a.kv_heads + kv_head) * a.padded_dim;
}

// What each score of an int16 query lacks, where the keys lack `center`.
KVGROVE_INLINE float center_score(const float* query, const float* center, int dim) {
  const auto* codes = reinterpret_cast<const uint16_t*>(query);
  return load<float>(codes + dim) * sum_over(0, dim, [&](int i) {
           const Bits words = __builtin_convertvector(load<Halves>(codes + i), Bits);
           return to_floats(low_int16(words)) * load(center + i);
         });
}

// Replaces f16 by int16 codes below 2^bits, and returns their scale's exponent. Each scale * code
// is an f16 again, and the largest is unchanged, so they lead to the same codes once more.
KVGROVE_INLINE uint8_t encode(uint16_t* row, int count, int bits) {
  uint16_t top = 1;
  for (int i = 0; i < count; ++i) top = greater<uint16_t>(top, row[i] & 0x7fff);
  if (top >= 0x7c00) {  // These zeros times an infinite scale are NaN.
    for (int i = 0; i < count; ++i) row[i] = 0;
    return 255;
  }
  const int exponent = greater(top >> 10, 1) + 113 - bits;
  const Vec factor = (Vec)splat_bits((254 - exponent) << 23);
  for (int i = 0; i < count; i += kLanes)
    store(row + i, low_halves(to_int16(load_f16(row + i), factor)));
  return exponent;
}

KVGROVE_INLINE void decode(uint16_t* row, int count, uint32_t exponent) {
  const Vec scale = (Vec)splat_bits(exponent << 23);
  for (int i = 0; i < count; i += kLanes) {
    const Bits codes = __builtin_convertvector(load<Halves>(row + i), Bits);
    store(row + i, to_f16(to_floats(low_int16(codes)) * scale));
  }
}

// One token of one head, padded with zeros.
struct Token {
  alignas(64) uint16_t key[kMaxHeadDim], value[kMaxHeadDim];

  // Calls body(ours, the page's, how many) for each piece.
  template <class Head, class Body>
  KVGROVE_INLINE void for_pieces(Head* head, int dim, int slot, Body body) {
    for (int i = 0; i < dim; i += kKvStep) body(key + i, head + panel_index(i, slot), kKvStep);
    for (int first = 0; first < dim; first += kPanelWidth) {
      Head* values = head + (dim + first) * kPageSize + panel_index(value_row(slot), 0);
      KVGROVE_UNROLL
      for (int i = 0; i < kPanelWidth; ++i) body(value + first + i, values + i * kKvStep, 1);
    }
  }

  void write(uint16_t* head, int dim, int slot) {
    if constexpr (kInt16Dots) {
      auto* exponents = const_cast<uint8_t*>(exponents_of(head, dim));
      exponents[slot] = encode(key, dim, kKeyBits);
      exponents[kPageSize + slot] = encode(value, dim, kValueBits);
    }
    for_pieces(head, dim, slot, [](const uint16_t* own, uint16_t* stored, int count) {
      __builtin_memcpy(stored, own, count * sizeof *own);
    });
  }

  void read(const uint16_t* head, int dim, int slot) {
    for_pieces(head, dim, slot, [](uint16_t* own, const uint16_t* stored, int count) {
      __builtin_memcpy(own, stored, count * sizeof *own);
    });
    if constexpr (kInt16Dots) {
      decode(key, dim, exponents_of(head, dim)[slot]);
      decode(value, dim, exponents_of(head, dim)[kPageSize + slot]);
    }
  }
};

void read_slots(const uint16_t* head, const Slots& slots) {
  Token token;
  for (int i = 0; i < slots.range.end - slots.range.begin; ++i) {
    token.read(head, round_up(slots.head_dim, kPanelWidth), slots.range.begin + i);
    __builtin_memcpy(slots.keys + i * slots.stride, token.key, slots.head_dim * sizeof(uint16_t));
    __builtin_memcpy(slots.values + i * slots.stride, token.value,
                     slots.head_dim * sizeof(uint16_t));
  }
}

void write_slots(uint16_t* head, const Slots& slots) {
  Token token{};
  for (int i = 0; i < slots.range.end - slots.range.begin; ++i) {
    __builtin_memcpy(token.key, slots.keys + i * slots.stride, slots.head_dim * sizeof(uint16_t));
    __builtin_memcpy(token.value, slots.values + i * slots.stride,
                     slots.head_dim * sizeof(uint16_t));
    token.write(head, round_up(slots.head_dim, kPanelWidth), slots.range.begin + i);
  }
}

void rotate_head(const Attention& a, const float* head, const float* cos_sin, int rotary_dim,
                 float* __restrict out) {
  const int half = rotary_dim / 2;
  for (int i = 0; i < half; ++i) {
    out[i] = head[i] * cos_sin[i] - head[half + i] * cos_sin[half + i];
    out[half + i] = head[half + i] * cos_sin[i] + head[i] * cos_sin[half + i];
  }
  for (int i = rotary_dim; i < a.head_dim; ++i) out[i] = head[i];
  for (int i = a.head_dim; i < a.padded_dim; ++i) out[i] = 0;
}

KVGROVE_INLINE void store_query(float* head, int dim, float scale, float* query) {
  if constexpr (kInt16Dots) {
    float sizes[kMaxHeadDim];
    const float total = sum_over(0, dim, [&](int i) {
      store(head + i, load(head + i) * scale);
      store(sizes + i, magnitude(load(head + i)));
      return load(sizes + i);
    });
    const float unit =
        greater(top_of(sizes, 0, dim) * (1.0f / 32766), total * (1 / kQueryTotal) + 1e-30f);
    auto* codes = reinterpret_cast<uint16_t*>(query);
    for (int i = 0; i < dim; i += kLanes)
      store(codes + i, low_halves(to_int16(load(head + i), splat(1 / unit))));
    store(codes + dim, unit);
  } else {
    for (int i = 0; i < dim; i += kLanes) store(query + i, load(head + i) * scale);
  }
}

void store_row(const Attention& a, int row, const Heads& heads) {
  float head[kMaxHeadDim];
  for (int h = 0; h < a.kv_heads * a.group; ++h) {
    rotate_head(a, heads.queries + h * a.head_dim, heads.cos_sin, a.rotary_dim, head);
    store_query(head, a.padded_dim, heads.scale * kLog2E,
                query_at(a, h / a.group, row * a.group + h % a.group));
  }
  const Row& place = a.rows[row];
  if (!place.writes || !heads.keys) return;
  const auto round_head = [&](uint16_t* rounded) {
    for (int i = 0; i < a.padded_dim; i += kLanes) store(rounded + i, to_f16(load(head + i)));
  };
  for (int h = 0; h < a.kv_heads; ++h) {
    Token token;
    rotate_head(a, heads.keys + h * a.head_dim, heads.cos_sin, a.rotary_dim, head);
    if (const float* center = center_of(a, h, place.position / kSegmentSize)) {
      for (int i = 0; i < a.padded_dim; ++i) head[i] -= center[i];
    }
    round_head(token.key);
    rotate_head(a, heads.values + h * a.head_dim, heads.cos_sin, 0, head);
    round_head(token.value);
    token.write(keys_of(a, place.pages[place.position / kPageSize], h), a.padded_dim,
                place.position % kPageSize);
  }
}

constexpr int kSegmentPages = kSegmentSize / kPageSize;
constexpr int kScoreStride = kSegmentSize + 16;  // Off a power of two, to spread cache sets.

// What one query sees of a segment.
struct View {
  Range slots;           // May be empty.
  const int32_t* pages;  // Or null, if so.
  int pages_left;        // From this segment on.
};

}  // namespace
}  // namespace kvgrove
