"""The integer linear program of one space, and the solvers that it is handed to."""
