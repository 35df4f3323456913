# fastlin._cuda_ext. It links the runtime statically and uses no torch headers.
set(FASTLIN_CUDA_KERNELS
    activation.cu batch_norm.cu embedding.cu layer_norm.cu partials.cu pooling.cu)

find_package(CUDAToolkit REQUIRED)
pybind11_add_module(_cuda_ext NO_EXTRAS bindings.cpp queue.cpp ${FASTLIN_CUDA_KERNELS})

# The kernels use nothing newer than compute capability 8.0, so one pass of the front end gives
# the code for both architectures, and PTX that the driver compiles for any later one.
set_target_properties(
  _cuda_ext
  PROPERTIES CUDA_ARCHITECTURES OFF
             CUDA_RUNTIME_LIBRARY None
             CUDA_STANDARD 17
             CUDA_STANDARD_REQUIRED ON)
target_compile_options(
  _cuda_ext
  PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:--gpu-architecture=compute_80>"
          "$<$<COMPILE_LANGUAGE:CUDA>:--gpu-code=sm_80,sm_90,compute_80>")
# The bindings only forward arguments, so they are not worth the time it takes to optimise them.
set_source_files_properties(
  bindings.cpp PROPERTIES COMPILE_OPTIONS "$<$<CXX_COMPILER_ID:GNU,Clang>:-Og>")
target_link_libraries(_cuda_ext PRIVATE CUDA::cudart_static)
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  # Keeps this runtime's symbols apart from those of torch's, which may be of another version.
  target_link_options(_cuda_ext PRIVATE "LINKER:--exclude-libs,ALL")
endif()
