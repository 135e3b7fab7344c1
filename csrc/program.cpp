#include "program.h"

#include <unordered_map>

#include "step/step.h"

namespace kvgrove {
namespace {

constexpr int kMaxRows = 1 << 20;

}  // namespace

Program::Program(const Kernels& kernels, std::vector<int> widths, std::vector<KvShape> kv,
                 int64_t snapshot_size)
    : kernels_(kernels),
      widths_(std::move(widths)),
      kv_(std::move(kv)),
      snapshot_size_(snapshot_size) {
  for (int width : widths_) require(width > 0 && width <= kMaxWidth, "a width is out of range");
  require(snapshot_size >= 0 && snapshot_size <= int64_t{1} << 40, "a snapshot is too large");
  for (KvShape& shape : kv_) {
    require(shape.heads > 0 && shape.heads <= kMaxHeads && shape.head_dim > 0 &&
                shape.head_dim <= kMaxHeadDim,
            "the shape of keys and values is out of range");
    shape.scaled = kernels.family == Family::kInt16;
    shape.offset = page_sizes_[shape.windowed];
    page_sizes_[shape.windowed] += shape.heads * shape.head_size();
  }
}

void Program::add(Op op) {
  std::lock_guard lock(mutex_);
  require(logits_stride_ == 0, "no op may follow the logits");
  std::visit([this](auto& known) { check(known); }, op);
  ops_.push_back(std::move(op));
}

void Program::check(const Batch& batch) const {
  require(logits_stride_ > 0, "the program has no logits");
  require(!batch.tokens.empty() && batch.tokens.size() <= kMaxRows,
          "a batch's size is out of range");
  for (int32_t token : batch.tokens) {
    require(token >= 0 && token < token_limit_, "a token is out of range");
  }
  check_pages(batch.pages, batch.pool.size, false);
  check_pages(batch.window_pages, batch.window_pool.size, true);
  require(!page_size(true) || batch.window_pages.size() == batch.pages.size(),
          "the window pages do not match the pages");
  size_t tokens = 0, pages = 0, wanted = 0;
  for (const Span& span : batch.spans) {
    const int64_t end = int64_t{span.start} + span.count;
    require(span.start >= 0 && span.count > 0 && end <= position_limit_,
            "a position is out of range");
    require(span.wanted >= 0 && span.wanted <= span.count, "a span wants logits that it lacks");
    require(end <= int64_t{span.page_count} * kPageSize, "a page table is too short");
    tokens += span.count;
    pages += span.page_count;
    wanted += span.wanted;
  }
  require(tokens == batch.tokens.size() && pages == batch.pages.size(),
          "the spans do not add up to the batch");
  require(wanted * logits_stride_ == batch.logits.size, "the logits have the wrong size");
  for (int32_t tap : batch.taps) require(tap >= 0 && tap < tap_count_, "no such hidden state");
  require(wanted * batch.taps.size() * tap_width_ == batch.hidden.size,
          "the hidden states have the wrong size");
  if (snapshot_size_) check_slots(batch);
}

void Program::check_pages(const std::vector<int32_t>& pages, size_t pool_size,
                          bool windowed) const {
  const size_t pool_pages = page_size(windowed) ? pool_size / page_size(windowed) : SIZE_MAX;
  for (int32_t page : pages) {
    require(page >= 0 && static_cast<size_t>(page) < pool_pages, "a page is outside the pool");
  }
}

// Spans run side by side, so none may touch a slot that another writes.
void Program::check_slots(const Batch& batch) const {
  const int64_t slots = batch.snapshots.size / snapshot_size_;
  std::unordered_map<int32_t, const Span*> writers;
  for (const Span& span : batch.spans) {
    for (const Save& save : span.saves) {
      if (save.slot == kNoSlot) continue;
      require(save.slot >= 0 && save.slot < slots, "a snapshot is outside the pool");
      require(save.position > span.start && save.position <= span.start + span.count,
              "a snapshot's position is outside its span");
      require(writers.emplace(save.slot, &span).second, "a snapshot is written twice");
    }
  }
  for (const Span& span : batch.spans) {
    require(span.state_in >= kNoSlot && span.state_in < slots, "a snapshot is outside the pool");
    const auto writer = writers.find(span.state_in);
    require(writer == writers.end() || writer->second == &span,
            "a span reads a snapshot that another writes");
  }
}

// Calls body(where a head starts in the page, its slots).
template <class Body>
void Program::for_heads(size_t page_size, int first, const State& state, Body body) const {
  require(page_size == static_cast<size_t>(page_sizes_[state.windowed]),
          "a page has the wrong size");
  if (page_size == 0) return;
  size_t token_size = 0;
  for (const KvShape& kv : kv_) {
    if (kv.windowed == state.windowed) token_size += 2 * kv.heads * kv.head_dim;
  }
  const ptrdiff_t tokens = state.values.size / token_size;
  require(state.values.size % token_size == 0 && state.first >= 0 && state.count >= 0 &&
              state.first <= tokens - state.count,
          "the state has the wrong size");
  require(first >= 0 && first <= kPageSize - state.count, "the state does not fit in a page");
  const IeeeMode mode;
  uint16_t* layer = state.values.data;
  for (const KvShape& kv : kv_) {
    if (kv.windowed != state.windowed) continue;
    const ptrdiff_t side = kv.heads * tokens * kv.head_dim;
    for (int head = 0; head < kv.heads; ++head) {
      uint16_t* keys = layer + (head * tokens + state.first) * kv.head_dim;
      body(kv.offset + head * kv.head_size(),
           Slots{{first, first + state.count}, kv.head_dim, keys, keys + side, kv.head_dim});
    }
    layer += 2 * side;
  }
}

void Program::read_slots(Memory<const uint16_t> page, int first, const State& state) const {
  for_heads(page.size, first, state, [&](ptrdiff_t head, const Slots& slots) {
    kernels_.read_slots(page.data + head, slots);
  });
}

void Program::write_slots(Memory<uint16_t> page, int first, const State& state) const {
  for_heads(page.size, first, state, [&](ptrdiff_t head, const Slots& slots) {
    kernels_.write_slots(page.data + head, slots);
  });
}

void Program::run(Workers& workers, const Batch& batch) {
  std::scoped_lock lock(mutex_, workers.turn());
  check(batch);
  const IeeeMode mode;
  Step(*this, workers, batch).run();
}

}  // namespace kvgrove
