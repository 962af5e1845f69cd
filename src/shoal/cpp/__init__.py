"""C++ programs: the header, the CMake package, and the Python code that they call."""
