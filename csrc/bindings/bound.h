// What the module's files share: arrays, and the objects that Python holds.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#if !defined(_WIN32)
#include <unistd.h>
#endif

#include "../program.h"
#include "../targets.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace kvgrove {

template <class T, int kDims = 1>
using Array = nb::ndarray<T, nb::ndim<kDims>, nb::c_contig, nb::device::cpu>;
using Vector = Array<const float>;

template <class... Arrays>
void require_aligned(const Arrays&... arrays) {
  require((... && (reinterpret_cast<uintptr_t>(arrays.data()) % arrays.itemsize() == 0)),
          "an array is not aligned");
}

template <class T>
std::vector<T> copy(const Array<const T>& array) {
  require_aligned(array);
  return {array.data(), array.data() + array.size()};
}

template <class T>
std::vector<T> copy(const std::optional<Array<const T>>& array) {
  return array ? copy<T>(*array) : std::vector<T>{};
}

template <class T, class... Traits>
Memory<T> memory_of(const nb::ndarray<T, Traits...>& array) {
  require_aligned(array);
  return {array.data(), array.size()};
}

inline long process_id() {
#if defined(_WIN32)
  return 0;  // Windows cannot fork.
#else
  return getpid();
#endif
}

struct Target {
  explicit Target(const std::string& name) {
    for (const Kernels* candidate : supported_targets()) {
      if (name == candidate->name) kernels = candidate;
    }
    require(kernels, "this CPU does not run that target");
  }
  const Kernels* kernels = nullptr;
};

struct BoundWorkers {
  explicit BoundWorkers(int threads) : workers(new Workers(threads)) {}
  ~BoundWorkers() {
    // A forked child has none of the threads, and would wait for them for ever.
    if (process_id() != process) static_cast<void>(workers.release());
  }
  Workers& get() const {
    require(process_id() == process, "these threads belong to another process");
    return *workers;
  }
  std::unique_ptr<Workers> workers;
  const long process = process_id();
};

struct BoundMatrix {
  BoundMatrix(Array<const uint8_t> packed, WeightType type, int in_features, int out_features)
      : bytes(packed) {
    weights = describe_weights(bytes.data(), type, in_features, out_features);
    require(bytes.size() == size_t{1} * weights.matrix.panels * weights.matrix.panel_bytes,
            "a matrix has the wrong size");
    require(reinterpret_cast<uintptr_t>(bytes.data()) % sizeof(float) == 0,
            "a matrix is not aligned");
  }
  Array<const uint8_t> bytes;
  Weights weights;
};

void bind_program(nb::module_& module);

}  // namespace kvgrove
