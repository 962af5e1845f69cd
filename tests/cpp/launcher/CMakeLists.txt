cmake_minimum_required(VERSION 3.18)
project(launcher LANGUAGES CXX)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${CMAKE_BINARY_DIR}/output directory")
add_compile_options(-Wall -Wextra -Wpedantic -Werror)

find_package(shoal REQUIRED)
add_library(counter STATIC counter.cpp)
target_link_libraries(counter PUBLIC shoal::shoal)

shoal_add_executable(process process.cpp)
target_link_libraries(process counter)
set_target_properties(process PROPERTIES OUTPUT_NAME app CXX_VISIBILITY_PRESET hidden)

install(TARGETS process DESTINATION bin)
get_target_property(launcher process SHOAL_LAUNCHER)
install(PROGRAMS ${launcher} DESTINATION bin)

shoal_add_executable(incomplete incomplete.cpp)
