# shoal_add_executable(<name> [EXCLUDE_FROM_ALL] <source>...)
#
# Builds the sources, which define `main`, as the module <name>.so, with an executable launcher <name> next to it.
# The target <name> is the module. Its property SHOAL_LAUNCHER is the launcher's path.
function(shoal_add_executable name)
  add_library(${name} MODULE ${ARGN} "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/entry_point.cpp")
  # Set the property directly: target_link_libraries would restrict the caller to its plain or its keyword signature.
  set_property(TARGET ${name} APPEND PROPERTY LINK_LIBRARIES shoal::shoal)
  # As in an executable, the program's definitions take precedence: a global variable `step` must not resolve to libc's.
  target_link_options(${name} PRIVATE LINKER:-Bsymbolic)
  set(launcher_path "$<TARGET_FILE_DIR:${name}>/$<TARGET_FILE_BASE_NAME:${name}>")
  set_target_properties(${name} PROPERTIES
    PREFIX ""
    LIBRARY_OUTPUT_DIRECTORY "$<TARGET_GENEX_EVAL:${name},$<TARGET_PROPERTY:${name},RUNTIME_OUTPUT_DIRECTORY>>"
    ADDITIONAL_CLEAN_FILES "${launcher_path}"
    SHOAL_LAUNCHER "${launcher_path}")

  # The launcher is built under another name and copied. If its own target wrote the file <name>, `ninja <name>` would
  # build the launcher and leave the module out of date.
  set(launcher ${name}_shoal_launcher)
  add_executable(${launcher} EXCLUDE_FROM_ALL "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/launcher.cpp")
  target_compile_features(${launcher} PRIVATE $<TARGET_PROPERTY:shoal::shoal,INTERFACE_COMPILE_FEATURES>)
  target_compile_definitions(${launcher} PRIVATE $<TARGET_PROPERTY:shoal::shoal,INTERFACE_COMPILE_DEFINITIONS>)
  set_target_properties(${launcher} PROPERTIES
    LINK_LIBRARIES ""  # Ignore the directory's link_libraries().
    RUNTIME_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}/CMakeFiles")
  add_dependencies(${name} ${launcher})
  add_custom_command(TARGET ${name} POST_BUILD VERBATIM
    COMMAND "${CMAKE_COMMAND}" -E copy "$<TARGET_FILE:${launcher}>" "${launcher_path}")
endfunction()
