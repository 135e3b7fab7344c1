// Compiled once for each target, which KVGROVE_TARGET names.
#include "attention.h"
#include "embedding.h"
#include "linear.h"
#include "recurrent.h"
#include "rows.h"

#define KVGROVE_QUOTE(name) #name
#define KVGROVE_NAME(name) KVGROVE_QUOTE(name)

namespace kvgrove::targets {

extern const Kernels KVGROVE_TARGET;
const Kernels KVGROVE_TARGET = {
    KVGROVE_NAME(KVGROVE_TARGET),
    kFamily,
    kStreams,
    embed,
    norm,
    quantize,
    round_to_int16,
    convert_panel,
    multiply,
    apply_gate,
    apply_glu,
    mix,
    convolve,
    scan,
    store_row,
    read_slots,
    write_slots,
    attend,
    attend_segment,
    merge_segments,
    summarize,
    weigh,
};

}  // namespace kvgrove::targets
