"""How a graph is held and read. It knows no rule."""
