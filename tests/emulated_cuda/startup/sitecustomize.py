"""Python runs this at start-up where `emulated_cuda.environment()` has put it on the path."""

import emulated_cuda

emulated_cuda.install()
