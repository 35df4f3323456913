cmake_minimum_required(VERSION 3.25)
project(fastlin_native_check LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 17)

add_subdirectory(../../../csrc/cpu kernels)
add_executable(driver driver.cpp)
target_link_libraries(driver PRIVATE fastlin_cpu)
