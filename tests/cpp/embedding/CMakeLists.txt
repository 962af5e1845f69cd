cmake_minimum_required(VERSION 3.18)
project(embedding LANGUAGES CXX)

# PROGRAM is sum.cpp or its object file.
find_package(shoal REQUIRED)
add_executable(embedded ${PROGRAM})
target_link_libraries(embedded PRIVATE shoal::shoal)
set_target_properties(embedded PROPERTIES LINKER_LANGUAGE CXX)

shoal_add_executable(launched ${PROGRAM})
target_link_libraries(launched PRIVATE shoal::shoal)
