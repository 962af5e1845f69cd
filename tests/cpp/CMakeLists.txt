cmake_minimum_required(VERSION 3.18)
project(checks LANGUAGES CXX)
add_compile_options(-Wall -Wextra -Werror)

find_package(shoal REQUIRED)
shoal_add_executable(checks checks.cpp)

# In this project, so that the two compile in parallel.
add_subdirectory(../../examples/cpp example)
