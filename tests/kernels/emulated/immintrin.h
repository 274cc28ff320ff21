// Takes the place of the compiler's header: AVX2 runs natively, and SIMDe emulates what is newer.
#pragma once
#pragma GCC system_header

#include_next <immintrin.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_INLINE  // inlined into unrolled kernels, it takes minutes to compile
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>

// The same operations as AVX-512's, in another encoding.
#define _mm256_dpwssd_avx_epi32 simde_mm256_dpwssd_epi32
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32

// SIMDe lacks these two, so each is made of its AVX2 form.
#define _mm512_cvtepi8_epi32 emulated_cvtepi8_epi32
inline simde__m512i emulated_cvtepi8_epi32(__m128i bytes) {
  const __m256i halves[] = {_mm256_cvtepi8_epi32(bytes),
                            _mm256_cvtepi8_epi32(_mm_srli_si128(bytes, 8))};
  return simde_mm512_loadu_si512(halves);
}

#undef _mm512_cvtps_ph
#define _mm512_cvtps_ph(x, rounding) emulated_cvtps_ph<rounding>(x)
template <int Rounding>
__m256i emulated_cvtps_ph(simde__m512 x) {
  float lanes[16];
  simde_mm512_storeu_ps(lanes, x);
  return _mm256_setr_m128i(_mm256_cvtps_ph(_mm256_loadu_ps(lanes), Rounding),
                           _mm256_cvtps_ph(_mm256_loadu_ps(lanes + 8), Rounding));
}
