# clang-cl for Microsoft's ABI. Microsoft's headers cannot be had on Linux, so Wine's and libc++'s, from LIBCXX, stand
# in for them. They are enough to compile with, and not to link.
set(CMAKE_SYSTEM_NAME Windows)
set(CMAKE_SYSTEM_PROCESSOR AMD64)
set(CMAKE_AR llvm-lib)
set(CMAKE_RC_COMPILER llvm-rc)
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
set(CMAKE_TRY_COMPILE_PLATFORM_VARIABLES LIBCXX)

execute_process(COMMAND clang -print-resource-dir OUTPUT_VARIABLE clang OUTPUT_STRIP_TRAILING_WHITESPACE)
set(CMAKE_CXX_FLAGS_INIT "/clang:-nostdinc /FI${CMAKE_CURRENT_LIST_DIR}/wine_gaps.h")
foreach(folder ${LIBCXX} ${clang}/include /usr/include/wine/wine/msvcrt /usr/include/wine/wine/windows)
  string(APPEND CMAKE_CXX_FLAGS_INIT " /clang:-isystem${folder}")
endforeach()
