"""A folder for the path of child processes: its modules install the aliases on import."""
