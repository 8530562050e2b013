# A CMake toolchain file for a bare Cortex-M, with GCC's arm-none-eabi. Name the processor in
# CMAKE_C_FLAGS, as in -DCMAKE_C_FLAGS=-mcpu=cortex-m4.

set(CMAKE_SYSTEM_NAME Generic)
set(CMAKE_SYSTEM_PROCESSOR arm)
set(CMAKE_C_COMPILER arm-none-eabi-gcc)
# Linking needs a board's start-up code, so CMake's own checks must not try it.
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
