"""The built-in plugins, and the step that they share."""
