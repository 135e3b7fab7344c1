// The sums of a tile of queries over one segment, in the portable family.
//
// A slot that a query cannot see never reaches one of its sums, as it may hold anything, NaN
// included.
#pragma once

#include "pages.h"

namespace kvgrove {
namespace {

// Turns a row's scores into weights in place, and puts their top and total in `extra`.
KVGROVE_INLINE void softmax(float* scores, Range slots, float* extra) {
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
        store(scores + done + i * kLanes, run[i]);
        totals[i % kSumVecs] += run[i];
      }
    }
  };
  take(Count<4>{});
  take(Count<kSumVecs>{});
  extra[1] = reduce(totals, [](auto a, auto b) { return a + b; });
}

// Adds weights[kRows][slots] times the values of `slots` to `states`.
template <int kRows>
__attribute__((noinline)) void add_values(const Attention& a, int kv_head, const int32_t* pages,
                                          Range slots, const float* weights, float* states) {
  constexpr int kColumns = tile_columns(kRows);
  const int stride = a.padded_dim + kStateExtra;
  for (int column = 0; column < a.padded_dim; column += kColumns) {
    const int inside = column % kPanelWidth;
    const int offset = (a.padded_dim + column - inside) * kPageSize + inside;
    const auto values_at = [&](unsigned slot) {
      return keys_of(a, pages[slot / kPageSize], kv_head) + offset + slot % kPageSize * kPanelWidth;
    };
    Tile<kRows, kColumns / kLanes> tile(states + column, stride, true);
    for (int slot = slots.begin; slot < slots.end;) {
      const int end = lesser(slots.end, (slot / kPageSize + 1) * kPageSize);
      const uint16_t* values = values_at(slot);
#pragma GCC unroll 2
      for (; slot < end; ++slot, values += kPanelWidth) {
        F16Format::add(tile, weights + slot, kScoreStride, values);
      }
    }
    tile.write(states + column, stride);
  }
}

// Its user gives it the queries, scores pages, weighs each query's scores, adds the values of
// pages, and finishes.
class SegmentSums {
 public:
  SegmentSums(const Attention& a, int kv_head, const View* views, float* states)
      : a_(a),
        kv_head_(kv_head),
        stride_(a.padded_dim + kStateExtra),
        views_(views),
        states_(states) {}

  void take_queries(const float* queries, int /*count*/) { queries_ = queries; }

  // Queries `first` and on, against the keys of the segment's page with this index.
  template <int kRows>
  KVGROVE_INLINE void score(int first, const uint16_t* keys, int page, Lookahead ahead) {
    const int dim = a_.padded_dim;
    multiply_panel<F16Format, kRows>(queries_ + first * dim, dim, keys, dim,
                                     scores_[first] + page * kPageSize, kScoreStride, false, ahead);
  }

  KVGROVE_INLINE void weigh(int count, bool /*uniform*/) {
    for (int i = 0; i < count; ++i) {
      if (!views_[i].pages) continue;
      for (int d = 0; d < a_.padded_dim; d += kLanes) store(states_ + i * stride_ + d, Vec{});
      softmax(scores_[i], views_[i].slots, states_ + i * stride_ + a_.padded_dim);
    }
  }

  // Takes the slots that the whole run sees as one tile, and the ragged ends query by query.
  void add(Range run, Range pages, bool uniform, bool /*alone*/) {
    const auto add = [&](int i, int rows, Range slots) {
      if (slots.begin >= slots.end) return;
      with_rows(rows, [&](auto count) {
        add_values<count.value>(a_, kv_head_, views_[i].pages, slots, weights(i),
                                states_ + i * stride_);
      });
    };
    if (uniform) return add(0, run.end, {0, kSegmentSize});
    const Range bounds{pages.begin * kPageSize, pages.end * kPageSize};
    const auto own = [&](int i) {
      return Range{greater(bounds.begin, views_[i].slots.begin),
                   lesser(bounds.end, views_[i].slots.end)};
    };
    Range common = bounds;
    for (int i = run.begin; i < run.end; ++i) {
      common = {greater(common.begin, own(i).begin), lesser(common.end, own(i).end)};
    }
    if (common.begin >= common.end) {
      for (int i = run.begin; i < run.end; ++i) add(i, 1, own(i));
      return;
    }
    for (int i = run.begin; i < run.end; ++i) add(i, 1, {own(i).begin, common.begin});
    add(run.begin, run.end - run.begin, common);
    for (int i = run.begin; i < run.end; ++i) add(i, 1, {common.end, own(i).end});
  }

  void finish(int /*count*/, bool /*uniform*/) {}

 private:
  const float* weights(int i) const { return &scores_[0][0] + i * kScoreStride; }

  alignas(64) float scores_[kTileRows][kScoreStride];
  const Attention& a_;
  const int kv_head_, stride_;
  const View* views_;
  const float* queries_ = nullptr;
  float* states_;
};

}  // namespace
}  // namespace kvgrove
