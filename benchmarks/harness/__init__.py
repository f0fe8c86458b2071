"""How contenders are run, timed, checked and reported, whatever the task."""
