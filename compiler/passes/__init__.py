"""Graph passes that the back ends share. Each is a pure function from a graph to a graph."""
