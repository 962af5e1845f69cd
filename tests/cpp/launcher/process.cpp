// Prints the state of its process. It includes no header of torch's, so it compiles in a second.
#include <stdio_ext.h>

#include <clocale>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <string_view>

int advance_counter();

namespace {

struct StaticObject {
  StaticObject() { std::puts("constructed"); }
  ~StaticObject() { std::puts("destroyed"); }
} static_object;

}  // namespace

int main(int argc, char** argv) {
  const std::string_view mode = argc > 1 ? argv[1] : "";
  if (mode == "exit") std::exit(4);
  if (mode == "throw") throw std::runtime_error("the program's own exception");
  if (mode == "raise") std::raise(std::atoi(argv[2]));
  if (mode == "state") {
    const char* unbuffered = std::getenv("PYTHONUNBUFFERED");
    std::printf("counter=%d\n", advance_counter());
    std::printf("locale=%s\n", std::setlocale(LC_ALL, nullptr));
    std::printf("stdin=%c\n", std::getchar());
    std::printf("is_buffered=%d\n", __fbufsize(stdout) > 1);
    std::printf("PYTHONUNBUFFERED=%s\n", unbuffered ? unbuffered : "unset");
    return 0;
  }
  for (char** argument = argv; *argument; ++argument) std::printf("[%s]\n", *argument);
  return 3;
}
