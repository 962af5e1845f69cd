# pip puts this file in <prefix>/share/cmake/shoal, and writes the environment's Python into the shebang line of
# <prefix>/bin/shoal. That script therefore runs the correct Python, regardless of PATH.
if(CMAKE_VERSION VERSION_LESS 3.18)
  set(shoal_FOUND FALSE)
  set(shoal_NOT_FOUND_MESSAGE "shoal needs CMake 3.18 or later: pip install cmake")
  return()
endif()

execute_process(
  COMMAND "${CMAKE_CURRENT_LIST_DIR}/../../../bin/shoal" config --cmake-variables
  RESULT_VARIABLE shoal_status
  OUTPUT_VARIABLE shoal_variables
  ERROR_VARIABLE shoal_error)
if(NOT shoal_status EQUAL 0)
  set(shoal_FOUND FALSE)
  set(shoal_NOT_FOUND_MESSAGE "${shoal_error}")
  if(NOT shoal_error)
    set(shoal_NOT_FOUND_MESSAGE "This environment's bin/shoal does not run (${shoal_status}). Install shoal again.")
  endif()
  return()
endif()

cmake_language(EVAL CODE "${shoal_variables}")
include("${shoal_target_file}")
