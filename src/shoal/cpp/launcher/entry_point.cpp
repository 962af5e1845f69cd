// Linked into the module that shoal_add_executable builds. ../program.py calls `shoal_run_main`.
#include <unistd.h>

#include <cstdlib>

// C++ forbids a call to `main` by name. Hidden visibility binds this to the module's own `main` and not the
// interpreter's, and makes a missing `main` a link error.
extern "C" [[gnu::visibility("hidden")]] int program_main(int argc, char** argv, char** envp) asm("main");

// Never returns, so that the process ends through `exit` as an executable does, and Python is not finalized while the
// program's threads and static objects may still use it.
extern "C" [[gnu::visibility("default"), noreturn]] void shoal_run_main(int argc, char** argv);

void shoal_run_main(int argc, char** argv) { std::exit(program_main(argc, argv, environ)); }
