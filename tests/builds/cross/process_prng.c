// bcryptprimitives.dll, which libraries written in Rust need and Wine 8 lacks. It has the one function that they call.
#include <windows.h>

#include <ntsecapi.h>

__declspec(dllexport) BOOL WINAPI ProcessPrng(PBYTE data, SIZE_T size) { return RtlGenRandom(data, size); }
