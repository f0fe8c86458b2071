"""Our contenders, which use dlplugins' public names alone."""
