"""What the build does outside CMake. It is in the sdist, and is never installed."""
