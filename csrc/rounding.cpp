// The loops here are plain, and whole numbers stand in for floats where that lets a compiler use
// vectors. To change a step outdates the state saved from models with `quantize`.
#include <algorithm>
#include <cmath>

#include "packing.h"
#include "support.h"

namespace kvgrove {
namespace {

template <class To, class From>
To as(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// Rounds to the nearest f16, appends that to `out`, and returns its value.
float put_f16(float x, uint8_t*& out) {
  const uint32_t sign = as<uint32_t>(x) & 0x80000000u;
  uint32_t size = as<uint32_t>(x) ^ sign, half;
  if (size < 113u << 23) {  // A denormal's last place is that of 0.5.
    const float shifted = as<float>(size) + 0.5f;
    half = as<uint32_t>(shifted) - as<uint32_t>(0.5f), size = as<uint32_t>(shifted - 0.5f);
  } else if (size < as<uint32_t>(65520.0f)) {
    size = (size + 0xfff + (size >> 13 & 1)) & ~0x1fffu, half = (size - (112u << 23)) >> 13;
  } else {
    half = x == x ? 0x7c00 : 0x7e00, size = 0x7f800000;
  }
  *out++ = static_cast<uint8_t>(half);
  *out++ = static_cast<uint8_t>((half | sign >> 16) >> 8);
  return as<float>(size | sign);
}

// Whole numbers in the order of the floats, and back. NaN lies beyond the infinities.
int32_t in_order(int32_t bits) { return bits ^ (bits >> 31 & 0x7fffffff); }

// The codes are measured by the scale as it is stored.
void find_codes(const float* values, float low, float scale, int least, int most, uint8_t* codes) {
  if (scale == 0 || !std::isfinite(scale + low)) return void(std::memset(codes, 0, kBlockSize));
  for (int i = 0; i < kBlockSize; ++i) {
    const float shifted = (values[i] - low) / scale + 0x1.8p23f;
    const int32_t rounded = as<int32_t>(shifted), zero = as<int32_t>(0x1.8p23f);
    codes[i] = static_cast<uint8_t>(std::min(std::max(rounded, zero + least), zero + most));
  }
}

uint8_t* put_q8_0(const float* values, uint8_t* out) {
  int32_t top = 0;
  for (int i = 0; i < kBlockSize; ++i) top = std::max(top, as<int32_t>(values[i]) & 0x7fffffff);
  const float scale = put_f16(as<float>(top) / 127, out);
  find_codes(values, 0, scale, -127, 127, out);
  return out + kBlockSize;
}

uint8_t* put_q4_1(const float* values, uint8_t* out) {
  int32_t least = INT32_MAX, most = INT32_MIN;
  for (int i = 0; i < kBlockSize; ++i) {
    const int32_t key = in_order(as<int32_t>(values[i]));
    least = std::min(least, key), most = std::max(most, key);
  }
  // Adding zero drops its sign.
  const float low = as<float>(in_order(least)) + 0, high = as<float>(in_order(most)) + 0;
  const float scale = put_f16((high - low) / 15, out);
  uint8_t codes[kBlockSize];
  find_codes(values, put_f16(low, out), scale, 0, 15, codes);
  for (int i = 0; i < kBlockSize / 2; ++i) out[i] = codes[i] | codes[kBlockSize / 2 + i] << 4;
  return out + kBlockSize / 2;
}

}  // namespace

void round_blocks(WeightType from, WeightType to, const uint8_t* values, size_t count,
                  uint8_t* blocks) {
  const IeeeMode mode;
  for (size_t block = 0; block < count; ++block) {
    float wide[kBlockSize];
    if (from == WeightType::kF32) {
      std::memcpy(wide, values + block * sizeof wide, sizeof wide);
    } else {
      uint16_t narrow[kBlockSize];
      std::memcpy(narrow, values + block * sizeof narrow, sizeof narrow);
      for (int i = 0; i < kBlockSize; ++i) wide[i] = as<float>(uint32_t{narrow[i]} << 16);
    }
    blocks = to == WeightType::kQ8_0 ? put_q8_0(wide, blocks) : put_q4_1(wide, blocks);
  }
}

}  // namespace kvgrove
