cmake_minimum_required(VERSION 3.18)
project(mnist LANGUAGES CXX)

find_package(shoal REQUIRED)
shoal_add_executable(mnist mnist.cpp)

# For the gzipped data files. shoal does not need it.
find_package(ZLIB REQUIRED)
target_link_libraries(mnist PRIVATE ZLIB::ZLIB)
