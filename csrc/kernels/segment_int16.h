// The sums of a tile of queries over one segment, in the int16 family.
//
// A query's weights are rounded so that they add up to less than 2^16. Its sum over all values is
// then one whole number, the same in any order, and a slot that it cannot see has the weight zero.
#pragma once

#include "int16.h"
#include "pages.h"

namespace kvgrove {
namespace {

constexpr float kWeightsTotal = 32750;
constexpr int kWeightStride = kSegmentSize + 32, kQueryStride = kMaxHeadDim + 96;

// segment_floats.h describes its use.
class SegmentSums {
 public:
  SegmentSums(const Attention& a, int kv_head, const View* views, float* states)
      : a_(a),
        kv_head_(kv_head),
        stride_(a.padded_dim + kStateExtra),
        views_(views),
        states_(states) {}

  // Copies them to rows of a fixed stride, which a tile reaches from one register.
  KVGROVE_INLINE void take_queries(const float* queries, int count) {
    const int dim = a_.padded_dim;
    for (int i = 0; i < count; ++i, queries += dim) {
      for (int d = 0; d < dim; d += 2 * kLanes) store(queries_[i] + d, load(queries + d / 2));
      query_scales_[i] = queries[dim / 2];
      tops_[i] = splat(-kInfinity);
    }
  }

  template <int kRows>
  __attribute__((noinline)) void score(int first, const uint16_t* keys, int page, Lookahead ahead) {
    constexpr int kColumns = tile_columns(kRows);
    const int dim = a_.padded_dim;
    float* out = scores_[first] + page * kPageSize;
    Vec* tops = tops_ + first;
    for (int slot = 0; slot < kPageSize; slot += kColumns) {
      WholeTile<kRows, kColumns / kLanes> tile{};
      tile.add(queries_[first], kQueryStride, keys + slot * 2, dim, ahead);
      Vec scales[kColumns / kLanes], top;
      KVGROVE_UNROLL
      for (int i = 0; i < kColumns; i += kLanes)
        scales[i / kLanes] = load_scales(exponents_of(keys, dim) + slot + i);
      tile.each([&](int row, int i, Bits whole) KVGROVE_INLINED {
        const Vec scores = to_floats((Ints)whole) * scales[i / kLanes];
        store(out + row * kScoreStride + slot + i, scores);
        top = greater(scores, i == 0 ? tops[row] : top);
        if (i + kLanes == kColumns) tops[row] = top;
      });
    }
  }

  // Each stage takes all queries, so that one's wait for a sum along its row hides behind the next.
  KVGROVE_INLINE void weigh(int count, bool uniform) {
    if (uniform) {
      weigh_slots<true>(count);
    } else {
      weigh_slots<false>(count);
    }
  }

  // A run that is `alone` has no other tile to fetch the next segment's keys for it.
  void add(Range run, Range pages, bool uniform, bool alone) {
    with_rows(run.end - run.begin, [&](auto count) {
      if (alone) {
        add_values<count.value, Lookahead>(run.begin, pages, uniform);
      } else {
        add_values<count.value, NoLookahead>(run.begin, pages, uniform);
      }
    });
  }

  KVGROVE_INLINE void finish(int count, bool uniform) {
    for (int i = 0; i < count && !uniform; ++i) {
      float* state = states_ + i * stride_;
      for (int d = 0; d < a_.padded_dim && views_[i].pages; d += kLanes) {
        store(state + d, to_floats(load<Ints>(state + d)) * weight_scales_[i]);
      }
    }
  }

 private:
  template <bool kUniform>
  __attribute__((noinline)) void weigh_slots(int count) {
    // Calls body(query, first slot, end) on whole pages.
    const auto each = [&](auto body) KVGROVE_INLINED {
      for (int i = 0; i < count; ++i) {
        const Range slots = kUniform ? Range{0, kSegmentSize} : views_[i].slots;
        if (slots.begin >= slots.end) continue;
        body(i, slots.begin / kPageSize * kPageSize, round_up(slots.end, kPageSize));
      }
    };
    float tops[kTileRows], floors[kTileRows], factors[kTileRows];
    if (!kUniform) {
      each([&](int i, int begin, int end) {
        mask(scores_[i], views_[i].slots, begin, end, -kInfinity);
        for (int d = 0; d < a_.padded_dim; d += kLanes) store(states_ + i * stride_ + d, Vec{});
      });
    }
    each([&](int i, int begin, int end) {
      tops[i] = kUniform ? top_lane(tops_[i]) : top_of(scores_[i], begin, end);
      floors[i] = -60 / query_scales_[i];
    });
    Totals totals[kTileRows];
    each([&](int i, int begin, int end) {
      if (i == 0 || !(kUniform || same(views_[i], views_[i - 1]))) {
        gather_value_scales(views_[i], begin, end);
      }
      // Fewer than four vectors side by side wait for each other.
      constexpr int kVecs = kUniform && kLanes == 16 ? 4 : kPageSize / kLanes;
      totals[i] = raise<kVecs>(scores_[i], {begin, end}, tops[i], floors[i], query_scales_[i]);
    });
    each([&](int i, int, int) {
      const auto plus = [](auto a, auto b) { return a + b; };
      const float scaled = reduce(totals[i].scaled, plus);
      factors[i] = kWeightsTotal / scaled;
      weight_scales_[i] = scaled * (1 / kWeightsTotal);
      float* extra = states_ + i * stride_ + a_.padded_dim;
      extra[0] = tops[i] * query_scales_[i];
      extra[1] = reduce(totals[i].plain, plus);
    });
    each([&](int i, int begin, int end) {
      const Vec factor = splat(factors[i]);
      for (int page = begin; page < end; page += kPageSize) {
        KVGROVE_UNROLL
        for (int slot = 0; slot < kPageSize / 2; slot += kLanes) {
          const float* low = scores_[i] + page + slot;
          store(weights_[i] + page + 2 * slot,
                pair_up(to_int16(load(low), factor), to_int16(load(low + kPageSize / 2), factor)));
        }
      }
    });
  }

  static KVGROVE_INLINE bool same(const View& a, const View& b) {
    return a.pages == b.pages && a.slots.begin == b.slots.begin && a.slots.end == b.slots.end;
  }

  static KVGROVE_INLINE void mask(float* row, Range seen, int begin, int end, float filler) {
    for (int slot = begin; slot < seen.begin; ++slot) row[slot] = filler;
    for (int slot = seen.end; slot < end; ++slot) row[slot] = filler;
  }

  struct Totals {
    Vec plain[kSumVecs], scaled[kSumVecs];
  };

  // Replaces each score by 2^((score - top) * scale), times the scale of its values. A cubic is
  // within 8e-5 of the power, which is less than keys are rounded by.
  template <int kVecs>
  KVGROVE_INLINE Totals raise(float* scores, Range slots, float top, float floor,
                              float scale) const {
    const Vec shifter = splat(0x1.8p23f + 127);
    const auto each = [](auto body) KVGROVE_INLINED {
      KVGROVE_UNROLL
      for (int v = 0; v < kVecs; ++v) body(v);
    };
    Totals totals{};
#pragma GCC unroll 1
    for (int first = slots.begin; first < slots.end; first += kVecs * kLanes) {
      Vec xs[kVecs], shifted[kVecs], powers[kVecs];
      each([&](int v) { xs[v] = greater(splat(floor), load(scores + first + v * kLanes) - top); });
      each([&](int v) { shifted[v] = fused(xs[v], splat(scale), shifter); });
      each([&](int v) { xs[v] = fused(xs[v], splat(scale), shifter - shifted[v]); });
      each([&](int v) { powers[v] = fused(splat(0.0551716685f), xs[v], splat(0.242611125f)); });
      each([&](int v) { powers[v] = fused(powers[v], xs[v], splat(0.693260968f)); });
      each([&](int v) { powers[v] = fused(powers[v], xs[v], splat(0.999928057f)); });
      each([&](int v) { powers[v] *= (Vec)((Bits)shifted[v] << 23); });
      each([&](int v) {
        totals.plain[v % kSumVecs] += powers[v];
        const Vec scaled = powers[v] * load(value_scales_ + first + v * kLanes);
        totals.scaled[v % kSumVecs] += scaled;
        store(scores + first + v * kLanes, scaled);
      });
    }
    return totals;
  }

  KVGROVE_INLINE void gather_value_scales(const View& view, int begin, int end) {
    for (int page = begin; page < end; page += kPageSize) {
      const uint16_t* head = keys_of(a_, view.pages[page / kPageSize], kv_head_);
      KVGROVE_UNROLL
      for (int slot = 0; slot < kPageSize; slot += kLanes) {
        store(value_scales_ + page + slot,
              load_scales(exponents_of(head, a_.padded_dim) + kPageSize + slot));
      }
    }
    mask(value_scales_, view.slots, begin, end, 0);
  }

  // Unless this is the `only` run, a state holds whole numbers until `finish`.
  template <int kRows, class Ahead>
  __attribute__((noinline)) void add_values(int first, Range pages, bool only) {
    constexpr int kColumns = tile_columns(kRows);
    const int dim = a_.padded_dim, stride = stride_;
    const View view = views_[first];
    const uint16_t *heads[kSegmentPages], *later[kSegmentPages];
    for (int page = pages.begin; page < pages.end; ++page) {
      heads[page] = keys_of(a_, view.pages[page], kv_head_);
      const int next = page + kSegmentPages < view.pages_left ? page + kSegmentPages : page;
      later[page] = keys_of(a_, view.pages[next], kv_head_);
      if constexpr (Ahead::kFetches) __builtin_prefetch(exponents_of(later[page], dim));
    }
    for (int column = 0; column < dim; column += kColumns) {
      const int inside = column % kPanelWidth;
      const int offset = (dim + column - inside) * kPageSize + inside * 2;
      float* states = states_ + first * stride + column;
      WholeTile<kRows, kColumns / kLanes> tile;
      tile.each([&](int row, int i, Bits& whole) KVGROVE_INLINED {
        whole = only ? Bits{} : load<Bits>(states + row * stride + i);
      });
      for (int page = pages.begin; page < pages.end; ++page) {
        Ahead ahead{reinterpret_cast<uintptr_t>(later[page] + column * kPageSize), kColumns * 4};
        tile.add(weights_[first] + page * kPageSize, kWeightStride, heads[page] + offset, kPageSize,
                 ahead);
      }
      tile.each([&](int row, int i, Bits whole) KVGROVE_INLINED {
        const Vec value = only ? to_floats((Ints)whole) * weight_scales_[first + row] : (Vec)whole;
        store(states + row * stride + i, value);
      });
    }
  }

  alignas(64) float scores_[kTileRows][kScoreStride];
  alignas(64) int16_t weights_[kTileRows][kWeightStride];
  alignas(64) int16_t queries_[kTileRows][kQueryStride];
  Vec tops_[kTileRows];  // Of all scores in each lane, hidden slots included.
  alignas(64) float value_scales_[kSegmentSize];  // Zero for slots that the last query cannot see.
  float query_scales_[kTileRows], weight_scales_[kTileRows];
  const Attention& a_;
  const int kv_head_, stride_;
  const View* views_;
  float* states_;
};

}  // namespace
}  // namespace kvgrove
