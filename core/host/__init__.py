"""What a process takes from its machine: cores, threads, an event loop and imports."""
