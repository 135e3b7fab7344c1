// Compiled once for each target, which KVGROVE_TARGET names.
#include "attention.h"
#include "embedding.h"
#include "product.h"
#include "rows.h"

#define KVGROVE_QUOTE(name) #name
#define KVGROVE_NAME(name) KVGROVE_QUOTE(name)

namespace kvgrove::targets {

extern const Kernels KVGROVE_TARGET;
const Kernels KVGROVE_TARGET = {
    KVGROVE_NAME(KVGROVE_TARGET),
    kBf16Dots,
    embed,
    norm,
    round_to_bf16,
    quantize,
    multiply,
    store_row,
    attend,
    attend_segment,
    merge_segments,
    summarize,
    weigh,
};

}  // namespace kvgrove::targets
