// Attention over pages.
//
// Invariant: a query reduces each segment of absolute positions from an empty state, and merges
// the segments left to right. Queries that share a page go through the micro-kernel together,
// which groups reads and never splits a sum. A slot that a query cannot see never reaches one of
// its sums, as it may hold anything, NaN included.
#pragma once

#include "tile.h"

namespace kvgrove {
namespace {

#ifdef KVGROVE_BF16
using KvFormat = Bf16PairFormat;
#else
using KvFormat = F16Format;
#endif
using KvInput = KvFormat::Input;

constexpr int kKvStep = KvFormat::kStep;
constexpr int kSegmentPages = kSegmentSize / kPageSize;
constexpr int kScoreStride = kSegmentSize + 16;  // Off a power of two, to spread cache sets.

// Where (k, column) lies in a panel of keys or values.
constexpr int panel_index(int k, int column) {
  return (k - k % kKvStep) * kPanelWidth + column * kKvStep + k % kKvStep;
}

KVGROVE_INLINE uint16_t* keys_of(const Attention& a, int page, int kv_head) {
  return a.pool + page * a.page_stride + kv_head * 2 * kPageSize * a.padded_dim;
}

KVGROVE_INLINE KvInput* query_at(const Attention& a, int kv_head, int query) {
  return static_cast<KvInput*>(a.queries) + (kv_head * a.queries_per_head + query) * a.padded_dim;
}

void rotate_head(const Attention& a, const float* head, const float* angles, int rotary_dim,
                 float* __restrict out) {
  const int half = rotary_dim / 2;
  for (int i = 0; i < half; ++i) {
    out[i] = head[i] * angles[i] - head[half + i] * angles[half + i];
    out[half + i] = head[half + i] * angles[i] + head[i] * angles[half + i];
  }
  for (int i = rotary_dim; i < a.head_dim; ++i) out[i] = head[i];
  for (int i = a.head_dim; i < a.padded_dim; ++i) out[i] = 0;
}

void store_row(const Attention& a, int row, const float* qkv, const float* angles) {
  float head[kMaxHeadDim];
  for (int h = 0; h < a.kv_heads * a.group; ++h, qkv += a.head_dim) {
    rotate_head(a, qkv, angles, a.rotary_dim, head);
    KvInput* query = query_at(a, h / a.group, row * a.group + h % a.group);
    for (int i = 0; i < a.padded_dim; i += kLanes) {
      const Vec scaled = load(head + i) * (a.scale * kLog2E);
      kBf16Dots ? store(query + i, to_bf16(scaled)) : store(query + i, scaled);
    }
  }
  const Row& place = a.rows[row];
  if (!place.writes) return;
  uint16_t rounded[kMaxHeadDim];
  const auto round_head = [&](const float* from, int rotary_dim) {
    rotate_head(a, from, angles, rotary_dim, head);
    for (int i = 0; i < a.padded_dim; i += kLanes) {
      store(rounded + i, kBf16Dots ? to_bf16(load(head + i)) : to_f16(load(head + i)));
    }
  };
  const int slot = place.position % kPageSize;
  for (int h = 0; h < a.kv_heads; ++h, qkv += a.head_dim) {
    uint16_t* keys = keys_of(a, place.pages[place.position / kPageSize], h);
    round_head(qkv, a.rotary_dim);
    for (int i = 0; i < a.padded_dim; ++i) keys[panel_index(i, slot)] = rounded[i];
    round_head(qkv + a.kv_heads * a.head_dim, 0);
    for (int first = 0; first < a.padded_dim; first += kPanelWidth) {
      uint16_t* values = keys + (a.padded_dim + first) * kPageSize;
      for (int i = 0; i < kPanelWidth; ++i) values[panel_index(slot, i)] = rounded[first + i];
    }
  }
}

// The slots of `segment` that a row sees. May be empty.
KVGROVE_INLINE Range visible(const Attention& a, const Row& row, int segment) {
  const int end = row.position + 1 - segment * kSegmentSize;
  return {end > a.window ? end - a.window : 0, lesser(end, kSegmentSize)};
}

KVGROVE_INLINE Range segments_of(const Attention& a, const Row& row) {
  return {greater(0, row.position + 1 - a.window) / kSegmentSize, row.position / kSegmentSize + 1};
}

// Returns them as they were stored.
KVGROVE_INLINE Vec store_weights(KvInput* to, Vec weights) {
  if constexpr (!kBf16Dots) return store(to, weights), weights;
  const Bits rounded = ((Bits)weights + 0x8000u) >> 16;
  store(to, __builtin_convertvector(rounded, Halves));
  return low_bf16(rounded);
}

// Turns a row's scores into weights, and puts their top and total in `extra`.
KVGROVE_INLINE void softmax(float* scores, Range slots, KvInput* weights, float* extra) {
  const int begin = slots.begin / kSumWidth * kSumWidth, end = round_up(slots.end, kSumWidth);
  for (int i = begin; i < slots.begin; ++i) scores[i] = -kInfinity;
  for (int i = slots.end; i < end; ++i) scores[i] = -kInfinity;
  const float top = top_of(scores, begin, end);
  extra[0] = top;
  Vec totals[kSumVecs] = {};
  int done = begin;
  const auto take = [&](auto count) {
    for (; done + count.value * kLanes <= end; done += count.value * kLanes) {
      Vec run[count.value];
      KVGROVE_UNROLL
      for (int i = 0; i < count.value; ++i)
        run[i] = floored(load(scores + done + i * kLanes) - top);
      raise_two(run);
      KVGROVE_UNROLL
      for (int i = 0; i < count.value; ++i) {
        totals[i % kSumVecs] += store_weights(weights + done + i * kLanes, run[i]);
      }
    }
  };
  take(Count<4>{});
  take(Count<kSumVecs>{});
  extra[1] = reduce(totals, [](auto a, auto b) { return a + b; });
}

// Adds weights[kRows][slots] times the values of `slots` to `states`. With bf16 pairs, an odd
// bound must be the end of what the rows see: a pair split in two would sum in another order.
template <class Format, int kRows>
__attribute__((noinline)) void add_values(const Attention& a, int kv_head, const int32_t* pages,
                                          Range slots, const KvInput* weights, float* states) {
  constexpr int kColumns = tile_columns(kRows);
  const int stride = a.padded_dim + kStateExtra;
  for (int column = 0; column < a.padded_dim; column += kColumns) {
    const int inside = column % kPanelWidth;
    const int offset = (a.padded_dim + column - inside) * kPageSize + inside * kKvStep;
    const auto values_at = [&](unsigned slot) {
      return keys_of(a, pages[slot / kPageSize], kv_head) + offset + slot % kPageSize * kPanelWidth;
    };
    Tile<kRows, kColumns / kLanes> tile(states + column, stride, true);
    int slot = slots.begin;
    if constexpr (Format::kStep == 2) {
      if (slot % 2)
        Format::add(tile, weights + slot - 1, kScoreStride, values_at(slot - 1), ~0xffffu);
      slot += slot % 2;
    }
    for (const int whole = slots.end - slots.end % kKvStep; slot < whole;) {
      const int end = lesser(whole, (slot / kPageSize + 1) * kPageSize);
      const uint16_t* values = values_at(slot);
#pragma GCC unroll 2
      for (; slot < end; slot += kKvStep, values += kKvStep * kPanelWidth) {
        Format::add(tile, weights + slot, kScoreStride, values);
      }
    }
    if constexpr (Format::kStep == 2) {
      if (slot < slots.end)
        Format::add(tile, weights + slot, kScoreStride, values_at(slot), 0xffffu);
    }
    tile.write(states + column, stride);
  }
}

// Up to kTileRows queries on one segment.
class SegmentTile {
 public:
  SegmentTile(const Attention& a, int kv_head, Range queries, int segment)
      : a_(a), kv_head_(kv_head), first_(queries.begin), count_(queries.end - queries.begin) {
    const Row* row = a.rows + first_ / a.group;
    pages_left_ = row->position / kPageSize + 1 - segment * kSegmentPages;
    for (int i = 0, head = first_ % a.group; i < count_; ++i, ++head) {
      if (head == a.group) ++row, head = 0;
      slots_[i] = visible(a, *row, segment);
      pages_[i] = sees_any(i) ? row->pages + segment * kSegmentPages : nullptr;
      uniform_ = uniform_ && slots_[i].begin == 0 && slots_[i].end == kSegmentSize &&
                 __builtin_memcmp(pages_[i], pages_[0], kSegmentPages * sizeof(int32_t)) == 0;
    }
  }

  bool sees_any(int i) const { return slots_[i].begin < slots_[i].end; }

  // Writes a state for each query that sees a slot. This is tile `index` of the `tiles` that take
  // the segment in turn.
  void reduce(float* states, int index, int tiles) {
    const int stride = a_.padded_dim + kStateExtra;
    for_runs([&](Range run, Range pages) { score_run(run, pages, index, tiles); });
    for (int i = 0; i < count_; ++i) {
      if (!sees_any(i)) continue;
      float* state = states + i * stride;
      for (int d = 0; d < a_.padded_dim; d += kLanes) store(state + d, Vec{});
      softmax(scores_[i], slots_[i], weights(i), state + a_.padded_dim);
    }
    for_runs([&](Range run, Range pages) { add_run(run, pages, states); });
  }

 private:
  // The page that query i reads at this index, or -1.
  int page_of(int i, int page) const {
    const bool seen = slots_[i].begin < (page + 1) * kPageSize && slots_[i].end > page * kPageSize;
    return seen && pages_[i] ? pages_[i][page] : -1;
  }

  // Calls body(queries, pages) on rectangles of shared pages, each query's from left to right.
  template <class Body>
  KVGROVE_INLINE void for_runs(Body body) const {
    if (uniform_) return body(Range{0, count_}, Range{0, kSegmentPages});
    int done[kTileRows] = {};
    for (int page = 0; page < kSegmentPages; ++page) {
      for (int begin = 0, end; begin < count_; begin = end) {
        end = begin + 1;
        const int id = done[begin] > page ? -1 : page_of(begin, page);
        if (id < 0) continue;
        while (end < count_ && done[end] <= page && page_of(end, page) == id) ++end;
        int stop = page + 1;
        while (stop < kSegmentPages && all_share({begin, end}, stop)) ++stop;
        for (int i = begin; i < end; ++i) done[i] = stop;
        body(Range{begin, end}, Range{page, stop});
      }
    }
  }

  bool all_share(Range run, int page) const {
    const int id = page_of(run.begin, page);
    for (int i = run.begin + 1; i < run.end; ++i) {
      if (page_of(i, page) != id) return false;
    }
    return id >= 0;
  }

  // While it scores a page, each tile fetches its share of that page in the next segment. A run
  // that no other tile will follow fetches the values that it needs next.
  void score_run(Range run, Range pages, unsigned index, unsigned tiles) {
    const int32_t* ids = pages_[run.begin];
    const KvInput* queries = query_at(a_, kv_head_, first_ + run.begin);
    const bool shared = tiles > 1 && run.end - run.begin == count_;
    with_rows(run.end - run.begin, [&](auto count) {
      constexpr unsigned kPasses = kPanelWidth / tile_columns(count.value);
      constexpr unsigned kStepBytes = 2 * kPageSize * sizeof(uint16_t) / kPasses;
      const unsigned half = kPageSize * a_.padded_dim * sizeof(uint16_t);
      const unsigned share = 2 * half / tiles * index,
                     share_step = (2 * kStepBytes + tiles - 1) / tiles;
      for (int page = pages.begin; page < pages.end; ++page) {
        const uint16_t* keys = keys_of(a_, ids[page], kv_head_);
        Lookahead ahead{reinterpret_cast<uintptr_t>(keys) + half, kStepBytes};
        if (shared && page + kSegmentPages < pages_left_) {
          const uint16_t* later = keys_of(a_, ids[page + kSegmentPages], kv_head_);
          ahead = {reinterpret_cast<uintptr_t>(later) + share, share_step};
        }
        multiply_panel<KvFormat, count.value>(queries, a_.padded_dim, keys, a_.padded_dim,
                                              scores_[run.begin] + page * kPageSize, kScoreStride,
                                              false, ahead);
      }
    });
  }

  // Takes the slots that the whole run sees as one tile, and the ragged ends query by query.
  void add_run(Range run, Range pages, float* states) {
    const int stride = a_.padded_dim + kStateExtra;
    const auto add = [&](int i, int rows, Range slots) {
      if (slots.begin >= slots.end) return;
      with_rows(rows, [&](auto count) {
        add_values<KvFormat, count.value>(a_, kv_head_, pages_[i], slots, weights(i),
                                          states + i * stride);
      });
    };
    if (uniform_) return add(0, count_, {0, kSegmentSize});
    const Range bounds{pages.begin * kPageSize, pages.end * kPageSize};
    const auto own = [&](int i) {
      return Range{greater(bounds.begin, slots_[i].begin), lesser(bounds.end, slots_[i].end)};
    };
    Range common = bounds;
    for (int i = run.begin; i < run.end; ++i) {
      common = {greater(common.begin, own(i).begin), lesser(common.end, own(i).end)};
    }
    common = {round_up(common.begin, kKvStep), common.end - common.end % kKvStep};
    if (common.begin >= common.end) {
      for (int i = run.begin; i < run.end; ++i) add(i, 1, own(i));
      return;
    }
    for (int i = run.begin; i < run.end; ++i) add(i, 1, {own(i).begin, common.begin});
    add(run.begin, run.end - run.begin, common);
    for (int i = run.begin; i < run.end; ++i) add(i, 1, {common.end, own(i).end});
  }

#ifdef KVGROVE_BF16
  KvInput* weights(int i) { return &weights_[0][0] + i * kScoreStride; }
  alignas(64) uint16_t weights_[kTileRows][kScoreStride];
#else
  KvInput* weights(int i) { return &scores_[0][0] + i * kScoreStride; }
#endif
  alignas(64) float scores_[kTileRows][kScoreStride];
  const Attention& a_;
  const int kv_head_, first_, count_;
  bool uniform_ = true;  // All queries see all of the same pages, as is usual.
  int pages_left_;       // Of the first query, from this segment on.
  Range slots_[kTileRows];
  const int32_t* pages_[kTileRows];
};

KVGROVE_INLINE void merge_state(float* into, const float* next, int dim) {
  const float top = greater(into[dim], next[dim]);
  const Vec kept = decay(splat(into[dim] - top)), added = decay(splat(next[dim] - top));
  for (int i = 0; i < dim; i += kLanes) {
    store(into + i, fused(load(next + i), added, load(into + i) * kept));
  }
  into[dim] = top;
  into[dim + 1] = next[dim + 1] * added[0] + into[dim + 1] * kept[0];
}

void write_output(const Attention& a, int kv_head, int query, const float* state) {
  const int head = kv_head * a.group + query % a.group;
  float* __restrict out = a.output + query / a.group * a.output_stride + head * a.head_dim;
  const float factor = 1 / state[a.padded_dim + 1];
  for (int i = 0; i < a.head_dim; ++i) out[i] = state[i] * factor;
}

// Calls body(tile's queries, its index, the number of tiles).
template <class Body>
KVGROVE_INLINE void for_tiles(Range queries, Body body) {
  const int tiles = tile_count(queries.end - queries.begin);
  for (int begin = queries.begin, index = 0, rows; begin < queries.end; begin += rows, ++index) {
    rows = next_tile_rows(queries.end - begin);
    body(Range{begin, begin + rows}, index, tiles);
  }
}

void attend(const Attention& a, int kv_head, Range queries, float* scratch) {
  const int stride = a.padded_dim + kStateExtra;
  Range segments = segments_of(a, a.rows[queries.begin / a.group]);
  for (int row = queries.begin / a.group; row * a.group < queries.end; ++row) {
    const Range own = segments_of(a, a.rows[row]);
    segments = {lesser(segments.begin, own.begin), greater(segments.end, own.end)};
  }
  alignas(64) float states[kTileRows * (kMaxHeadDim + kStateExtra)];
  bool started[kMaxBlockRows] = {};
  // Segments are the outer loop, so a shared page comes from memory once for the whole block.
  for (int segment = segments.begin; segment < segments.end; ++segment) {
    for_tiles(queries, [&](Range part, int index, int tiles) {
      SegmentTile tile(a, kv_head, part, segment);
      tile.reduce(states, index, tiles);
      for (int i = 0; i < part.end - part.begin; ++i) {
        if (!tile.sees_any(i)) continue;
        const int own = part.begin - queries.begin + i;
        if (started[own]) {
          merge_state(scratch + own * stride, states + i * stride, a.padded_dim);
        } else {
          __builtin_memcpy(scratch + own * stride, states + i * stride, stride * sizeof(float));
        }
        started[own] = true;
      }
    });
  }
  for (int query = queries.begin; query < queries.end; ++query) {
    write_output(a, kv_head, query, scratch + (query - queries.begin) * stride);
  }
}

void attend_segment(const Attention& a, int kv_head, Range queries, int segment, float* states) {
  for_tiles(queries, [&](Range part, int index, int tiles) {
    SegmentTile tile(a, kv_head, part, segment);
    tile.reduce(states + part.begin * (a.padded_dim + kStateExtra), index, tiles);
  });
}

void merge_segments(const Attention& a, int kv_head, Range queries, float* states,
                    ptrdiff_t segment_stride) {
  for (int query = queries.begin; query < queries.end; ++query) {
    const Range segments = segments_of(a, a.rows[query / a.group]);
    float* own = states + query * (a.padded_dim + kStateExtra);
    float* merged = own + segments.begin * segment_stride;
    for (int segment = segments.begin + 1; segment < segments.end; ++segment) {
      merge_state(merged, own + segment * segment_stride, a.padded_dim);
    }
    write_output(a, kv_head, query, merged);
  }
}

}  // namespace
}  // namespace kvgrove
