"""Transport: Group, the back ends that carry its collectives, and the header."""
