"""A function in a process that may die. It knows no case."""
