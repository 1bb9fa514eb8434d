"""The conditions of a measurement: devices, load, clocks and other processes."""
