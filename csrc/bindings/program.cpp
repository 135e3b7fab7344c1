// kvgrove._core.Program: a method to add each op, and the step.
#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>

#include "bound.h"

namespace kvgrove {
namespace {

using Columns = std::array<int, 3>;
using MaybeVector = std::optional<Vector>;
using MaybeInts = std::optional<Array<const int32_t>>;

Slice slice(const Columns& columns) { return {columns[0], columns[1], columns[2]}; }

std::optional<Slice> slice(const std::optional<Columns>& columns) {
  return columns ? std::optional(slice(*columns)) : std::nullopt;
}

void read_slots(const Program& program, Array<const uint16_t> page, int slot, Array<uint16_t> out,
                int first, int count, bool windowed) {
  nb::gil_scoped_release unlocked;
  program.read_slots(memory_of(page), slot, {memory_of(out), first, count, windowed});
}

void write_slots(const Program& program, Array<uint16_t> page, int slot,
                 Array<const uint16_t> given, int first, int count, bool windowed) {
  const Memory<uint16_t> state{const_cast<uint16_t*>(memory_of(given).data), given.size()};
  nb::gil_scoped_release unlocked;
  program.write_slots(memory_of(page), slot, {state, first, count, windowed});
}

void run(Program& program, BoundWorkers& workers, Array<const int32_t> tokens,
         Array<const int32_t, 2> spans, Array<const int32_t> pages, Array<uint16_t> pool,
         Array<float, 2> logits, std::optional<Array<float>> snapshots, std::vector<int32_t> taps,
         std::optional<Array<float, 3>> hidden, MaybeInts window_pages,
         std::optional<Array<uint16_t>> window_pool) {
  require(spans.shape(1) * sizeof(int32_t) == sizeof(Span), "a span has ten numbers");
  const auto* first = reinterpret_cast<const Span*>(memory_of(spans).data);
  // Indices are copied, so that no other thread can change them after the checks.
  const Batch batch{copy<int32_t>(tokens),
                    {first, first + spans.shape(0)},
                    copy<int32_t>(pages),
                    memory_of(pool),
                    memory_of(logits),
                    snapshots ? memory_of(*snapshots) : Memory<float>{},
                    std::move(taps),
                    hidden ? memory_of(*hidden) : Memory<float>{},
                    copy<int32_t>(window_pages),
                    window_pool ? memory_of(*window_pool) : Memory<uint16_t>{}};
  nb::gil_scoped_release unlocked;
  program.run(workers.get(), batch);
}

void bind_row_ops(nb::class_<Program>& program) {
  program.def(
      "embed",
      [](Program& self, const BoundMatrix& table, int output, bool by_position, float scale,
         bool accumulate) {
        self.add(EmbedOp{table.weights, output, by_position, scale, accumulate});
      },
      "table"_a, "output"_a, "by_position"_a, "scale"_a = 1.0f, "accumulate"_a = false,
      nb::keep_alive<1, 2>());
  program.def(
      "norm",
      [](Program& self, int input, int output, Vector scale, MaybeVector bias, float epsilon,
         bool centered, int first, int groups, bool accumulate) {
        self.add(NormOp{input, output, copy<float>(scale), copy<float>(bias), epsilon, centered,
                        first, groups, accumulate});
      },
      "input"_a, "output"_a, "scale"_a, "bias"_a.none(), "epsilon"_a, "centered"_a, "first"_a = 0,
      "groups"_a = 1, "accumulate"_a = false);
  program.def(
      "linear",
      [](Program& self, const BoundMatrix& matrix, int input, int output, MaybeVector bias,
         Activation activation, bool gated, bool accumulate, float scale, int addend, int first,
         float softcap) {
        self.add(LinearOp{matrix.weights, input, output, copy<float>(bias), activation, gated,
                          accumulate, scale, addend, first, softcap});
      },
      "matrix"_a, "input"_a, "output"_a, "bias"_a.none(), "activation"_a, "gated"_a, "accumulate"_a,
      "scale"_a = 1.0f, "addend"_a = kNoBuffer, "first"_a = 0, "softcap"_a = 0.0f,
      nb::keep_alive<1, 2>());
  program.def("gate", [](Program& self, Columns input, Columns gate, int output,
                         Activation activation, bool accumulate) {
    self.add(GateOp{slice(input), slice(gate), output, activation, accumulate});
  });
  program.def("scale", [](Program& self, Columns input, int output, int first, float factor,
                          bool accumulate) {
    self.add(ScaleOp{slice(input), output, first, factor, accumulate});
  });
  program.def("shift", [](Program& self, int buffer, Vector vector) {
    self.add(ShiftOp{buffer, copy<float>(vector)});
  });
  program.def("permute", [](Program& self, int input, int output, Array<const int32_t> order) {
    self.add(PermuteOp{input, output, copy<int32_t>(order)});
  });
  program.def(
      "rotary",
      [](Program& self, int output, Vector frequencies, float scale) {
        self.add(RotaryOp{output, copy<float>(frequencies), scale});
      },
      "output"_a, "frequencies"_a, "scale"_a = 1.0f);
  program.def(
      "experts",
      [](Program& self, const BoundMatrix& gate, const BoundMatrix& up, const BoundMatrix& down,
         MaybeVector gate_bias, MaybeVector up_bias, MaybeVector down_bias, int input, int router,
         int output, int top_k, bool renormalize, Vector scales, Activation activation, float alpha,
         float limit, bool accumulate, MaybeInts gate_up_order, MaybeInts down_order) {
        self.add(ExpertsOp{input,
                           router,
                           output,
                           {gate.weights, copy<float>(gate_bias), copy<int32_t>(gate_up_order)},
                           {up.weights, copy<float>(up_bias), copy<int32_t>(gate_up_order)},
                           {down.weights, copy<float>(down_bias), copy<int32_t>(down_order)},
                           top_k,
                           {activation, alpha, limit},
                           renormalize,
                           copy<float>(scales),
                           accumulate});
      },
      "gate"_a, "up"_a, "down"_a, "gate_bias"_a.none(), "up_bias"_a.none(), "down_bias"_a.none(),
      "input"_a, "router"_a, "output"_a, "top_k"_a, "renormalize"_a, "scales"_a, "activation"_a,
      "alpha"_a, "limit"_a, "accumulate"_a, "gate_up_order"_a = nb::none(),
      "down_order"_a = nb::none(), nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>(),
      nb::keep_alive<1, 4>());
  program.def("tap", [](Program& self, int input) { self.add(TapOp{input}); });
}

void bind_ops_with_state(nb::class_<Program>& program) {
  program.def(
      "attend",
      [](Program& self, Columns queries, std::optional<Columns> keys, std::optional<Columns> values,
         int output, int rotary, int layer, int window, float scale, MaybeVector sinks,
         float growth, int period, MaybeVector key_centers) {
        self.add(AttendOp{slice(queries), slice(keys), slice(values), output, rotary, layer, window,
                          scale, copy<float>(sinks), growth, period, copy<float>(key_centers)});
      },
      "queries"_a, "keys"_a.none(), "values"_a.none(), "output"_a, "rotary"_a, "layer"_a,
      "window"_a, "scale"_a, "sinks"_a = nb::none(), "growth"_a = 0.0f, "period"_a = 1,
      "key_centers"_a = nb::none());
  program.def(
      "conv",
      [](Program& self, Columns input, int output, Vector weights, MaybeVector bias,
         Activation activation, int64_t state_offset) {
        self.add(ConvOp{slice(input), output, copy<float>(weights), copy<float>(bias), activation,
                        state_offset});
      },
      "input"_a, "output"_a, "weights"_a, "bias"_a.none(), "activation"_a, "state_offset"_a);
  program.def(
      "delta_net",
      [](Program& self, int input, Columns beta, Columns step, int output, int key_heads,
         int key_dim, int value_dim, Vector rate, Vector step_bias, bool tiled,
         int64_t state_offset) {
        self.add(DeltaNetOp{input, slice(beta), slice(step), output, key_heads, key_dim, value_dim,
                            copy<float>(rate), copy<float>(step_bias), tiled, state_offset});
      },
      "input"_a, "beta"_a, "step"_a, "output"_a, "key_heads"_a, "key_dim"_a, "value_dim"_a,
      "rate"_a, "step_bias"_a, "tiled"_a, "state_offset"_a);
}

}  // namespace

void bind_program(nb::module_& module) {
  nb::class_<Program> program(module, "Program");
  program.def(
      "__init__",
      [](Program* self, const Target& target, std::vector<int> widths,
         const std::vector<std::pair<int, int>>& shapes, int64_t snapshot_size,
         const std::vector<size_t>& windowed) {
        std::vector<KvShape> kv;
        for (const auto& [heads, head_dim] : shapes) kv.push_back({heads, head_dim});
        for (size_t layer : windowed) {
          require(layer < kv.size(), "no such layer");
          kv[layer].windowed = true;
        }
        new (self) Program(*target.kernels, std::move(widths), std::move(kv), snapshot_size);
      },
      "target"_a, "widths"_a, "kv_shapes"_a, "snapshot_size"_a = 0,
      "windowed"_a = std::vector<size_t>());
  bind_row_ops(program);
  bind_ops_with_state(program);
  program.def_prop_ro("page_size", [](const Program& self) { return self.page_size(); })
      .def_prop_ro("window_page_size", [](const Program& self) { return self.page_size(true); })
      .def("read_slots", read_slots, "page"_a.noconvert(), "slot"_a, "out"_a.noconvert(), "first"_a,
           "count"_a, "windowed"_a = false)
      .def("write_slots", write_slots, "page"_a.noconvert(), "slot"_a, "state"_a.noconvert(),
           "first"_a, "count"_a, "windowed"_a = false)
      .def("run", run, "workers"_a, "tokens"_a, "spans"_a, "pages"_a, "pool"_a.noconvert(),
           "logits"_a.noconvert(), "snapshots"_a.noconvert() = nb::none(),
           "taps"_a = std::vector<int32_t>(), "hidden"_a.noconvert() = nb::none(),
           "window_pages"_a = nb::none(), "window_pool"_a.noconvert() = nb::none());
}

}  // namespace kvgrove
