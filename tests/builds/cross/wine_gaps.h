// What libc++ needs of Microsoft's C library, and Wine's headers lack.
#define _LIBCPP_NO_VCRUNTIME
#define _LIBCPP_DISABLE_AVAILABILITY
#define _InterlockedCompareExchange128 unused_wine_definition  // which is also one of Clang's builtins

struct timespec {
  long long tv_sec;
  long tv_nsec;
};

#include <math.h>
#undef isnan
#undef isinf
#undef isfinite
#undef isnormal

template <class Float>
bool isnan(Float x) { return __builtin_isnan(x); }
template <class Float>
bool isinf(Float x) { return __builtin_isinf(x); }
template <class Float>
bool isfinite(Float x) { return __builtin_isfinite(x); }
template <class Float>
bool isnormal(Float x) { return __builtin_isnormal(x); }
