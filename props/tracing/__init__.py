"""From a user's torch code to a graph."""
