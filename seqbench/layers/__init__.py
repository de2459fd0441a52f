"""From what the user names to a module: loading it, its arguments and its checks."""
