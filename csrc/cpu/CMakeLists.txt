# The CPU kernels as a static library that knows nothing of Python.
if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang" OR MSVC)
  message(FATAL_ERROR "The CPU kernels need the vector extensions of GCC or Clang")
endif()

add_library(fastlin_cpu STATIC attention.cpp convolution.cpp entrywise.cpp layers.cpp noise.cpp
                               pooling.cpp sketch.cpp steps.cpp sweeps.cpp variant.cpp)
target_include_directories(fastlin_cpu PUBLIC "${CMAKE_CURRENT_SOURCE_DIR}/..")
target_compile_options(fastlin_cpu PRIVATE -Wall -Wextra)

find_package(OpenMP COMPONENTS CXX)
if(OpenMP_CXX_FOUND)
  target_link_libraries(fastlin_cpu PRIVATE OpenMP::OpenMP_CXX)
endif()

# Compiles vector/ once more, as the variant `name`, with the flags that follow.
function(fastlin_variant name)
  add_library(fastlin_${name} OBJECT vector/table.cpp)
  target_compile_definitions(fastlin_${name} PRIVATE FASTLIN_VARIANT=${name})
  target_compile_options(
    fastlin_${name} PRIVATE -Wall -Wextra -fno-math-errno -ffp-contract=fast ${ARGN})
  target_sources(fastlin_cpu PRIVATE $<TARGET_OBJECTS:fastlin_${name}>)
endfunction()

fastlin_variant(baseline)

include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" FASTLIN_X86)
if(FASTLIN_X86)
  fastlin_variant(avx2 -mavx2 -mfma)
  fastlin_variant(avx512 -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma -mprefer-vector-width=512)
endif()
