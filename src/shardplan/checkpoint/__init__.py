"""The files that weights come from and go to. Nothing here needs a process group."""
