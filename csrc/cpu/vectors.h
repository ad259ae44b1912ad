// ATen's SIMD vectors, fitted to the score rules and to rows of any type, stride and length.
#pragma once

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

#include <cfloat>

#include "warpmax/core/dtype.h"
#include "warpmax/core/integers.h"
#include "warpmax/core/math.h"

namespace warpmax {

template <class Acc>
struct Math<at::vec::Vectorized<Acc>> {
  using V = at::vec::Vectorized<Acc>;

  static WARPMAX_INLINE V where(V condition, V yes, V no) { return V::blendv(no, yes, condition); }
  static WARPMAX_INLINE V either(V a, V b) { return a | b; }
  static WARPMAX_INLINE V abs(V x) { return x.abs(); }
  static WARPMAX_INLINE V tanh(V x) { return x.tanh(); }
  static WARPMAX_INLINE V product(V a, V b) { return a * b; }
  static WARPMAX_INLINE V exp(V x) { return x.exp(); }
  static WARPMAX_INLINE V max(V a, V b) { return at::vec::clamp_min(a, b); }
};

// Named for the instruction set, like ATen's, so that each build of this header is distinct.
inline namespace CPU_CAPABILITY {

using at::vec::Vectorized;

// `count` adjacent elements, then zeros.
template <class Acc, class T>
WARPMAX_INLINE Vectorized<Acc> load_adjacent(const T* elements, int64_t count) {
  if constexpr (sizeof(T) == 2) {
    if (count == Vectorized<Acc>::size()) {
      Vectorized<float> vector;
      at::vec::load_to_float(elements, vector);
      return vector;
    }
  }
#if defined(CPU_CAPABILITY_AVX2) || defined(CPU_CAPABILITY_AVX512)
  // loadu() would pass part of a vector through memory, and stall on reading it back.
  if constexpr (sizeof(T) == 1 && sizeof(Acc) == 4) {
    if (count == Vectorized<Acc>::size())
      return at::vec::convert<Acc>(Vectorized<T>::loadu_one_fourth(elements));
  }
#endif
  return at::vec::convert<Acc>(Vectorized<T>::loadu(elements, count));
}

// Out of line, so that the loops over adjacent elements stay small.
template <class Acc, class T>
[[gnu::noinline]] Vectorized<Acc> gather(const char* data, int64_t stride, int64_t count) {
  Acc elements[Vectorized<Acc>::size()] = {};
  for (int64_t k = 0; k < count; ++k) elements[k] = *reinterpret_cast<const T*>(data + k * stride);
  return Vectorized<Acc>::loadu(elements);
}

// `count` elements of type T, `stride` bytes apart, then zeros.
template <class Acc, class T>
WARPMAX_INLINE Vectorized<Acc> load(const char* data, int64_t count, int64_t stride = sizeof(T)) {
  if (stride != sizeof(T)) return gather<Acc, T>(data, stride, count);
  return load_adjacent<Acc>(reinterpret_cast<const T*>(data), count);
}

template <class Acc>
WARPMAX_INLINE Vectorized<Acc> fill_from(int64_t count, Vectorized<Acc> vector, Acc fill) {
  using V = Vectorized<Acc>;
  return count == V::size() ? vector : V::blendv(V(fill), vector, V::arange(0, 1) < V(count));
}

template <class T, class Acc>
WARPMAX_INLINE void store(T* data, int64_t count, Vectorized<Acc> vector) {
  if constexpr (std::is_same_v<T, Acc>) {
    vector.store(data, static_cast<int>(count));
  } else {
    at::vec::convert<T>(vector).store(data, static_cast<int>(count));
  }
}

// Calls step(offset, count) on each vector of `length` elements. Whole vectors have a loop of their
// own, in which `count` is a constant.
template <class Acc, class Step>
WARPMAX_INLINE void for_each_vector(int64_t length, Step step) {
  constexpr int64_t kLanes = Vectorized<Acc>::size();
  int64_t offset = 0;
  for (; offset + kLanes <= length; offset += kLanes) {
    step(offset, std::integral_constant<int64_t, kLanes>{});
  }
  if (offset < length) step(offset, length - offset);
}

// weight_of(), by the inline exponential of PyTorch's own attention, which alone would lose NaN.
template <class Acc>
WARPMAX_INLINE Vectorized<Acc> quick_weight_of(Vectorized<Acc> score, Vectorized<Acc> max) {
  const Vectorized<Acc> exponent = score - max;
  return exponent.exp_u20() | exponent.isnan();
}

// For weights that are results. In fp32 that exponential also gives 0 for the normal numbers up to
// sqrt(2) times the least; here they get the least.
template <class Acc>
WARPMAX_INLINE Vectorized<Acc> quick_normal_weight_of(Vectorized<Acc> score, Vectorized<Acc> max) {
  using V = Vectorized<Acc>;
  constexpr Acc kLogOfLeast = (FLT_MIN_EXP - 1) * M_LN2;
  const V weight = quick_weight_of(score, max);
  if constexpr (sizeof(Acc) > 4) return weight;
  return at::vec::clamp_min(weight, (score - max > V(kLogOfLeast)) & V(FLT_MIN));
}

template <class Acc>
WARPMAX_INLINE Acc lane_sum(Vectorized<Acc> vector) {
  return at::vec::vec_reduce_all<Acc>([](auto a, auto b) { return a + b; }, vector);
}

// The sum of term(offset) over the vectors of `length` elements. A lane adds up only a few before
// they go on in fp64, or the small terms of a long row would vanish beside a large one.
template <class Acc, class Term>
WARPMAX_INLINE double sum_of_vectors(int64_t length, Term term) {
  constexpr int64_t kLanes = Vectorized<Acc>::size();
  constexpr int64_t kRun = 32 * kLanes;
  double sum = 0;
  for (int64_t first = 0; first < length; first += kRun) {
    Vectorized<Acc> sums(0);
    const int64_t end = smaller(first + kRun, length);
    for (int64_t offset = first; offset < end; offset += kLanes) sums += term(offset);
    sum += lane_sum(sums);
  }
  return sum;
}

// The same, for term(offset, count) as in for_each_vector(). Lanes past `count` must be 0.
template <class Acc, class Term>
WARPMAX_INLINE double sum_over_keys(int64_t length, Term term) {
  using Whole = std::integral_constant<int64_t, Vectorized<Acc>::size()>;
  const int64_t rest = length % Whole{};
  const double sum =
      sum_of_vectors<Acc>(length - rest, [&](int64_t offset) { return term(offset, Whole{}); });
  return rest == 0 ? sum : sum + lane_sum(term(length - rest, rest));
}

template <class Acc>
WARPMAX_INLINE Acc lane_max(Vectorized<Acc> vector) {
  return at::vec::vec_reduce_all<Acc>([](auto a, auto b) { return at::vec::clamp_min(a, b); },
                                      vector);
}

}  // namespace CPU_CAPABILITY
}  // namespace warpmax
