// AVX2, FMA and F16C.
#include <immintrin.h>

constexpr int kLanes = 8;
constexpr int kTokensAtOnce = 5;  // their ten sums leave six registers for the rest
constexpr int kAccumulators = 8;

#include "vector/lanes.h"

namespace g4 {
namespace {

G4_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

// Or the compiler loads it again for each use, and loads become the limit.
G4_INLINE Floats in_register(Floats x) {
  asm("" : "+x"(x));
  return x;
}

template <class Vector, class Combine>
G4_INLINE auto reduce(Vector x, Combine combine) {
  x = combine(x, Vector(_mm256_permute2f128_ps(__m256(x), __m256(x), 1)));
  x = combine(x, Vector(_mm256_permute_ps(__m256(x), 0x4E)));
  return combine(x, Vector(_mm256_permute_ps(__m256(x), 0xB1)))[0];
}

G4_INLINE float sum(Floats x) {
  return reduce(x, [](Floats a, Floats b) { return a + b; });
}

template <class Vector>
G4_INLINE auto largest(Vector x) {
  return reduce(x, [](Vector a, Vector b) { return larger(a, b); });
}

G4_INLINE Floats sum_each(Floats (&v)[kLanes]) {
  const __m256 low = _mm256_hadd_ps(_mm256_hadd_ps(v[0], v[1]), _mm256_hadd_ps(v[2], v[3]));
  const __m256 high = _mm256_hadd_ps(_mm256_hadd_ps(v[4], v[5]), _mm256_hadd_ps(v[6], v[7]));
  return _mm256_permute2f128_ps(low, high, 0x20) + _mm256_permute2f128_ps(low, high, 0x31);
}

G4_INLINE __m128i narrow(Words x) {
  return _mm_packus_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1));
}

G4_INLINE void store_low_bytes(int8_t* out, Ints x) {
  const __m128i shorts = narrow(Words(x) & 0xFF);
  store(out, _mm_cvtsi128_si64(_mm_packus_epi16(shorts, shorts)));
}

G4_INLINE Floats widen_halves(Words halves) { return _mm256_cvtph_ps(narrow(halves)); }
G4_INLINE Floats load_halves(const void* address) { return _mm256_cvtph_ps(load<__m128i>(address)); }
G4_INLINE void store_halves(uint16_t* out, Floats x) {
  store(out, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

using Codebook = __m256i;
G4_INLINE Codebook load_codebook(const int8_t* levels) {
  return _mm256_broadcastsi128_si256(load<__m128i>(levels));
}

template <Codes>
constexpr float kLevelUnit = 1.0f;

// Plain 4-bit codes stay unsigned. Wider levels are signed, since unsigned ones would saturate maddubs.
template <Codes kCodes>
G4_INLINE Words unpack(Words words, bool high, Codebook codebook) {
  if (kCodes == Codes::kInt8) return words ^ 0x80808080u;
  const Words codes = words >> 4 * high & 0x0F0F0F0Fu;
  return kCodes == Codes::kInt4 ? codes : Words(_mm256_shuffle_epi8(codebook, __m256i(codes)));
}

G4_INLINE Words load_inputs(const int8_t* x, int quad) { return load<uint32_t>(x + 4 * quad) + Words{}; }

// Plain 4-bit codes are summed in two 16-bit halves, which 16 products of 15 * 127 fit. The codes are 8 too
// large, and each half starts by cancelling half of that.
G4_INLINE int32_t bias_of(int32_t sum) { return static_cast<uint16_t>(-4 * sum) * 0x10001u; }

template <Codes kCodes>
G4_INLINE Ints start_dot(int32_t bias) {
  return Ints{} + (kCodes == Codes::kInt4 ? bias : 0);
}

G4_INLINE Ints add_halves(__m256i pairs) { return Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1))); }

template <Codes kCodes>
G4_INLINE Ints add_dot(Ints total, Words weights, Words x, int /*quad*/) {
  const __m256i levels = __m256i(weights), inputs = __m256i(x);
  if (kCodes == Codes::kInt4) {
    total = Ints(_mm256_add_epi16(__m256i(total), _mm256_maddubs_epi16(levels, inputs)));
  } else {
    total += add_halves(_mm256_maddubs_epi16(_mm256_abs_epi8(levels), _mm256_sign_epi8(inputs, levels)));
  }
  asm volatile("" : "+x"(total));  // or the compiler regroups the sums into trees, which spill
  return total;
}

template <Codes kCodes>
G4_INLINE Ints finish_dot(Ints total) {
  return kCodes == Codes::kInt4 ? add_halves(__m256i(total)) : total;
}

}  // namespace
}  // namespace g4

#include "vector/table.h"

const g4::Kernels g4::kAvx2Kernels = g4::kernels_named("avx2");
