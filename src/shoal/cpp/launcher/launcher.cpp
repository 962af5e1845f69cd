// The executable that shoal_add_executable builds. It replaces itself with Python, which loads the program's module,
// `<this executable>.so`, and calls its `main`: see ../program.py.
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <string>
#include <vector>

int main(int argc, char** argv) {
  static constexpr unsigned char python_bytes[] = {SHOAL_PYTHON, 0};
  const auto* python = reinterpret_cast<const char*>(python_bytes);
  const std::string module_path = std::filesystem::read_symlink("/proc/self/exe").string() + ".so";

  // -P keeps the working directory out of sys.path. UTF-8 mode makes Python independent of the program's locale.
  std::vector<const char*> arguments{python, "-P", "-X", "utf8"};

  // Unset PYTHONUNBUFFERED, or Python would unbuffer the program's C streams. program.py sets the variable again.
  std::string unbuffered_option = "shoal_unbuffered=";
  if (const char* value = std::getenv("PYTHONUNBUFFERED")) {
    unbuffered_option += value;
    arguments.insert(arguments.end(), {"-X", unbuffered_option.c_str()});
    unsetenv("PYTHONUNBUFFERED");
  }

  arguments.insert(arguments.end(), {"-m", "shoal.cpp", module_path.c_str()});
  arguments.insert(arguments.end(), argv, argv + argc + 1);  // with the terminating null pointer
  execv(python, const_cast<char* const*>(arguments.data()));
  std::fprintf(stderr, "%s: cannot run %s: %s. Build the program again if its Python environment has moved.\n", argv[0],
               python, std::strerror(errno));
  return 127;
}
