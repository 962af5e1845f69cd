cmake_minimum_required(VERSION 3.18)
project(all_reduce LANGUAGES CXX)

find_package(shoal REQUIRED)
shoal_add_executable(all_reduce all_reduce.cpp)
