"""Models, data and functions, described without any framework."""
