// Attention over pages.
//
// Invariant: a query reduces each segment of absolute positions from an empty state, and merges
// the segments left to right. Queries that share a page go through the micro-kernel together,
// which groups reads and never splits a sum.
#pragma once

#ifdef KVGROVE_INT16
#include "segment_int16.h"
#else
#include "segment_floats.h"
#endif

namespace kvgrove {
namespace {

// The slots of `segment` that a row sees. May be empty.
KVGROVE_INLINE Range visible(const Attention& a, const Row& row, int segment) {
  const int end = row.position + 1 - segment * kSegmentSize;
  return {end > a.window ? end - a.window : 0, lesser(end, kSegmentSize)};
}

KVGROVE_INLINE Range segments_of(const Attention& a, const Row& row) {
  return {greater(0, row.position + 1 - a.window) / kSegmentSize, row.position / kSegmentSize + 1};
}

// Up to kTileRows queries on one segment.
class SegmentTile {
 public:
  SegmentTile(const Attention& a, int kv_head, Range queries, int segment)
      : a_(a),
        kv_head_(kv_head),
        segment_(segment),
        first_(queries.begin),
        count_(queries.end - queries.begin) {
    const Row* row = a.rows + first_ / a.group;
    for (int i = 0, head = first_ % a.group; i < count_; ++i, ++head) {
      if (head == a.group) ++row, head = 0;
      views_[i].slots = visible(a, *row, segment);
      views_[i].pages = sees_any(i) ? row->pages + segment * kSegmentPages : nullptr;
      views_[i].pages_left = row->position / kPageSize + 1 - segment * kSegmentPages;
      uniform_ = uniform_ && views_[i].slots.begin == 0 && views_[i].slots.end == kSegmentSize &&
                 (views_[i].pages == views_[0].pages ||
                  __builtin_memcmp(views_[i].pages, views_[0].pages,
                                   kSegmentPages * sizeof(int32_t)) == 0);
    }
  }

  bool sees_any(int i) const { return views_[i].slots.begin < views_[i].slots.end; }

  // Writes a state for each query that sees a slot. This is tile `index` of the `tiles` that take
  // the segment in turn.
  void reduce(float* states, int index, int tiles) {
    SegmentSums sums(a_, kv_head_, views_, states);
    sums.take_queries(query_at(a_, kv_head_, first_), count_);
    for_runs([&](Range run, Range pages) { score_run(sums, run, pages, index, tiles); });
    sums.weigh(count_, uniform_);
    for_runs(
        [&](Range run, Range pages) { sums.add(run, pages, uniform_, !is_shared(run, tiles)); });
    sums.finish(count_, uniform_);
    if (const float* center = center_of(a_, kv_head_, segment_)) raise_tops(states, center);
  }

 private:
  // A center adds the same to all of a query's scores, so the weights stay as they are.
  void raise_tops(float* states, const float* center) const {
    const int dim = a_.padded_dim;
    for (int i = 0; i < count_; ++i, states += dim + kStateExtra) {
      if (sees_any(i)) states[dim] += center_score(query_at(a_, kv_head_, first_ + i), center, dim);
    }
  }

  bool is_shared(Range run, int tiles) const { return tiles > 1 && run.end - run.begin == count_; }

  // The page that query i reads at this index, or -1.
  int page_of(int i, int page) const {
    const bool seen =
        views_[i].slots.begin < (page + 1) * kPageSize && views_[i].slots.end > page * kPageSize;
    return seen && views_[i].pages ? views_[i].pages[page] : -1;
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
  void score_run(SegmentSums& sums, Range run, Range pages, unsigned index, unsigned tiles) {
    const int32_t* ids = views_[run.begin].pages;
    const bool shared = is_shared(run, tiles);
    with_rows(run.end - run.begin, [&](auto count) {
      constexpr unsigned kPasses = kPanelWidth / tile_columns(count.value);
      constexpr unsigned kStepBytes = 2 * kPageSize * sizeof(uint16_t) / kPasses;
      const unsigned half = kPageSize * a_.padded_dim * sizeof(uint16_t);
      const unsigned share = 2 * half / tiles * index,
                     share_step = (2 * kStepBytes + tiles - 1) / tiles;
      for (int page = pages.begin; page < pages.end; ++page) {
        const uint16_t* keys = keys_of(a_, ids[page], kv_head_);
        Lookahead ahead{reinterpret_cast<uintptr_t>(keys) + half, kStepBytes};
        if (shared && page + kSegmentPages < views_[run.begin].pages_left) {
          const uint16_t* later = keys_of(a_, ids[page + kSegmentPages], kv_head_);
          ahead = {reinterpret_cast<uintptr_t>(later) + share, share_step};
          if (kInt16Dots) __builtin_prefetch(exponents_of(later, a_.padded_dim));
        }
        sums.score<count.value>(run.begin, keys, page, ahead);
      }
    });
  }

  const Attention& a_;
  const int kv_head_, segment_, first_, count_;
  bool uniform_ = true;  // All queries see all of the same pages, as is usual.
  View views_[kTileRows];
};

// Merges a state into each of up to kTileRows others. Their factors are computed side by side.
class Merges {
 public:
  void add(float* into, const float* next) {
    intos_[count_] = into;
    nexts_[count_++] = next;
  }

  KVGROVE_INLINE void run(int dim) const {
    constexpr int kRoom = round_up(2 * kTileRows, kLanes);
    float factors[kRoom] = {};  // For what is kept, and what is added.
    for (int i = 0; i < count_; ++i) {
      const float top = greater(intos_[i][dim], nexts_[i][dim]);
      factors[2 * i] = intos_[i][dim] - top;
      factors[2 * i + 1] = nexts_[i][dim] - top;
      intos_[i][dim] = top;
    }
    for (int i = 0; i < 2 * count_; i += kLanes) store(factors + i, decay(load(factors + i)));
    for (int i = 0; i < count_; ++i) {
      float* into = intos_[i];
      const float *next = nexts_[i], kept = factors[2 * i], added = factors[2 * i + 1];
      for (int d = 0; d < dim; d += kLanes) {
        store(into + d, fused(load(next + d), splat(added), load(into + d) * kept));
      }
      into[dim + 1] = next[dim + 1] * added + into[dim + 1] * kept;
    }
  }

 private:
  float* intos_[kTileRows];
  const float* nexts_[kTileRows];
  int count_ = 0;
};

void write_output(const Attention& a, int kv_head, int query, const float* state) {
  const int head = kv_head * a.group + query % a.group;
  float* __restrict out = a.output + query / a.group * a.output_stride + head * a.head_dim;
  float factor = 1 / state[a.padded_dim + 1];
  if (a.sinks) {
    const float own = state[a.padded_dim], sink = a.sinks[head] * kLog2E, top = greater(own, sink);
    const float kept = decay(splat(own - top))[0];
    factor = kept / (state[a.padded_dim + 1] * kept + decay(splat(sink - top))[0]);
  }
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
      Merges merges;
      for (int i = 0; i < part.end - part.begin; ++i) {
        if (!tile.sees_any(i)) continue;
        const int own = part.begin - queries.begin + i;
        if (started[own]) {
          merges.add(scratch + own * stride, states + i * stride);
        } else {
          __builtin_memcpy(scratch + own * stride, states + i * stride, stride * sizeof(float));
        }
        started[own] = true;
      }
      merges.run(a.padded_dim);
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
  const int stride = a.padded_dim + kStateExtra;
  for_tiles(queries, [&](Range part, int, int) {
    float* merged[kTileRows];
    int counts[kTileRows], most = 0;
    for (int query = part.begin, i = 0; query < part.end; ++query, ++i) {
      const Range segments = segments_of(a, a.rows[query / a.group]);
      merged[i] = states + query * stride + segments.begin * segment_stride;
      counts[i] = segments.end - segments.begin;
      most = greater(most, counts[i]);
    }
    for (int later = 1; later < most; ++later) {
      Merges merges;
      for (int i = 0; i < part.end - part.begin; ++i) {
        if (later < counts[i]) merges.add(merged[i], merged[i] + later * segment_stride);
      }
      merges.run(a.padded_dim);
    }
    for (int query = part.begin; query < part.end; ++query) {
      write_output(a, kv_head, query, merged[query - part.begin]);
    }
  });
}

}  // namespace
}  // namespace kvgrove
