// A model's op list, and one step of it. Every size and index is checked before a kernel runs.
#pragma once

#include "ops.h"
#include "workers.h"

namespace kvgrove {

// One layer's keys and values in a page. Sizes count 16-bit numbers.
struct KvShape {
  int heads, head_dim;
  bool windowed = false;  // It lies in the pool of window pages.
  // The program sets these two.
  bool scaled = false;  // Each key and value has a byte for its scale.
  ptrdiff_t offset = 0;
  int padded_dim() const { return divide_up(head_dim, kPanelWidth) * kPanelWidth; }
  ptrdiff_t head_size() const { return kPageSize * (2 * padded_dim() + scaled); }
};

constexpr int kNoSlot = -1;

// Asks for the recurrent state as it is after the tokens before `position`.
struct Save {
  int32_t slot;  // Or kNoSlot.
  int32_t position;
};

// One sequence's part of a step.
struct Span {
  int32_t start;       // Its first token's position.
  int32_t count;       // Its tokens.
  int32_t wanted;      // How many of its last tokens want logits.
  int32_t write_from;  // Pages already hold the positions before this one.
  int32_t page_count;
  int32_t state_in = kNoSlot;  // The snapshot that it starts from. Without one, zeros.
  Save saves[2] = {{kNoSlot, 0}, {kNoSlot, 0}};
};

template <class T>
struct Memory {
  T* data = nullptr;
  size_t size = 0;
};

// Spans that share pages should be neighbours: only then are the pages read once.
struct Batch {
  std::vector<int32_t> tokens;
  std::vector<Span> spans;
  std::vector<int32_t> pages;  // The spans' page tables, one after another.
  Memory<uint16_t> pool;
  Memory<float> logits;  // A row for each wanted token, padded to whole panels.
  Memory<float> snapshots = {};
  std::vector<int32_t> taps = {};
  Memory<float> hidden = {};  // [wanted token][entry of `taps`][column]
  // For the windowed layers, if there are any. Entries outside a row's window are never read.
  std::vector<int32_t> window_pages = {};
  Memory<uint16_t> window_pool = {};
};

// Keys and values outside the pool, as [layer][keys, values][head][token][dimension], and which of
// those tokens to move.
struct State {
  Memory<uint16_t> values;
  int first, count;
  bool windowed = false;  // Whether the layers are the windowed ones, or all others.
};

class Program {
 public:
  // A snapshot is `snapshot_size` floats: the state of every recurrent op.
  Program(const Kernels& kernels, std::vector<int> widths, std::vector<KvShape> kv,
          int64_t snapshot_size = 0);

  // Weights are borrowed, and must outlive the program.
  void add(Op op);
  void run(Workers& workers, const Batch& batch);

  // Between one page of a pool, from the slot `first` on, and `state`.
  void read_slots(Memory<const uint16_t> page, int first, const State& state) const;
  void write_slots(Memory<uint16_t> page, int first, const State& state) const;

  ptrdiff_t page_size(bool windowed = false) const { return page_sizes_[windowed]; }

 private:
  friend class Step;

  // Each also pads the op's vectors, and notes what the op asks of a batch.
  void check(EmbedOp& op);
  void check(NormOp& op);
  void check(LinearOp& op);
  void check(GateOp& op);
  void check(ScaleOp& op);
  void check(ShiftOp& op);
  void check(PermuteOp& op);
  void check(RotaryOp& op);
  void check(AttendOp& op);
  void check(ConvOp& op);
  void check(DeltaNetOp& op);
  void check(ExpertsOp& op);
  void check(TapOp& op);

  void check(const Weights& weights) const;
  void check(const Slice& slice) const;
  void check_state(int64_t offset, int64_t size);
  void check(const Batch& batch) const;
  void check_pages(const std::vector<int32_t>& pages, size_t pool_size, bool windowed) const;
  void check_slots(const Batch& batch) const;
  int width(int buffer) const;
  template <class Body>
  void for_heads(size_t page_size, int first, const State& state, Body body) const;

  const Kernels& kernels_;
  const std::vector<int> widths_;
  std::vector<KvShape> kv_;
  ptrdiff_t page_sizes_[2] = {};  // Of the full layers, and of the windowed ones.
  const int64_t snapshot_size_;
  std::vector<Op> ops_;
  int token_limit_ = INT32_MAX, position_limit_ = 1 << 30, logits_stride_ = 0;
  int tap_count_ = 0, tap_width_ = 0;
  // How many ops there are up to the last that stores state. After it only wanted rows matter.
  size_t ops_with_state_ = 0;

  std::mutex mutex_;
};

}  // namespace kvgrove
