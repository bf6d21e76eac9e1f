# These programs are for type checkers to read, and must not be run.
collect_ignore_glob = ["*.py"]
