"""Building the emitted C++ and running it: on this machine's CPU, or on a device."""
