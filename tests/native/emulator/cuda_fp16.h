#pragma once

inline _Float16 __ushort_as_half(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
inline float __half2float(_Float16 x) { return x; }
