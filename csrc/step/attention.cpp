// Stores a layer's keys and values, and shares its attention out among the threads.
#include "../scalar.h"
#include "step.h"

namespace kvgrove {
namespace {

constexpr int kBlockQueries = 96;
constexpr size_t kMaxStateFloats = 8 << 20;
static_assert(kBlockQueries <= kMaxBlockRows);

// The size, from half a block to a whole one, that leaves threads least idle at the end. Where even
// `splits` tasks for each block are too few for the threads, the blocks get smaller still.
Blocks query_blocks(int queries, int kv_heads, int splits, int threads) {
  const auto tasks = [&](const Blocks& blocks) { return int64_t{blocks.count()} * kv_heads; };
  const auto longest_share = [&](const Blocks& blocks) {
    return divide_up<int64_t>(tasks(blocks), threads) * blocks.size;
  };
  Blocks best(queries, kBlockQueries, kTileMultiple);
  if (threads == 1) return best;
  if (tasks(best) < kTasksPerThread * threads) {
    while (best.size > kTileMultiple && tasks(best) * splits < 4 * (threads - 1)) {
      best = Blocks(queries, best.size / 2, kTileMultiple);
    }
    // Less than a tile reads a page more often, so it is only for threads that would have nothing.
    while (best.size > 1 && tasks(best) * splits < threads)
      best = Blocks(queries, best.size / 2, 1);
    return best;
  }
  for (int limit = kBlockQueries; limit >= kBlockQueries / 2; limit -= kTileMultiple) {
    const Blocks other(queries, limit, kTileMultiple);
    if (longest_share(other) <= longest_share(best)) best = other;
  }
  return best;
}

float query_scale(const AttendOp& op, int position) {
  if (position < op.period || op.growth == 0) return op.scale;
  return static_cast<float>(op.scale * (1 + op.growth * logarithm(1 + position / op.period)));
}

}  // namespace

void Step::run(const AttendOp& op) {
  const KvShape& kv = program_.kv_[op.layer];
  const int heads = op.queries.size / kv.head_dim, group = heads / kv.heads;
  const bool turns = op.rotary != kNoBuffer;
  use_page_table(kv.windowed ? batch_.window_pages : batch_.pages);
  const Attention attention{rows_.data(),
                            (kv.windowed ? batch_.window_pool : batch_.pool).data + kv.offset,
                            program_.page_size(kv.windowed),
                            kv.head_size(),
                            work(0, rows_.size() * heads * kv.padded_dim()),
                            ptrdiff_t{row_count()} * group,
                            kv.heads,
                            group,
                            kv.head_dim,
                            kv.padded_dim(),
                            turns ? width(op.rotary) : 0,
                            op.window,
                            op.sinks.empty() ? nullptr : op.sinks.data(),
                            row_of(op.output, 0),
                            stride(op.output),
                            op.key_centers.data(),
                            static_cast<int>(op.key_centers.size() / (kv.heads * kv.padded_dim()))};
  for_rows(8, [&](int row) {
    kernels_.store_row(
        attention, row,
        {row_of(op.queries, row), op.keys ? row_of(*op.keys, row) : nullptr,
         op.values ? row_of(*op.values, row) : nullptr, turns ? row_of(op.rotary, row) : nullptr,
         query_scale(op, rows_[row].position)});
  });
  if (last_with_state_) {
    narrow_queries(attention);
    narrow();
  }
  if (!rows_.empty()) attend(attention);
}

// Both tables have the same shape, so each row keeps its offset.
void Step::use_page_table(const std::vector<int32_t>& table) {
  if (table.data() == page_table_) return;
  for (Row& row : rows_) row.pages = table.data() + (row.pages - page_table_);
  page_table_ = table.data();
}

void Step::narrow_queries(const Attention& attention) {
  const size_t row = size_t{1} * attention.group * attention.padded_dim;
  for (int head = 0; head < attention.kv_heads; ++head) {
    float* queries = attention.queries + head * attention.queries_per_head * attention.padded_dim;
    for (size_t to = 0; to < wanted_.size(); ++to) {
      std::memmove(queries + to * row, queries + wanted_[to] * row, row * sizeof(float));
    }
  }
}

void Step::attend(const Attention& attention) {
  int last_position = 0;
  for (const Row& row : rows_) last_position = std::max(last_position, row.position);
  const int segments = last_position / kSegmentSize + 1;
  const int count = row_count() * attention.group;
  const size_t segment_floats = size_t{1} * count * (attention.padded_dim + kStateExtra);
  const size_t head_floats = segment_floats * segments;
  // Threads may share one query's segments, if there is room for what each leaves.
  const int splits = head_floats * attention.kv_heads <= kMaxStateFloats ? segments : 1;
  const Blocks queries = query_blocks(count, attention.kv_heads, splits, workers_.threads());
  const int blocks = queries.count() * attention.kv_heads;
  const auto head_of = [&](int block) { return block / queries.count(); };
  const auto queries_of = [&](int block) { return queries[block % queries.count()]; };
  const auto attend_whole = [&](int block, float* scratch) {
    kernels_.attend(attention, head_of(block), queries_of(block), scratch);
  };
  const int threads = workers_.threads();
  if (threads == 1 || blocks >= kTasksPerThread * threads || splits == 1) {
    return workers_.run(blocks, attend_whole);
  }
  // Merging afterwards is slower. So where each thread gets an equal run of blocks, only the last
  // of a run is split, for a faster thread to take from.
  const int run = blocks % threads == 0 ? blocks / threads : 1, run_tasks = run - 1 + segments;
  float* states = work(1, head_floats * attention.kv_heads);
  workers_.run(blocks / run * run_tasks, [&](int task, float* scratch) {
    const int index = task % run_tasks, segment = index - (run - 1);
    const int block = task / run_tasks * run + std::min(index, run - 1);
    if (segment < 0) return attend_whole(block, scratch);
    kernels_.attend_segment(attention, head_of(block), queries_of(block), segment,
                            states + head_of(block) * head_floats + segment * segment_floats);
  });
  workers_.run(blocks / run, [&](int task, float*) {
    const int block = task * run + run - 1;
    kernels_.merge_segments(attention, head_of(block), queries_of(block),
                            states + head_of(block) * head_floats, segment_floats);
  });
}

}  // namespace kvgrove
