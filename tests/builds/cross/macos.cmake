# Clang for macOS on Arm. The C library's headers and symbols are in ZIG_LIBC, and libc++ is in FOREIGN_PYTHON.
set(CMAKE_SYSTEM_NAME Darwin)
set(CMAKE_SYSTEM_PROCESSOR arm64)
set(CMAKE_CXX_COMPILER clang++)
set(CMAKE_CXX_COMPILER_TARGET arm64-apple-macos11)
set(CMAKE_MODULE_PATH ${CMAKE_CURRENT_LIST_DIR})
set(CMAKE_TRY_COMPILE_PLATFORM_VARIABLES FOREIGN_PYTHON ZIG_LIBC)

set(CMAKE_CXX_FLAGS_INIT "-nostdlibinc -isystem ${FOREIGN_PYTHON}/include/c++/v1 -isystem ${ZIG_LIBC}/include/any-macos-any")
set(CMAKE_EXE_LINKER_FLAGS_INIT "-stdlib=libc++ -Qunused-arguments -fuse-ld=lld -mlinker-version=700 -L${FOREIGN_PYTHON}/lib -L${ZIG_LIBC}/darwin")
set(CMAKE_MODULE_LINKER_FLAGS_INIT ${CMAKE_EXE_LINKER_FLAGS_INIT})
