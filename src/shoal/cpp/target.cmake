# Defines shoal::shoal and shoal_add_executable from the variables that `shoal config --cmake-variables` sets.
if(TORCH_INSTALL_PREFIX)
  get_filename_component(shoal_project_torch "${TORCH_INSTALL_PREFIX}" REALPATH)
  get_filename_component(shoal_own_torch "${shoal_torch}" REALPATH)
  if(NOT shoal_project_torch STREQUAL shoal_own_torch)
    set(shoal_FOUND FALSE)
    set(shoal_NOT_FOUND_MESSAGE "A program can link only one torch, and shoal's is ${shoal_torch}. \
Remove find_package(Torch), which found ${TORCH_INSTALL_PREFIX}: shoal::shoal already links torch.")
    return()
  endif()
endif()

include("${CMAKE_CURRENT_LIST_DIR}/launcher/add_executable.cmake")

if(TARGET shoal::shoal)
  return()
endif()

# Torch's own package is not used: with a CUDA wheel it requires a CUDA toolkit, even for a program with no kernels.
add_library(shoal::shoal INTERFACE IMPORTED)
target_compile_features(shoal::shoal INTERFACE ${shoal_standard})
target_compile_definitions(shoal::shoal INTERFACE ${shoal_definition})
target_include_directories(shoal::shoal INTERFACE ${shoal_includes})
target_link_libraries(shoal::shoal INTERFACE ${shoal_libraries})
# Installing a program strips the RPATH entries that CMake added, but not those that come from link options.
target_link_options(shoal::shoal INTERFACE ${shoal_rpath_flags})
# A static library that uses shoal may be linked into a shared module, which needs position-independent code.
target_compile_options(shoal::shoal INTERFACE $<$<COMPILE_LANGUAGE:CXX>:-fPIC>)

# A generator expression reads the properties of the target that is being linked.
if(shoal_python_library)
  # A module takes Python's symbols from the interpreter that loads it. Every other target embeds Python.
  set(shoal_embeds_python "$<NOT:$<BOOL:$<TARGET_PROPERTY:SHOAL_LAUNCHER>>>")
  target_link_libraries(shoal::shoal INTERFACE "$<${shoal_embeds_python}:${shoal_python_library}>")
  target_link_options(shoal::shoal INTERFACE "$<${shoal_embeds_python}:${shoal_python_rpath_flags}>")
else()
  # CMake has no generator expression that reports an error. It stops at a link item that has `::` and is not a target,
  # and prints that item.
  set_property(TARGET shoal::shoal APPEND PROPERTY INTERFACE_LINK_LIBRARIES
    "$<$<STREQUAL:$<TARGET_PROPERTY:TYPE>,EXECUTABLE>:shoal::shoal: ${shoal_embedding_error}>")
endif()

if(NOT shoal_FIND_QUIETLY)
  foreach(shoal_line IN LISTS shoal_summary_lines)
    message(STATUS "shoal: ${shoal_line}")
  endforeach()
endif()
