// libc defines both of these names too, and the interpreter has loaded libc before the module.
int step = 40;
int daylight = 2;

int advance_counter() { return step += daylight; }
