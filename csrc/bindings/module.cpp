// The module kvgrove._core. src/kvgrove/_core.pyi describes it.
#include "../copying.h"
#include "../packing.h"
#include "../probe.h"
#include "../sampling.h"
#include "bound.h"

namespace kvgrove {
namespace {

int checked_count(size_t count) {
  require(count > 0 && count <= 1 << 30, "a row of logits is empty or too long");
  return static_cast<int>(count);
}

void convert(const Target& target, Array<uint8_t> packed, int in_features, int out_features) {
  const BoundMatrix checked(Array<const uint8_t>(packed), WeightType::kInt16, in_features,
                            out_features);
  nb::gil_scoped_release unlocked;
  convert_to_int16(*target.kernels, packed.data(), checked.weights.matrix);
}

void pack(Array<uint8_t> packed, WeightType type, int in_features, int out_features,
          Array<const uint8_t, 2> rows, Array<const int32_t> given) {
  const BoundMatrix checked(Array<const uint8_t>(packed), type, in_features, out_features);
  const Matrix& matrix = checked.weights.matrix;
  const std::vector<int32_t> columns = copy(given);
  require(rows.shape(0) == columns.size() && rows.shape(1) == stored_row_bytes(matrix),
          "the rows do not fit the matrix");
  for (int32_t column : columns) require(column >= 0 && column < out_features, "no such column");
  nb::gil_scoped_release unlocked;
  pack_rows(matrix, packed.data(), rows.data(), columns.data(), columns.size());
}

void round_values(WeightType from, WeightType to, Array<const uint8_t> values,
                  Array<uint8_t> blocks) {
  require((from == WeightType::kF32 || from == WeightType::kBf16) &&
              (to == WeightType::kQ8_0 || to == WeightType::kQ4_1),
          "those types are not rounded");
  const size_t source = stored_row_bytes({nullptr, from, 1, kBlockSize, 0});
  const size_t count = values.size() / source;
  require(values.size() == count * source &&
              blocks.size() == count * stored_row_bytes({nullptr, to, 1, kBlockSize, 0}),
          "the blocks do not fit the values");
  nb::gil_scoped_release unlocked;
  round_blocks(from, to, values.data(), count, blocks.data());
}

void unpack(const Target& target, const BoundMatrix& matrix, Array<float, 2> out) {
  const Weights& weights = matrix.weights;
  require(is_quantized(weights.matrix.type) && out.shape(0) == size_t{1} * weights.out_features &&
              out.shape(1) == size_t{1} * weights.matrix.in_features,
          "the result does not fit a quantised matrix");
  require_aligned(out);
  nb::gil_scoped_release unlocked;
  const IeeeMode mode;
  for (int row = 0; row < weights.out_features; ++row) {
    target.kernels->embed(weights.matrix, row, 1, false, &out(row, 0));
  }
}

void normalize_rows(const Target& target, BoundWorkers& bound, Array<const float, 2> logits,
                    size_t vocab, Array<int32_t> best, Array<float, 2> normalizers) {
  const size_t rows = logits.shape(0);
  require(vocab <= logits.shape(1) && rows <= INT32_MAX && best.size() == rows &&
              normalizers.shape(0) == rows && normalizers.shape(1) == 2,
          "the results do not fit the logits");
  require_aligned(logits, best, normalizers);
  const int count = checked_count(vocab);
  Workers& workers = bound.get();
  nb::gil_scoped_release unlocked;
  std::lock_guard lock(workers.turn());
  workers.run(static_cast<int>(rows), [&](int row, float*) {
    const Normalizer found = normalize(*target.kernels, &logits(row, 0), count);
    best(row) = found.best;
    normalizers(row, 0) = found.top;
    normalizers(row, 1) = found.logsumexp;
  });
}

std::vector<int> draw_rows(const Target& target, BoundWorkers& bound, Array<const float, 2> logits,
                           size_t vocab, Array<const int32_t> rows,
                           Array<const double, 2> settings) {
  require(vocab <= logits.shape(1) && settings.shape(0) == rows.size() && settings.shape(1) == 5,
          "the settings do not fit the logits");
  require_aligned(logits, rows, settings);
  std::vector<Draw> draws;
  for (size_t i = 0; i < rows.size(); ++i) {
    const int row = rows(i);
    const double* own = &settings(i, 0);
    const double top_k = own[1];
    require(row >= 0 && static_cast<size_t>(row) < logits.shape(0), "no such row of logits");
    require(top_k >= 0, "a sampling setting is out of range");
    const Filters filters{static_cast<float>(own[0]), static_cast<int>(std::min(top_k, 2e9)),
                          own[2], own[3]};
    draws.push_back({&logits(row, 0), filters, own[4]});
  }
  const int count = checked_count(vocab);
  Workers& workers = bound.get();
  nb::gil_scoped_release unlocked;
  return draw_all(*target.kernels, workers, draws, count);
}

void copy_in_pool(BoundWorkers& bound, Array<uint16_t, 2> pages, Array<const int32_t, 2> pairs) {
  require(pairs.shape(1) == 2, "a copy has a source and a target");
  const auto* first = reinterpret_cast<const PageCopy*>(memory_of(pairs).data);
  const std::vector<PageCopy> copies(first, first + pairs.shape(0));
  Workers& workers = bound.get();
  nb::gil_scoped_release unlocked;
  copy_pages(workers, memory_of(pages), pages.shape(1), copies);
}

void bind_target(nb::module_& module) {
  module.def("supported_targets", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : supported_targets()) names.emplace_back(kernels->name);
    return names;
  });
  nb::class_<Target>(module, "Target")
      .def(nb::init<const std::string&>())
      .def_prop_ro("name", [](const Target& self) { return self.kernels->name; })
      .def_prop_ro("family", [](const Target& self) { return self.kernels->family; })
      .def("convert_to_int16", convert, "packed"_a.noconvert(), "in_features"_a, "out_features"_a)
      .def("unpack", unpack, "matrix"_a, "out"_a.noconvert())
      .def(
          "probe",
          [](const Target& self, int tokens, int chunk, int threads, bool hybrid) {
            return probe(*self.kernels, {tokens, chunk, threads}, hybrid);
          },
          "tokens"_a, "chunk"_a, "threads"_a, "hybrid"_a = false)
      .def("draw_rows", draw_rows, "workers"_a, "logits"_a, "vocab"_a, "rows"_a, "settings"_a)
      .def("normalize", normalize_rows, "workers"_a, "logits"_a, "vocab"_a, "best"_a.noconvert(),
           "normalizers"_a.noconvert())
      .def("draw", [](const Target& self, Vector logits, float temperature, int top_k, double top_p,
                      double min_p, double uniform) {
        require_aligned(logits);
        return draw(*self.kernels, logits.data(), checked_count(logits.size()),
                    {temperature, top_k, top_p, min_p}, uniform);
      });
}

}  // namespace
}  // namespace kvgrove

NB_MODULE(_core, module) {
  using namespace kvgrove;
  nb::set_leak_warnings(false);  // An engine may still be open when the interpreter exits.
  module.attr("PANEL_WIDTH") = kPanelWidth;
  module.attr("PAGE_SIZE") = kPageSize;
  module.attr("SEGMENT_SIZE") = kSegmentSize;
  module.attr("NO_BUFFER") = kNoBuffer;
  nb::enum_<WeightType>(module, "WeightType")
      .value("f32", WeightType::kF32)
      .value("f16", WeightType::kF16)
      .value("bf16", WeightType::kBf16)
      .value("int16", WeightType::kInt16)
      .value("q8_0", WeightType::kQ8_0)
      .value("q4_0", WeightType::kQ4_0)
      .value("q4_1", WeightType::kQ4_1)
      .value("q5_0", WeightType::kQ5_0)
      .value("q5_1", WeightType::kQ5_1)
      .value("q4_k", WeightType::kQ4_K)
      .value("q5_k", WeightType::kQ5_K)
      .value("q6_k", WeightType::kQ6_K)
      .value("q2_k", WeightType::kQ2_K)
      .value("q3_k", WeightType::kQ3_K)
      .value("iq4_nl", WeightType::kIQ4_NL)
      .value("iq4_xs", WeightType::kIQ4_XS)
      .value("mxfp4", WeightType::kMXFP4)
      .value("iq3_xxs", WeightType::kIQ3_XXS)
      .value("iq3_s", WeightType::kIQ3_S);
  nb::enum_<Family>(module, "Family")
      .value("portable", Family::kPortable)
      .value("int16", Family::kInt16);
  nb::enum_<Activation>(module, "Activation")
      .value("none", Activation::kNone)
      .value("silu", Activation::kSilu)
      .value("gelu_tanh", Activation::kGeluTanh)
      .value("sigmoid", Activation::kSigmoid);
  nb::class_<BoundWorkers>(module, "Workers")
      .def(nb::init<int>())
      .def("copy_pages", copy_in_pool, "pages"_a.noconvert(), "pairs"_a);
  nb::class_<BoundMatrix>(module, "Matrix")
      .def(nb::init<Array<const uint8_t>, WeightType, int, int>(), "packed"_a.noconvert(), "type"_a,
           "in_features"_a, "out_features"_a);
  module.def("pack_rows", pack, "packed"_a.noconvert(), "type"_a, "in_features"_a, "out_features"_a,
             "rows"_a.noconvert(), "columns"_a.noconvert());
  module.def("round_blocks", round_values, "source"_a, "type"_a, "values"_a.noconvert(),
             "blocks"_a.noconvert());
  bind_target(module);
  bind_program(module);
}
