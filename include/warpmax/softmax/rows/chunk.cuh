// Moving one span of one tensor between memory and registers. load() only issues loads and
// unpack() is their first use, so a thread has all its loads in flight at once.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "warpmax/ptx/half.cuh"
#include "warpmax/ptx/memory.cuh"
#include "warpmax/softmax/plan/row_split.h"
#include "warpmax/softmax/rows/span.cuh"

namespace warpmax::softmax {

// One row of an input. Accesses from kBest to kWorst are compiled.
template <Access kBest, Access kWorst = kBest>
struct Source {
  // Tested before uses(), so that nvcc drops the code of an access before inlining it.
  static constexpr bool kMayShift = kBest <= Access::kShifted && Access::kShifted <= kWorst;
  static constexpr bool kMayGather = kWorst == Access::kStrided;

  const char* row;
  int64_t key_stride;
  Access access;

  WARPMAX_DEVICE bool uses(Access kind) const {
    return kBest <= kind && kind <= kWorst && (kBest == kWorst || access == kind);
  }

  template <class T>
  WARPMAX_DEVICE int64_t stride() const {
    return kMayGather ? key_stride : sizeof(T);
  }

  template <class T, class Span>
  WARPMAX_DEVICE const char* base(const Span& span) const {
    return row + span.base * stride<T>();
  }

  // Of the span from a 4-byte boundary.
  template <class T, class Span>
  WARPMAX_DEVICE uint32_t misalignment(const Span& span) const {
    return sizeof(T) < 4 ? reinterpret_cast<uintptr_t>(base<T>(span)) % 4 : 0;
  }
};

// What keys that are not read unpack as.
enum class Fill : uint8_t { kZero, kHidden };

namespace detail {

// Word w of a run of fill values.
template <class T, Fill kFill>
WARPMAX_DEVICE uint32_t fill_word(int w) {
  if constexpr (kFill == Fill::kZero) return 0;
  if constexpr (std::is_same_v<T, __half>) return 0xFC00FC00;
  if constexpr (std::is_same_v<T, __nv_bfloat16>) return 0xFF80FF80;
  if constexpr (std::is_same_v<T, float>) return 0xFF800000;
  return w % 2 == 0 ? 0 : 0xFFF00000;
}

// Element k of packed words, as a number; for `hide`, as something nonzero where the byte is.
template <class T>
WARPMAX_DEVICE auto element(const uint32_t* words, int k) {
  if constexpr (std::is_same_v<T, uint8_t>) {
    return words[k / 4] & (0xFFU << (k % 4 * 8));
  } else if constexpr (sizeof(T) == 2) {
    return ptx::unpack<T>(words[k / 2], k % 2);
  } else if constexpr (std::is_same_v<T, float>) {
    return __uint_as_float(words[k]);
  } else {
    return __hiloint2double(words[2 * k + 1], words[2 * k]);
  }
}

template <int kWords>
struct alignas(smaller(kWords * 4, 16)) Words {
  uint32_t word[kWords];
};

}  // namespace detail

// Registers for a span of any element type up to the size of Widest.
template <class Widest, class Span, Fill kFill = Fill::kZero, bool kWhole = Span::kWhole>
class Chunk;

template <class Widest, class Span, Fill kFill>
class Chunk<Widest, Span, kFill, true> {
  static constexpr int N = Span::kKeys;
  template <class T>
  static constexpr int kWords = N * sizeof(T) / 4;

 public:
  template <class T = Widest, class Source>
  WARPMAX_DEVICE void load(const Source& source, const Span& span) {
    for_each_key(word_, [&](int w) { word_[w] = detail::fill_word<T, kFill>(w); });
    last_pair_ = detail::fill_word<T, kFill>(0);
    last_byte_ = 0;
    const char* address = source.template base<T>(span) + span.offset * source.template stride<T>();
    if (Source::kMayGather && source.uses(Access::kStrided)) {
      if (span.shows()) gather<T>(address, source.key_stride);
    } else if (Source::kMayShift && source.uses(Access::kShifted)) {
      const uint32_t extra = source.template misalignment<T>(span);
      const char* words =
          ptx::opaque(source.template base<T>(span) - extra) + span.offset * sizeof(T);
      WARPMAX_UNROLL
      for (int w = 0; w < kWords<T>; ++w) ptx::load_if<4>(span.shows(), words + 4 * w, word_ + w);
      // The bytes past the last whole word are read exactly: the tensor may end with them.
      if (sizeof(T) < 4)
        ptx::load_if<2>(span.shows() && extra >= 2, words + 4 * kWords<T>, &last_pair_);
      if (sizeof(T) == 1) ptx::load_if<1>(span.shows(), address + N - 1, &last_byte_);
    } else {
      ptx::load_if<N * sizeof(T)>(span.shows(), address, word_);
    }
  }

  template <class T = Widest, class Source, class Value>
  WARPMAX_DEVICE void unpack(const Source& source, const Span& span, Value (&values)[N]) const {
    uint32_t words[kWords<T>];
    for_each_key(words, [&](int w) { words[w] = word_[w]; });
    if (sizeof(T) < 4 && Source::kMayShift && source.uses(Access::kShifted)) {
      const uint32_t bits = 8 * source.template misalignment<T>(span);
      for_each_key(words, [&](int w) {
        words[w] = __funnelshift_r(word_[w], w + 1 < kWords<T> ? word_[w + 1] : last_pair_, bits);
      });
      uint32_t& last = words[kWords<T> - 1];
      if (sizeof(T) == 1) last = __byte_perm(last, last_byte_, 0x4210);
    }
    for_each_key(values, [&](int k) { values[k] = detail::element<T>(words, k); });
  }

  // Zeroes the keys whose bit is clear.
  template <class Source>
  WARPMAX_DEVICE void keep_only(const Source& source, const Span& span, uint32_t keys) {
    if constexpr (sizeof(Widest) == 2) {
      if (Source::kMayShift && source.uses(Access::kShifted))
        keys <<= source.template misalignment<Widest>(span) / 2;
      for_each_key(word_, [&](int w) {
        if ((keys >> (2 * w) & 1) == 0) word_[w] &= 0xFFFF0000;
        if ((keys >> (2 * w) & 2) == 0) word_[w] &= 0x0000FFFF;
      });
      if ((keys >> N & 1) == 0) last_pair_ = 0;
    } else {
      for_each_key(word_, [&](int w) {
        if ((keys >> (w * 4 / sizeof(Widest)) & 1) == 0) word_[w] = 0;
      });
    }
  }

  // Makes the next unpack() start from the packed words, so that its last results need no
  // registers.
  WARPMAX_DEVICE void forget_unpacked() {
    if (sizeof(Widest) < 4) for_each_key(word_, [&](int w) { word_[w] += ptx::unknown_zero(); });
  }

 private:
  template <class T>
  WARPMAX_DEVICE void gather(const char* address, int64_t stride) {
    WARPMAX_UNROLL
    for (int k = 0; k < N; ++k) {
      const int bit = k * sizeof(T) * 8;
      if (bit % 32 == 0) {
        ptx::load_if<sizeof(T)>(true, address + k * stride, word_ + bit / 32);
      } else {
        uint32_t bits = 0;
        ptx::load_if<smaller<int>(sizeof(T), 4)>(true, address + k * stride, &bits);
        word_[bit / 32] |= bits << (bit % 32);
      }
    }
  }

  uint32_t word_[kWords<Widest>];
  uint32_t last_pair_;
  uint32_t last_byte_;
};

template <class Widest, class Span, Fill kFill>
class Chunk<Widest, Span, kFill, false> {
  static constexpr int N = Span::kKeys;

 public:
  template <class T = Widest, class Source>
  WARPMAX_DEVICE void load(const Source& source, const Span& span) {
    const char* base = source.template base<T>(span);
    for_each_key(word_, [&](int k) {
      for_each_key(word_[k], [&](int w) { word_[k][w] = detail::fill_word<T, kFill>(w); });
      ptx::load_if<sizeof(T)>(span.shows(k), base + (span.offset + k) * source.template stride<T>(),
                              word_[k]);
    });
  }

  template <class T = Widest, class Source, class Value>
  WARPMAX_DEVICE void unpack(const Source&, const Span&, Value (&values)[N]) const {
    for_each_key(values, [&](int k) { values[k] = detail::element<T>(word_[k], 0); });
  }

 private:
  uint32_t word_[N][sizeof(Widest) == 8 ? 2 : 1];
};

// Rounds `values` to T and writes those inside the row.
template <class T, class Span, class Acc, int N>
WARPMAX_DEVICE void store(T* row, const Span& span, const Acc (&values)[N]) {
  T* address = row + span.base + span.offset;
  if constexpr (Span::kWhole) {
    using Words = detail::Words<N * sizeof(T) / 4>;
    Words words;
    WARPMAX_UNROLL
    for (int k = 0; k < N; k += sizeof(T) == 2 ? 2 : 1) {
      if constexpr (std::is_same_v<T, __half>) {
        reinterpret_cast<__half2*>(&words)[k / 2] = __floats2half2_rn(values[k], values[k + 1]);
      } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
        reinterpret_cast<__nv_bfloat162*>(&words)[k / 2] =
            __floats2bfloat162_rn(values[k], values[k + 1]);
      } else {
        reinterpret_cast<T*>(&words)[k] = values[k];
      }
    }
    if (span.offset < span.inside.end) *reinterpret_cast<Words*>(address) = words;
  } else {
    for_each_key(values, [&](int k) {
      if (span.inside.contains(span.offset + k)) address[k] = static_cast<T>(values[k]);
    });
  }
}

}  // namespace warpmax::softmax
